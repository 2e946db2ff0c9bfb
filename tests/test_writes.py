import asyncio

import uvicorn

from llmgate import Gateway
from llmgate.cli.connection import protocol_for
from llmgate.testing import loopback_client, until


async def test_each_client_gets_its_own_bytes_in_order_whatever_their_type_and_size():
    def pieces(letter):
        return [memoryview(letter * 3), memoryview(b"-"), letter * 100_000, bytearray(b"end")]

    async def app(scope, receive, send):
        body = pieces(scope["raw_path"][1:])
        length = b"%d" % sum(map(len, body))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", length)]})
        await asyncio.sleep(0)
        for piece in body:
            await send({"type": "http.response.body", "body": piece, "more_body": piece is not body[-1]})

    server = uvicorn.Server(uvicorn.Config(app, port=0, http=protocol_for(Gateway()), lifespan="off", log_config=None))
    serving = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    async with loopback_client(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}") as client:
        replies = await asyncio.gather(*(client.get(f"/{letter}") for letter in "abc"))
    server.should_exit = True
    await serving
    assert [reply.content for reply in replies] == [b"".join(pieces(letter)) for letter in (b"a", b"b", b"c")]
