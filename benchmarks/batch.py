"""How busy a batch job keeps a simulated pool, what it costs interactive calls, and how its memory grows.

python -m benchmarks.batch
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import httpx

from benchmarks.processes import Process, free_port, running
from llmgate.testing import SimulatedServer, chat_body, loopback_client, serve

CHAT = "/v1/chat/completions"
SERVERS, SLOTS = 4, 4
PREFILL_RATE, DECODE_RATE = 5000, 100  # Tokens a second.
INSTRUCTIONS, TEXT, ANSWER = 200, 50, (50, 150)  # A line's tokens: shared, its own, and made.
CHAT_PROMPT, CHAT_ANSWER = 400, 10
CHATS_A_SECOND = 2


class Bench(NamedTuple):
    gateway: Process
    client: httpx.AsyncClient
    servers: Sequence[SimulatedServer]


@contextlib.asynccontextmanager
async def bench(*, timed: bool, leave_free: int = 0, affinity: bool = True) -> AsyncIterator[Bench]:
    """A gateway in a process of its own, with an empty store and every default plugin."""
    options: dict[str, Any] = {"slots": SLOTS, "answer": "word", "host_cache_tokens": 0, "tokens_per_event": 25}
    if timed:
        options |= {"prefill_rate": PREFILL_RATE, "decode_rate": DECODE_RATE, "answer": "word " * ANSWER[1]}
    servers = [SimulatedServer(**options) for _ in range(SERVERS)]
    async with contextlib.AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(serve(server, lifespan="off"))).url for server in servers]
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "llmgate.toml")
        plugins = (
            f'{{ use = "batches", leave_free = {leave_free} }}, {{ use = "affinity", enabled = "{int(affinity)}" }}'
        )
        config.write_text(f"backends = {urls}\nplugins = [{plugins}]")
        command = [
            sys.executable,
            "-m",
            "llmgate",
            "serve",
            "--config",
            str(config),
            "--port",
            str(port := free_port()),
        ]
        gateway = stack.enter_context(running(Process(command, port)))
        await asyncio.to_thread(gateway.wait_for, "/ready")
        yield Bench(gateway, await stack.enter_async_context(loopback_client(gateway.url, timeout=120)), servers)


def words(chance: random.Random, count: int) -> str:
    return chance.randbytes(2 * count).hex(" ", 2)


async def upload(client: httpx.AsyncClient, lines: int, *, timed: bool = True) -> str:
    """Untimed lines are as large, but have few tokens, so that the simulation keeps up."""
    chance = random.Random(1)
    instructions = [words(chance, INSTRUCTIONS) for _ in range(8)]
    prompts = (f"{chance.choice(instructions)} {words(chance, TEXT)}" for _ in range(lines))
    bodies = (
        chat_body(prompt, max_tokens=chance.randint(*ANSWER))
        if timed
        else chat_body(prompt.replace(" ", "-"), max_tokens=1)
        for prompt in prompts
    )
    content = "\n".join(json.dumps({"custom_id": str(n), "url": CHAT, "body": body}) for n, body in enumerate(bodies))
    file = await client.post("/v1/files", data={"purpose": "batch"}, files={"file": content.encode()})
    return str(file.json()["id"])


async def start_job(client: httpx.AsyncClient, file_id: str) -> str:
    return str((await client.post("/v1/batches", json={"input_file_id": file_id, "endpoint": CHAT})).json()["id"])


async def results(client: httpx.AsyncClient, job_id: str, lines: int) -> None:
    while not (job := (await client.get(f"/v1/batches/{job_id}")).json())["completed_at"]:
        assert not job["failed_at"], job
        await asyncio.sleep(0.1)
    assert (await client.get(f"/v1/files/{job['output_file_id']}/content")).content.count(b"\n") == lines


async def busy_share(servers: Sequence[SimulatedServer], work: asyncio.Future[Any]) -> float:
    """The share of the servers' own slots that are in use, over the time until `work` ends."""
    used, began = 0.0, monotonic()
    last = began
    while not work.done():
        active = sum(min(server.active, SLOTS) for server in servers)
        await asyncio.sleep(0.01)
        used += active * (monotonic() - last)
        last = monotonic()
    await work
    return used / (last - began) / (SERVERS * SLOTS)


def lines_for(seconds: float) -> int:
    return round(seconds * SERVERS * SLOTS * DECODE_RATE / statistics.mean(ANSWER))


async def idle_pool(lines: int, together: asyncio.Barrier) -> float:
    """From the job's creation until its results are downloaded, so its start and its tail count."""
    async with bench(timed=True) as (_, client, servers):
        file_id = await upload(client, lines)
        await together.wait()
        job_id = await start_job(client, file_id)
        busy = await busy_share(servers, asyncio.ensure_future(results(client, job_id, lines)))
        await together.wait()
        return busy


async def first_token(client: httpx.AsyncClient, delay: float, prompt: str) -> float:
    await asyncio.sleep(delay)
    began = monotonic()
    async with client.stream("POST", CHAT, json=chat_body(prompt, stream=True, max_tokens=CHAT_ANSWER)) as reply:
        times = [monotonic() - began async for line in reply.raise_for_status().aiter_lines() if "word" in line]
    return times[0]


async def one_at_a_time(client: httpx.AsyncClient, seconds: float, count: int) -> list[float]:
    """Each chat follows the last one's end, after a random pause."""
    chance = random.Random(2)
    pauses = [chance.uniform(0, seconds / count) for _ in range(count)]
    return [await first_token(client, pause, words(chance, CHAT_PROMPT)) for pause in pauses]


async def overlapping(client: httpx.AsyncClient, seconds: float, count: int) -> list[float]:
    """Chats arrive at random, whether or not earlier ones have ended."""
    chance = random.Random(3)
    chats = [first_token(client, chance.uniform(0, seconds), words(chance, CHAT_PROMPT)) for _ in range(count)]
    return await asyncio.gather(*chats)


async def beside_a_job(leave_free: int | None, seconds: float, together: asyncio.Barrier) -> list[float]:
    """The p95 time to first token for each kind of chats, then how busy the pool was. With None there is no job."""

    async def chats() -> list[float]:
        count = max(round(seconds / 2 * CHATS_A_SECOND), 2)
        found = [await kind(client, seconds / 2, count) for kind in (one_at_a_time, overlapping)]
        return [statistics.quantiles(times, n=20, method="inclusive")[-1] for times in found]

    async with bench(timed=True, leave_free=leave_free or 0) as (_, client, servers):
        if leave_free is not None:
            await start_job(client, await upload(client, lines_for(2 * seconds + 30)))
        place = await together.wait()
        await first_token(client, 1 + place / 20, "Warm up.")  # And so the cases' chats do not coincide.
        busy = await busy_share(servers, work := asyncio.ensure_future(chats()))
        await together.wait()
        return [*work.result(), busy]


async def peak_memory(lines: int, affinity: bool) -> int:
    """Over the upload, the whole job and the download, on servers that take no time."""

    async def job() -> None:
        await results(client, await start_job(client, await upload(client, lines, timed=False)), lines)

    async with bench(timed=False, affinity=affinity) as (gateway, client, _):
        work, peak = asyncio.ensure_future(job()), 0
        own = gateway.family[0]
        while not work.done():
            peak = max(peak, own.memory_info().rss)
            await asyncio.wait([work], timeout=0.02)
        await work
        return peak


async def measure(seconds: float, sizes: Sequence[int]) -> None:
    # These mostly sleep, so they run side by side, and whatever else the machine does affects them alike.
    cases = {"No job": None, **{f"A job, `leave_free = {free}`": free for free in (0, 1, 2)}}
    lines, together = lines_for(seconds), asyncio.Barrier(len(cases) + 1)
    busy, found = await asyncio.gather(
        idle_pool(lines, together), asyncio.gather(*(beside_a_job(free, seconds, together) for free in cases.values()))
    )
    print(f"Slots busy over a whole job of {lines:,} lines, on an idle pool: {busy:.1%}.\n")
    print("| Chats beside | p95 to first token, one at a time | p95, overlapping | Slots busy |\n|---|---|---|---|")
    for name, (*times, share) in zip(cases, found, strict=True):
        cells = [f"{p95 * 1000:.0f} ms ({p95 / alone:.2f}x)" for p95, alone in zip(times, found[0], strict=False)]
        print(f"| {name} | {' | '.join(cells)} | {share:.0%} |")
    await measure_memory(sizes)


async def measure_memory(sizes: Sequence[int]) -> None:
    print("\n| Job | Gateway's peak memory | Without `affinity` |\n|---|---|---|", flush=True)
    rows = [[await peak_memory(size, affinity) for affinity in (True, False)] for size in sizes]
    for size, peaks in zip(sizes, rows, strict=True):
        cells = [f"{peak / 1e6:.0f} MB ({peak / first:.2f}x)" for peak, first in zip(peaks, rows[0], strict=True)]
        print(f"| {size:,} lines | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long the timed part runs")
    parser.add_argument("--lines", type=int, nargs="+", default=[5000, 50_000], help="the jobs whose memory is taken")
    options = parser.parse_args()
    asyncio.run(measure(options.seconds, options.lines))


if __name__ == "__main__":
    main()
