"""The loads that a router is measured under. Each stops by itself."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from benchmarks.processes import Process
from benchmarks.routers import KEY

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_PROSE = "The quick brown fox jumps over the lazy dog, and thinks little of it. "
_CODE = 'def show(items):\n    for key, value in items.items():\n        print(f"{key}: {value[0]}")  # Show.\n'
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"


def chat(model: str = "bench", **fields: Any) -> bytes:
    """About 1 KB. `@@` is where each prompt differs."""
    messages = [{"role": "system", "content": _PROSE * 3}, {"role": "user", "content": f"@@ {_PROSE * 10}"}]
    return json.dumps({"model": model, **fields, "messages": messages}, separators=(",", ":")).encode()


def agent_prompt(model: str, kilobytes: int, *, blocks: bool = False, extends: bool = False, path: str = CHAT) -> bytes:
    """Turns of 4 KB, half prose and half code. Each is a string, or a list of one block.

    Prompts differ from their first turn on or, with `extends`, only in a last turn that they add.
    """
    turns: list[dict[str, Any]] = [
        {"role": ("user", "assistant")[n % 2], "content": f"{n} {_PROSE * 29}{_CODE * 19}"}
        for n in range(kilobytes // 4)
    ]
    if extends:
        turns.append({"role": "user", "content": f"@@ {_PROSE * 10}"})
    else:
        turns[0]["content"] = f"@@ {turns[0]['content']}"
    if blocks:
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    fields: dict[str, Any] = {"messages": [{"role": "system", "content": _PROSE * 30}, *turns]}
    if path == MESSAGES:
        fields = {"max_tokens": 1024, "system": _PROSE * 30, "messages": turns}
    return json.dumps({"model": model, **fields}, separators=(",", ":")).encode()


def request(body: bytes, path: str = CHAT) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {KEY}\r\n"
    body = body.replace(b"@@", b"%d" % time.monotonic_ns(), 1)
    return b"%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body)


def request_cost(
    target: Process, body: bytes, seconds: int, connections: int = 64, path: str = CHAT
) -> tuple[float, float]:
    """CPU microseconds for each request, and requests a second."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        script = Path(__file__).with_name("unique.lua")
        command = f"wrk -t1 -c{connections} -d{seconds}s --timeout 60s -s".split()
        cpu = target.cpu_seconds()
        said = subprocess.run(
            [*command, script, target.url + path, "--", file.name, KEY], capture_output=True, text=True, check=True
        )
        cpu = target.cpu_seconds() - cpu
    count, microseconds, errors = map(int, said.stdout.split("RESULT")[1].split())
    if errors or not count:
        raise RuntimeError(f"{errors} of {count} requests to {target.command} failed")
    wait_until_idle(target)
    return cpu / count * 1e6, count / microseconds * 1e6


def wait_until_idle(target: Process) -> None:
    """Waits until it has worked off what a load left behind, so that the next router has the core to itself."""
    for _ in range(300):
        cpu = target.cpu_seconds()
        time.sleep(0.1)
        if target.cpu_seconds() - cpu < 0.02:
            return


@contextlib.asynccontextmanager
async def open_streams(
    target: Process, count: int, chunks: int, path: str = CHAT, **fields: Any
) -> AsyncIterator[list[Streams]]:
    """Each has had its first chunk."""
    streams: list[Streams] = []

    async def one() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
        streams.append((reader, writer))
        writer.write(request(chat(**fields, stream=True, max_tokens=chunks), path))
        await reader.readuntil(b"data: ")

    try:
        async with asyncio.timeout(300):
            for start in range(0, count, 100):
                await asyncio.gather(*(one() for _ in range(min(100, count - start))))
        yield streams
    finally:
        for _, writer in streams:
            writer.close()


async def chunk_cost(target: Process, seconds: float, count: int = 300, **fields: Any) -> float:
    """CPU microseconds for each chunk, once the streams are open."""
    seen = 0

    async def read(reader: asyncio.StreamReader) -> None:
        nonlocal seen
        while data := await reader.read(65536):
            seen += data.count(b"data: ")

    async with open_streams(target, count, 100_000, **fields) as streams:
        readers = [asyncio.create_task(read(reader)) for reader, _ in streams]
        await asyncio.sleep(0.5)
        cpu, before = target.cpu_seconds(), seen
        await asyncio.sleep(seconds)
        cost = (target.cpu_seconds() - cpu) / (seen - before) * 1e6
        for reader in readers:
            reader.cancel()
    return cost


async def stream_memory(target: Process, count: int) -> float:
    """Kilobytes for each open stream."""
    before = target.memory()
    async with open_streams(target, count, 10**7):
        await asyncio.sleep(0.5)
        return (target.memory() - before) / count / 1000


async def ask(streams: Streams, body: bytes) -> bytes:
    """Returns the reply's head."""
    reader, writer = streams
    writer.write(request(body))
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if b"content-length" in head:
        await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
    else:
        await reader.readuntil(b"\r\n0\r\n\r\n")
    return head


async def latency(port: int, rate: int, seconds: float) -> tuple[float, float]:
    """The median and the 99th percentile in milliseconds, with requests sent at a fixed rate."""
    streams, body, times = await asyncio.open_connection("127.0.0.1", port), chat(), []
    start = time.monotonic()
    for number in range(int(rate * seconds)):
        await asyncio.sleep(start + number / rate - time.monotonic())
        began = time.perf_counter()
        await ask(streams, body)
        times.append((time.perf_counter() - began) * 1000)
    streams[1].close()
    return statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
