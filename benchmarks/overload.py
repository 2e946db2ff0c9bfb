"""What one caller's worst inputs cost a gateway that has 2 GiB, and how long another caller's stream pauses."""

import asyncio
import contextlib
import gzip
import json
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from benchmarks.processes import Process, free_port, running
from llmgate.testing import chat_body, loopback_client, serve

MB = 1_000_000
MEMORY_CAP = 2 << 30
CHAT = "/v1/chat/completions"
CONFIG = """backends = [{{ url = "{url}", models = ["sim"], slots = 64 }}]
timeouts = {{ upload = {patience}, client = {patience} }}
[[plugins]]
use = "auth"
keys = [{{ name = "ann", key = "ann" }}, {{ name = "bob", key = "bob", admin = true }}]
"""


def post(body: bytes, *headers: str, path: str = CHAT, missing: int = 0) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "host: localhost", "x-api-key: ann", f"content-length: {len(body) + missing}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode() + body


def chat(text: str, **fields: object) -> bytes:
    return json.dumps(chat_body(text) | fields).encode()


def form(dispositions: Iterable[str]) -> bytes:
    parts = [
        f"--B\r\nContent-Disposition: form-data; {each}\r\n\r\nsim\r\n" for each in ['name="model"', *dispositions]
    ]
    body = "".join([*parts, "--B--\r\n"]).encode()
    return post(body, "content-type: multipart/form-data; boundary=B", path="/v1/audio/transcriptions")


@dataclass(frozen=True)
class Input:
    request: Callable[[], bytes]
    copies: int = 1
    """Each on a connection of its own, at once."""


INPUTS = {
    "40 MB of header lines": Input(lambda: b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * (40 * MB // 6)),
    "One header of 40 MB": Input(lambda: b"GET / HTTP/1.1\r\na: " + b"b" * (40 * MB)),
    "40 gzip bodies of 58 KB": Input(lambda: post(gzip.compress(chat("a" * (60 * MB))), "content-encoding: gzip"), 40),
    "20 uploads of 60 MB, each a byte short": Input(lambda: post(chat("a" * (60 * MB)), missing=1), 20),
    "20 unread replies of 28 MB": Input(lambda: post(chat("large")), 20),
    "20 unread streams that never end": Input(lambda: post(chat("endless", stream=True)), 20),
    "A form with 250 file names of 8,000 semicolons": Input(
        lambda: form(f'name="f{n}"; filename="{";" * 8000}"' for n in range(250))
    ),
    "A `model` that is a list of 30 MB": Input(lambda: post(b'{"model":[%b[]]}' % (b"[]," * (10 * MB)))),
    "`messages` that are 30 MB of empty objects": Input(
        lambda: post(b'{"model":"sim","messages":[%b{}]}' % (b"{}," * (10 * MB)))
    ),
    "12 MB of escaped Chinese, with half a surrogate": Input(lambda: post(chat("中" * (2 * MB) + "\ud83d"))),
}


async def backend(scope: Scope, receive: Receive, send: Send) -> None:
    """Looks only at a body's start, so that the work that is measured is the gateway's."""

    async def events(text: str, pause: float) -> AsyncIterator[str]:
        while True:
            yield f'data: {{"choices":[{{"index":0,"delta":{{"content":"{text}"}}}}]}}\n\n'
            await asyncio.sleep(pause)

    start = b""
    async for piece in Request(scope, receive).stream():
        start = start or piece[:200]
    reply: Response = JSONResponse({"choices": [], "data": []})
    if b"steady" in start:
        reply = StreamingResponse(events("word", 0.01), media_type="text/event-stream")
    elif b"endless" in start:
        reply = StreamingResponse(events("a" * 50_000, 0.001), media_type="text/event-stream")
    elif b"large" in start:
        reply = StreamingResponse([b'{"text":"', *[b"a" * MB] * 28, b'"}'], media_type="application/json")
    await reply(scope, receive, send)


@dataclass
class Result:
    statuses: Counter[int] = field(default_factory=Counter)
    peak: int = 0
    """The gateway's most resident bytes."""
    pause: float = 0


@contextlib.asynccontextmanager
async def capped_gateway(patience: float) -> AsyncIterator[Process]:
    async with serve(backend, lifespan="off") as server:
        with tempfile.TemporaryDirectory() as folder:
            (config := Path(folder, "llmgate.toml")).write_text(CONFIG.format(url=server.url, patience=patience))
            command = [sys.executable, "-m", "llmgate", "serve", "--config", str(config), "--port"]
            with running(Process([*command, str(port := free_port())], port)) as gateway:
                resource.prlimit(gateway.family[0].pid, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
                await asyncio.to_thread(gateway.wait_for, "/ready")
                yield gateway


async def status_of(port: int, request: bytes, stack: contextlib.ExitStack) -> int:
    """Reads the status and no more, and leaves the connection open."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stack.callback(lambda: writer.transport.abort())  # This keeps the writer, which would close when it was freed.

    async def write() -> None:
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(request), 1 << 18):
                writer.write(request[start : start + (1 << 18)])
                await writer.drain()
                await asyncio.sleep(0)

    stack.callback(asyncio.create_task(write()).cancel)
    return int((await reader.readline()).split()[1])


async def measure(sent: Input, patience: float = 5) -> Result:
    """Ends when every copy has a status, and its call has ended."""
    request, result = sent.request(), Result()

    async def watch(lines: AsyncIterator[str]) -> None:
        last = time.monotonic()
        async for _ in lines:
            result.pause, last = max(result.pause, time.monotonic() - last), time.monotonic()

    async with (
        capped_gateway(patience) as gateway,
        loopback_client(gateway.url, headers={"x-api-key": "bob"}) as client,
        client.stream("POST", CHAT, content=chat("steady", stream=True)) as steady,
    ):
        process, watching = gateway.family[0], asyncio.create_task(watch(steady.aiter_lines()))
        with contextlib.ExitStack() as stack:
            copies = (status_of(gateway.port, request, stack) for _ in range(sent.copies))
            result.statuses.update(await asyncio.gather(*copies))
            while sent.copies > 1 and await calls_ended(client) < sent.copies:
                await asyncio.sleep(0.1)
        if watching.done() or (await client.post(CHAT, content=chat("Hello"))).is_error:
            raise RuntimeError("The other caller was not served.")
        watching.cancel()
        await asyncio.wait([watching])
        result.peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024
    return result


async def calls_ended(client: httpx.AsyncClient) -> float:
    return sum(map(float, re.findall(r"(?m)^llmgate_calls_total.* (\S+)$", (await client.get("/metrics")).text)))


async def main() -> None:
    print("| One caller sends | Statuses | Most MB | Another's longest pause, ms |\n|---|---|---|---|")
    for name, sent in INPUTS.items():
        result = await measure(sent)
        counts = sorted(result.statuses.items())
        statuses = ", ".join(f"{status} ({count})" if sent.copies > 1 else str(status) for status, count in counts)
        print(f"| {name} | {statuses} | {result.peak // MB} | {result.pause * 1000:.0f} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
