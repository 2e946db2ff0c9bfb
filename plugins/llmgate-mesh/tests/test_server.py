"""What a client can make a tracker or a node hold."""

import asyncio
import contextlib
import sys

import pytest

from llmgate.testing import loopback_client

PROGRAM = """
import asyncio
from starlette.responses import Response
from starlette.routing import Route
from llmgate_mesh import server

async def echo(request):
    body = await server.read_body(request, 100)
    await asyncio.sleep(2 * server._HEAD_SECONDS)
    return Response(body)

server._HEAD_SECONDS = server._BODY_SECONDS = 0.3
server.run(server.application([Route("/", echo, methods=["POST"])]), *server.bind("127.0.0.1", 0))
"""
HEALTH = b"GET /health HTTP/1.1\r\nhost: h\r\n"


@pytest.fixture
async def url():
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", PROGRAM, stdout=asyncio.subprocess.PIPE)
    try:
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.kill()
        await process.communicate()


async def answer_to(url, *pieces):
    """All that comes back before the server closes the connection. Each piece waits for the last one's answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    received = b""
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        async with asyncio.timeout(10):
            for piece in pieces:
                writer.write(piece)
                received += await reader.read(1000)
            received += await reader.read()
    return received


async def test_a_head_that_is_huge_or_never_ends_is_cut_off(url):
    assert b" 200 " not in await answer_to(url, HEALTH + b"a: " + b"b" * 2_000_000 + b"\r\nconnection: close\r\n\r\n")
    assert [await answer_to(url, sent) for sent in (b"", HEALTH)] == [b"", b""]
    assert (await answer_to(url, HEALTH + b"\r\n" + HEALTH, b"a")).count(b" 200 ") == 1


async def test_a_body_has_a_deadline_and_a_slow_answer_has_none(url):
    assert b" 408 " in await answer_to(url, b"POST / HTTP/1.1\r\nhost: h\r\ncontent-length: 2\r\n\r\na")
    async with loopback_client(url) as client:
        assert (await client.post("/", content=b"ab")).text == "ab"
