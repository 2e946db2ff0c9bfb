import asyncio
import contextlib
import json
import re
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import anthropic
import openai

from llmgate import Gateway
from llmgate.protocol.events import Framer
from llmgate.testing import Recorder, Rig, loopback_client, serve
from llmgate.testing.sockets import stop_listening

HELLO = [{"role": "user", "content": "Hello"}]
SSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LLMGATE = [sys.executable, "-m", "llmgate"]


def openai_client(url, key="none", **options):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, **options)


def anthropic_client(url, key="none"):
    return anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0)


def events_of(raw):
    return Framer(1 << 30).feed(raw)


def chunks_of(raw):
    return [data for event in events_of(raw) if (data := event.json()) is not None]


def text_of(raw):
    return "".join(c["delta"].get("content") or "" for chunk in chunks_of(raw) for c in chunk.get("choices", ()))


def delta(text, finish=None):
    chunk = {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]}
    return b"data: %b\n\n" % json.dumps(chunk, ensure_ascii=False).encode()


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def http_reply(body=b'{"choices":[]}', status=200, headers=b"content-type: application/json\r\n"):
    return b"HTTP/1.1 %d X\r\n%bcontent-length: %d\r\n\r\n%b" % (status, headers, len(body), body)


async def waiting(gateway):
    return (await gateway.status())["slots"]["waiting"]


async def queue_reaches(gateway, count):
    async with asyncio.timeout(10):
        while await waiting(gateway) != count:
            await asyncio.sleep(0.002)


async def hang_up(task):
    task.cancel()
    await asyncio.wait([task])


async def read_until(lines, wanted):
    """The lines of a stream, up to the first that has `wanted`."""
    seen = []
    async for line in lines:
        seen.append(line)
        if wanted in line:
            return seen
    raise AssertionError(f"{wanted!r} never came: {seen}")


class Wire:
    """One connection to a `raw_server`, for what no well-behaved server would do."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def request(self):
        head = await self.reader.readuntil(b"\r\n\r\n")
        fields = dict(line.lower().split(b": ", 1) for line in head.split(b"\r\n")[1:-2])
        return head, await self.reader.readexactly(int(fields.get(b"content-length", 0)))

    async def send(self, *pieces):
        for piece in pieces:
            self.writer.write(piece)
            await self.writer.drain()
            await asyncio.sleep(0)

    async def closed(self):
        with contextlib.suppress(ConnectionError):
            await self.reader.read()

    def reset(self):
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


@contextlib.asynccontextmanager
async def listening(handle):
    """Yields a loopback port, and runs `handle(reader, writer)` for each connection. None outlives the block."""
    tasks = []

    async def connected(reader, writer):
        tasks.append(asyncio.current_task())
        try:
            await handle(reader, writer)
            writer.close()
            await writer.wait_closed()
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            writer.close()

    listener = await asyncio.start_server(connected, "127.0.0.1", 0)
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        await stop_listening(listener)
        for _ in range(2):  # The turns that the last connection takes to reach `connected`.
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)


@contextlib.asynccontextmanager
async def raw_server(handle):
    async with listening(lambda reader, writer: handle(Wire(reader, writer))) as port:
        yield f"http://127.0.0.1:{port}"


def off(*names):
    return [{"use": name, "enabled": False} for name in names]


@contextlib.asynccontextmanager
async def fronting(*backends, plugins=(), **settings):
    """A rig for backends that the test serves itself."""
    recorder = Recorder()
    gateway = Gateway(backends, [*plugins, recorder], open=True, **settings)
    async with serve(gateway) as front, loopback_client(front.url) as client:
        yield Rig(gateway, front.url, client, [], [], recorder.records)


@contextlib.asynccontextmanager
async def raw_rig(handle, transport="direct", plugins=None, backend=(), **settings):
    """One raw backend, with no probes and no retries."""
    async with raw_server(handle) as url:
        options = {"name": "a", "url": url, "models": ["sim"], "transport": transport, **dict(backend)}
        async with fronting(
            options, plugins=off("health", "failover") if plugins is None else plugins, **settings
        ) as test:
            yield test


@contextlib.asynccontextmanager
async def serving(*command, **options):
    """A `serve` or `demo` process on a free port, once it has printed its banner."""
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*command, "--port", "0", **pipes, **options)
    try:
        banner = (await process.stdout.read(65536)).decode()
        assert "serving at" in banner, await process.stderr.read()
        while not banner.endswith("\n\n"):
            banner += (await process.stdout.read(65536)).decode()
        yield SimpleNamespace(process=process, banner=banner, url=re.search(r"serving at (\S+)/v1", banner)[1])
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def run_command(*arguments):
    done = await asyncio.to_thread(subprocess.run, [*LLMGATE, *arguments], capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


urlpatterns = []


def configure_django():
    from django.conf import settings

    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, SECRET_KEY="test", ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None)
