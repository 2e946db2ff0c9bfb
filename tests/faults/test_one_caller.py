"""One caller cannot take the gateway. benchmarks/overload.py measures how long these inputs hold up another."""

import asyncio
import contextlib
import json
import socket
import sys

import psutil
import pytest
from starlette.responses import Response, StreamingResponse

from benchmarks import overload
from benchmarks.overload import MB, chat, form, post
from llmgate.testing import Answer, SimulatedServer, loopback_client, rig, serve, until
from tests.faults.mocks import ANN, BOB, KEYS, Mock, completion, error_of, mocked
from tests.support import LLMGATE, serving, text_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the gateway's memory from /proc")
IDLE_MB = 50
SHARE_MB = 268  # The default `caller_bytes`.
EXPECTED = {
    "40 MB of header lines": ({431}, 20),
    "One header of 40 MB": ({431}, 20),
    "40 gzip bodies of 58 KB": ({200, 429}, 2.5 * SHARE_MB),
    "20 uploads of 60 MB, each a byte short": ({408, 429}, 2 * SHARE_MB),
    "20 unread replies of 28 MB": ({200, 429}, 2 * SHARE_MB),
    "20 unread streams that never end": ({200}, 2 * SHARE_MB),
    "A form with 250 file names of 8,000 semicolons": ({200}, 20),
    "A `model` that is a list of 30 MB": ({400}, 3 * 30),
    "`messages` that are 30 MB of empty objects": ({200}, 3 * 30),
    "12 MB of escaped Chinese, with half a surrogate": ({200}, 6 * 12),
}
LONG_ANSWER = " ".join(["a" * 1000] * 8000)


@on_linux
@pytest.mark.parametrize("name", overload.INPUTS)
async def test_an_input_stays_within_its_memory_and_another_caller_is_served(name):
    result, (statuses, most) = await overload.measure(overload.INPUTS[name], patience=2), EXPECTED[name]
    assert set(result.statuses) <= statuses
    assert result.peak < (IDLE_MB + most) * MB


@contextlib.asynccontextmanager
async def connected(url):
    """With a small buffer, so that what the client does not read stays in the gateway."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    reader, writer = await asyncio.open_connection(sock=sock, limit=1024)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


@pytest.fixture
async def impatient(tmp_path):
    async with serve(SimulatedServer(answer=LONG_ANSWER, tokens_per_event=20), lifespan="off") as server:
        (tmp_path / "llmgate.toml").write_text(
            f'backends = ["{server.url}"]\ntimeouts = {{ headers = 0.3, client = 0.5 }}'
        )
        async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway:
            yield gateway


async def test_a_connection_that_sends_no_whole_head_is_closed(impatient):
    async def answer_to(sent):
        async with connected(impatient.url) as (reader, writer), asyncio.timeout(20):
            writer.write(sent)
            return await reader.read()

    health = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
    answers = await asyncio.gather(*map(answer_to, (b"", b"\r\n", b"GET / HT", health[:-2])))
    assert answers == [b""] * 4


@pytest.mark.parametrize("stream", [False, True])
async def test_the_socket_of_a_client_that_reads_nothing_is_closed(impatient, stream):
    async with connected(impatient.url) as (reader, writer):
        writer.write(post(chat("Hello", stream=stream)))
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        sockets, own = psutil.Process(impatient.process.pid).net_connections, writer.get_extra_info("sockname")
        await until(lambda: own not in [each.raddr for each in sockets()])


async def test_trailers_count_as_headers_and_a_large_cookie_passes(impatient):
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
    async with connected(impatient.url) as (reader, writer):
        writer.write(head + b"1\r\n{\r\n0\r\n" + b"a: b\r\n" * 200_000)
        assert (await reader.readline()).split()[1] == b"431"
    async with loopback_client(impatient.url) as client:
        assert (await client.get("/v1/models", headers={"cookie": "a" * 60_000})).status_code == 200


@pytest.mark.parametrize("choices", [1, 128])
async def test_an_unread_stream_frees_its_slots_and_can_still_be_read(choices):
    answer = LONG_ANSWER[: len(LONG_ANSWER) // choices]
    server = SimulatedServer(slots=2, answer=answer, tokens_per_event=20)
    async with rig(server, plugins=[KEYS, {"use": "limits", "calls_at_once": 1}]) as test:
        async with test.stream(n=choices, headers=ANN) as unread:
            await until(
                lambda: len(server.requests) >= choices // 2 and not any(b.in_flight for b in test.gateway.pool)
            )
            assert (await test.chat(headers=BOB, max_tokens=1)).status_code == 200
            assert len(text_of(await unread.aread())) == len(answer) * choices


async def test_a_client_that_falls_too_far_behind_loses_its_slot_and_is_told_why():
    server = SimulatedServer(
        slots=1, answer=Answer(LONG_ANSWER * 3, after=10**6, hold=asyncio.Event()), tokens_per_event=20
    )
    async with rig(server, limits={"unread_bytes": MB}) as test, test.stream() as unread:
        await until(lambda: server.hang_ups, 30)
        last = (await unread.aread()).rpartition(b"data: ")[2]
    assert json.loads(last)["error"]["code"] == "client_too_slow"


async def test_a_caller_at_its_share_of_memory_does_not_stop_another():
    async with rig(plugins=[KEYS], limits={"caller_bytes": MB}) as test, connected(test.url) as (_, writer):
        writer.write(post(chat("a" * 900_000), missing=1))
        while (refused := await test.chat("a" * 500_000, headers=ANN)).status_code == 200:
            pass
        assert (error_of(refused), refused.headers["retry-after"]) == ((429, "memory_full"), "1")
        assert [
            (await test.chat(text, headers=key)).status_code for text, key in [("a" * 500_000, BOB), ("a", ANN)]
        ] == [200] * 2


@pytest.mark.parametrize(
    ("disposition", "status"), [("name*=odd''x", b"400"), ("name=file; filename*=odd''%ff", b"200")]
)
async def test_an_odd_charset_in_a_form_is_no_server_error(disposition, status):
    async with rig() as test, connected(test.url) as (reader, writer):
        writer.write(form([disposition]))
        assert (await reader.readline()).split()[1] == status


@pytest.mark.parametrize("sized", [True, False])
async def test_finished_replies_wait_for_room(sized):
    async def pieces():
        for piece in [b'{"text":"', *[b"a" * 100_000] * 10, b'"}']:
            yield piece
            await asyncio.sleep(0.001)

    server = Mock(lambda body: completion("a" * MB) if sized else StreamingResponse(pieces()))
    async with mocked(server, limits={"caller_bytes": 3 * MB}) as test:
        assert [reply.status_code for reply in await asyncio.gather(*(test.chat() for _ in range(12)))] == [200] * 12


async def test_a_download_goes_at_the_clients_pace(monkeypatch):
    monkeypatch.setattr("llmgate.server.requester._CATCH_UP_SECONDS", 0)
    server = Mock(Response(b"a" * (20 * MB), media_type="application/octet-stream"))
    async with mocked(server, passthrough=["/file"], limits={"unread_bytes": 1}) as test:
        async with connected(test.url) as (reader, writer):
            writer.write(b"GET /file HTTP/1.0\r\n\r\n")
            assert (await reader.read()).count(b"a" * 1000) >= 19_800
        assert test.records[0].outcome == "ok"


async def test_a_drain_ends_a_call_that_only_waits_for_its_reader():
    async with rig(server := SimulatedServer(answer=LONG_ANSWER, tokens_per_event=20)) as test:
        async with connected(test.url) as (_, writer):
            writer.write(post(chat("Hello", stream=True)))
            await until(lambda: server.requests and not any(backend.in_flight for backend in test.gateway.pool))
            await test.gateway.drain(0.01)
            await until(lambda: test.records)
