"""One suite for both relays."""

import asyncio
import contextlib
import gzip
import socket
import ssl
import tempfile
from pathlib import Path

import httpx
import openai
import pytest
import trustme

from benchmarks.processes import free_port
from llmgate import Backend, Failure, State
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig, serve, until
from tests.support import (
    HELLO,
    SSE_HEAD,
    chunked,
    chunks_of,
    delta,
    fronting,
    hang_up,
    http_reply,
    off,
    openai_client,
    raw_rig,
    raw_server,
    read_until,
    text_of,
)


@pytest.fixture(params=["direct", "httpx"])
def transport(request):
    return request.param


def answering(*pieces):
    async def handle(wire):
        await wire.request()
        await wire.send(*pieces)

    return handle


async def test_bytes_pass_unchanged_both_ways(transport):
    sent = b'{ "z":null, "model":"sim",\n"a":18446744073709551617, "f":1.10, "s":"\\u00e9\xc3\xa9"}'
    answer = b'{"z": null,"a":18446744073709551617, "logprob": -Infinity, "s":"\\ud83d", "model":"its-own"}'
    got = []

    async def handle(wire):
        got.extend(await wire.request())
        await wire.send(http_reply(answer))

    async with raw_rig(handle, transport) as test:
        reply = await test.client.post("/chat/completions?a=1&b=%2F", content=sent)
    assert (got[1], reply.content) == (sent, answer)
    assert got[0].startswith(b"POST /v1/chat/completions?a=1&b=%2F HTTP/1.1")
    assert b"content-type: application/json" in got[0]


async def test_connections_are_kept_alive(transport):
    async with rig((SimulatedServer(), {"transport": transport})) as test:
        for stream in (False, True) * 3:
            assert (await test.chat(stream=stream)).status_code == 200
        assert test.sockets[0].connections == 1


async def test_tls_with_a_private_ca(transport, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    async with serve(SimulatedServer(), ssl_certfile=tmp_path / "server.pem", lifespan="off") as server:
        backend = {"url": server.url, "transport": transport, "models": ["sim"]}
        async with fronting(backend | {"ca_file": tmp_path / "ca.pem"}) as test:
            assert text_of((await test.chat(stream=True)).content) == DEFAULT_ANSWER
        async with fronting(backend, plugins=off("failover")) as test:
            reply = await test.chat()
            assert (reply.status_code, test.records[0].attempts[0].failure) == (502, Failure.PATH)
            assert "certificate is not trusted" in reply.text


async def test_a_unix_socket(transport):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for a socket.
        path = Path(folder, "s")
        async with serve(SimulatedServer(), uds=str(path), lifespan="off"):
            async with fronting({"socket": path, "transport": transport}) as test:
                assert text_of((await test.chat(stream=True)).content) == DEFAULT_ANSWER


async def test_a_proxy_carries_calls_and_probes():
    asked = []

    async def proxy(wire):
        while True:
            head, body = await wire.request()
            method, url, _ = head.split(b"\r\n")[0].decode().split()
            asked.append(url)
            assert url.startswith(server.url)
            reply = await client.request(method, url, content=body)
            await wire.send(http_reply(reply.content, reply.status_code))

    async with serve(SimulatedServer(), lifespan="off") as server, httpx.AsyncClient(trust_env=False) as client:
        async with raw_server(proxy) as url, fronting({"url": server.url, "proxy": url}) as test:
            assert (await test.chat()).status_code == 200
    assert (asked[0], asked[-1]) == (f"{server.url}/v1/models", f"{server.url}/v1/chat/completions")


async def test_a_backend_may_be_an_app_or_have_an_httpx_transport():
    own = httpx.MockTransport(lambda request: httpx.Response(200, json={"path": request.url.path}))
    hold = asyncio.Event()
    app = SimulatedServer(answer=Answer(after=1, hold=hold))
    async with fronting(Backend(app=app), Backend("http://unused/x", models=["own"], transport=own)) as test:
        assert (await test.chat(model="own")).json() == {"path": "/x/chat/completions"}
        async with test.stream() as reply:
            await read_until(reply.aiter_lines(), "This")
        await until(lambda: app.hang_ups == 1)


async def test_a_slow_client_holds_the_backend_back(transport):
    event, written, blocked = chunked(delta("x" * 65536)), 0, asyncio.Event()

    async def handle(wire):
        nonlocal written
        await wire.request()
        await wire.send(SSE_HEAD)
        while written < 1000:
            wire.writer.write(event)
            written += 1
            try:
                await asyncio.wait_for(wire.writer.drain(), 0.5)
            except TimeoutError:
                blocked.set()
                await wire.writer.drain()
        await wire.send(chunked(delta("", "stop")), chunked(b""))

    async with raw_rig(handle, transport, limits={"unread_bytes": 1 << 20}) as test, test.stream() as reply:
        await asyncio.wait_for(blocked.wait(), 20)
        assert written < 500  # The rest of the 64 MB is in nobody's memory.
        assert len(text_of(await reply.aread())) == 1000 * 65536


async def test_a_client_that_stops_reading_loses_its_slot():
    async def handle(wire):
        await wire.request()
        await wire.send(SSE_HEAD)
        while True:
            await wire.send(chunked(delta("x" * 65536)))

    async with raw_rig(handle, timeouts={"client": 0.2}) as test, test.stream():
        await until(lambda: test.records)
        assert test.records[0].outcome == "cancelled"
        await test.idle()


async def test_the_connect_timeout(transport):
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(3):  # With its backlog full, the kernel ignores further attempts.
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        url = f"127.0.0.1:{listener.getsockname()[1]}"
        backend = {"url": url, "models": ["sim"], "transport": transport, "connect_timeout": 0.1}
        async with fronting(backend, plugins=off("health")) as test:
            reply = await test.chat()
    assert reply.status_code == 502
    assert "timeouts.connect" in reply.text
    assert test.records[0].attempts[0].failure is Failure.UNREACHABLE


@pytest.mark.parametrize("sent", [b"", SSE_HEAD, SSE_HEAD + chunked(b":\n\n")])
async def test_the_first_byte_timeout_runs_until_the_first_event(transport, sent):
    async def handle(wire):
        await wire.request()
        await wire.send(sent)
        await wire.closed()

    async with raw_rig(handle, transport, timeouts={"first_byte": 0.1}) as test:
        reply = await test.chat(stream=True)
        assert reply.status_code == 504
        assert "timeouts.first_byte" in reply.text
        assert test.gateway.pool.get("a").state is State.READY


async def test_the_silence_timeout(transport):
    server = SimulatedServer(answer=Answer(after=2, hold=asyncio.Event()))
    async with rig((server, {"transport": transport, "silence_timeout": 0.1})) as test:
        reply = await test.chat(stream=True)
        assert "timeouts.silence" in chunks_of(reply.content)[-1]["error"]["message"]
        await test.idle()


async def test_the_default_timeouts_allow_a_ten_minute_prefill():
    async with rig() as test:
        assert min(test.gateway.settings.timeouts.first_byte, test.gateway.settings.timeouts.silence) > 600


async def test_a_stale_socket_gets_one_resend_and_no_eviction(transport):
    requests = []

    async def handle(wire):
        requests.append(await wire.request())
        await wire.send(http_reply())
        requests.append(await wire.request())
        wire.reset()

    async with raw_rig(handle, transport) as test:
        assert [(await test.chat()).status_code for _ in range(2)] == [200, 200]
        assert (len(requests), test.gateway.pool.get("a").evictions) == (3, 0)
        assert len(test.records[1].attempts) == 1


async def test_a_refused_connection_names_no_address(transport):
    port = free_port()
    async with fronting(
        {"url": f"127.0.0.1:{port}", "models": ["sim"], "transport": transport}, plugins=off("health")
    ) as test:
        reply = await test.chat()
    assert reply.status_code == 502
    assert "refused" in reply.text
    assert str(port) not in reply.text


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_any_framing_reaches_the_sdk_as_the_same_text(transport, newline):
    stream = (
        (delta("한국어 🙂") + delta("data: [DONE]\n\n", "stop")).replace(b"data: {", b"data:{").replace(b"\n", newline)
    )
    pieces = [chunked(bytes([byte])) for byte in stream]
    async with raw_rig(answering(SSE_HEAD, *pieces, chunked(b"")), transport) as test, openai_client(test.url) as sdk:
        chunks = await sdk.chat.completions.create(model="sim", messages=HELLO, stream=True)
        assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == "한국어 🙂data: [DONE]\n\n"


async def test_a_huge_event_passes_and_one_past_the_limit_is_named(transport):
    handle = answering(SSE_HEAD, chunked(delta("x" * 5_000_000, "stop")), chunked(b""))
    async with raw_rig(handle, transport) as test:
        assert len(text_of((await test.chat(stream=True)).content)) == 5_000_000
    async with raw_rig(handle, transport, limits={"event_bytes": 1_000_000}) as test:
        reply = await test.chat(stream=True)
        assert reply.status_code == 502
        assert "limits.event_bytes" in reply.text


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (chunked(b""), "ended before the answer was complete"),
        (b"", "closed before the answer was complete"),
        (chunked(b'data: {"choi'), "closed before the answer was complete"),
        (chunked(b'data: {"error":{"code":500,"message":"out of memory"}}\n\ndata: [DONE]\n\n'), "out of memory"),
    ],
)
async def test_a_stream_that_breaks_ends_in_an_error_that_the_sdk_raises(transport, ending, message):
    handle = answering(SSE_HEAD, chunked(delta("a") + delta("b")), ending)
    async with raw_rig(handle, transport) as test, openai_client(test.url) as sdk:
        seen = []
        with pytest.raises(openai.APIError, match=message):
            async for chunk in await sdk.chat.completions.create(model="sim", messages=HELLO, stream=True):
                seen.append((chunk.choices[0].delta.content, chunk.choices[0].finish_reason))
        assert seen == [("a", None), ("b", None)]
        await until(lambda: test.records)
        assert (test.records[0].outcome, test.records[0].usage.completion_tokens) == ("failed", 2)


@pytest.mark.parametrize("ending", [chunked(b""), b""])
async def test_a_finish_reason_without_done_is_a_success(transport, ending):
    async with raw_rig(answering(SSE_HEAD, chunked(delta("a", "stop")), ending), transport) as test:
        assert (await test.chat(stream=True)).content == delta("a", "stop")
        assert test.records[0].outcome == "ok"


async def test_the_protocols_end_ends_a_call_though_the_socket_stays_open(transport):
    async def handle(wire):
        await wire.request()
        await wire.send(SSE_HEAD, chunked(delta("a", "stop") + b"data: [DONE]\n\n"))
        await wire.closed()

    async with raw_rig(handle, transport) as test:
        assert (await test.chat(stream=True)).content.endswith(b"[DONE]\n\n")
        await test.idle()


async def test_an_error_inside_a_200_is_a_failure(transport):
    error = b'{"error":{"code":400,"message":"bad grammar"}}'
    for handle in (answering(http_reply(error)), answering(SSE_HEAD, chunked(b"data: %b\n\n" % error))):
        async with raw_rig(handle, transport) as test:
            reply = await test.chat()
            assert reply.status_code == 400
            assert "bad grammar" in reply.text


async def test_a_compressed_reply_is_described_as_it_is_sent(transport):
    headers = b"content-type: application/json\r\ncontent-encoding: gzip\r\n"
    async with raw_rig(answering(http_reply(gzip.compress(b'{"a":1}'), headers=headers)), transport) as test:
        reply = await test.chat()
    assert (reply.content, reply.headers["content-length"], reply.headers.get("content-encoding")) == (
        b'{"a":1}',
        "7",
        None,
    )
    bomb = http_reply(gzip.compress(bytes(20_000_000)), headers=headers)
    async with raw_rig(answering(bomb), transport, limits={"reply_bytes": 1_000_000}) as test:
        assert "limits.reply_bytes" in (await test.chat()).text


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b'HTTP/1.0 200 OK\r\ncontent-type: application/json\r\n\r\n{"a":1}', 200),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + http_reply(), 200),
        (b"SSH-2.0-OpenSSH\r\n\r\n", 502),
        (http_reply(b'{"a":1}')[:-2], 502),
        (http_reply(b"<html>Sign in</html>", headers=b"content-type: text/html\r\n"), 502),
        (http_reply(b"", 307, b"location: http://127.0.0.1:1/elsewhere\r\n"), 502),
    ],
)
async def test_odd_http(transport, sent, status):
    async with raw_rig(answering(sent), transport) as test:
        reply = await test.chat()
    assert reply.status_code == status
    assert "elsewhere" not in f"{reply.headers}{reply.text}"


async def test_a_backend_sets_no_header_of_the_gateways(transport):
    headers = b"content-type: application/json\r\nset-cookie: a=b\r\nx-llmgate-backend: z\r\nx-request-id: theirs\r\n"
    headers += b"x-llmgate-vote: 3/3\r\naccess-control-allow-origin: *\r\nkeep-alive: timeout=5\r\n"
    async with raw_rig(answering(http_reply(headers=headers)), transport) as test:
        reply = await test.chat()
    assert set(reply.headers) == {
        "content-type",
        "content-length",
        "x-llmgate-backend",
        "x-request-id",
    }
    assert (reply.headers["x-llmgate-backend"], reply.headers["x-request-id"]) == ("a", test.records[0].id)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_before_the_first_token_closes_the_backends_socket(transport, stream):
    server = SimulatedServer(answer=Answer(hold=asyncio.Event()))
    async with rig((server, {"transport": transport})) as test:
        call = asyncio.create_task(test.chat(stream=stream))
        await until(lambda: server.active)
        await hang_up(call)
        await until(lambda: server.hang_ups == 1)
        await test.idle()
        assert (test.records[0].status, test.records[0].outcome) == (499, "cancelled")


async def test_there_is_no_hidden_ceiling_on_streams(transport):
    hold = asyncio.Event()
    server = SimulatedServer(kind="vllm", slots=None, answer=Answer("a b", after=1, hold=hold))
    body = b'{"model":"sim","stream":true}'

    async def call():
        async with test.gateway.submit("/v1/chat/completions", body) as reply:
            return text_of(b"".join([event.raw async for event in reply.events()]))

    async with rig((server, {"transport": transport})) as test:
        calls = asyncio.gather(*(call() for _ in range(300)))
        await until(lambda: server.active == 300, timeout=60)
        hold.set()
        assert await calls == ["a b"] * 300


def test_verification_of_certificates_is_on():
    from llmgate.upstream.transports.sockets import tls_context

    assert tls_context(None).verify_mode == ssl.CERT_REQUIRED
    assert tls_context(None).check_hostname is True


async def test_an_app_that_raises_has_answered_500_and_is_not_dead():
    async def broken(scope, receive, send):
        raise KeyError

    async with fronting(Backend(app=broken, name="a", models=["sim"]), plugins=off("failover", "health")) as test:
        assert ((await test.chat()).status_code, test.gateway.pool.get("a").state) == (500, State.READY)
