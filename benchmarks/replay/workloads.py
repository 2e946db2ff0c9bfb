"""Traces, and the ways to play them. A trace has times, lengths and a hash for each block of 512 tokens."""

import asyncio
import gzip
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from llmgate.testing import Hardware

BLOCK = 512
_LONGEST_THOUGHT = 30


@dataclass(eq=False)
class Job:
    blocks: list[int]
    """Those of the system prompt are negative."""
    prompt: int
    output: int
    caller: str = "users"
    arrived: float = 0
    first_token: float = 0
    ended: float = 0


Send = Callable[[Job], Awaitable[None]]
Workload = Callable[[Path, Send], Awaitable[None]]


@cache
def read_trace(folder: Path, name: str) -> list[dict[str, Any]]:
    path = folder / f"{name}.jsonl"
    if not path.exists() and not (path := folder / f"{name}.jsonl.gz").exists():
        raise SystemExit(f"{folder} has no {name}.jsonl or {name}.jsonl.gz. docs/benchmarks.md says where to get it.")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except (ValueError, OSError) as error:
            raise SystemExit(f"{path} is not JSON lines in UTF-8: {error}") from None


def timed(name: str, start: float, seconds: float, speed: float) -> Workload:
    """Calls at the trace's own times, however the pool is doing."""

    async def workload(folder: Path, send: Send) -> None:
        rows, loop = read_trace(folder, name), asyncio.get_running_loop()
        began = loop.time()
        async with asyncio.TaskGroup() as tasks:
            for row in rows:
                if 0 <= (at := row["timestamp"] / 1000 - start) < seconds:
                    await asyncio.sleep(began + at / speed - loop.time())
                    blocks = [-1 if (name, b) == ("mooncake-conversation", 0) else b for b in row["hash_ids"]]
                    job = Job(blocks, row["input_length"], max(row["output_length"], 1))
                    tasks.create_task(_awaited(send(job)))

    return workload


def agents(users: int, turns: int, seed: int, *, one_key: bool = False) -> Workload:
    """Each user works through recorded conversations, and waits for an answer before thinking.

    Users with one key share the start of their prompts. Those with their own share nothing, under any router.
    """

    async def user(sessions: list[dict[str, Any]], send: Send, number: int) -> None:
        chance, left = random.Random(seed * 1000 + number), turns
        caller, apart = ("team", 0) if one_key else (f"user {number}", number * 1000)
        await asyncio.sleep(chance.uniform(0, 120))
        while left:
            session, base = chance.choice(sessions), (number * 1000 + left) * 100_000
            shared = session["preamble"] * 3 // 4 // BLOCK
            for turn in session["turns"][:left]:
                await asyncio.sleep(min(max(turn["think"], 0), _LONGEST_THOUGHT))
                ids = [b for low, high in turn["hash_runs"] for b in range(low, high + 1)]
                blocks = [-b - apart if b <= shared and b == i + 1 else base + b for i, b in enumerate(ids)]
                await send(Job(blocks, max(turn["input_length"], 1), max(turn["output_length"], 1), caller))
                left -= 1

    async def workload(folder: Path, send: Send) -> None:
        sessions = read_trace(folder, "coding-agents")
        await asyncio.gather(*(user(sessions, send, number) for number in range(users)))

    return workload


def flooded(workload: Workload, calls: int, at: float) -> Workload:
    """Another caller sends many long prompts at once. Its own calls count only in the time that all the work takes."""

    async def flood(send: Send) -> None:
        await asyncio.sleep(at)
        jobs = [Job([10**12 + 16 * call + b for b in range(16)], 16 * BLOCK, 200, "flood") for call in range(calls)]
        await asyncio.gather(*map(send, jobs))

    async def both(folder: Path, send: Send) -> None:
        await asyncio.gather(workload(folder, send), flood(send))

    return both


async def _awaited(sending: Awaitable[None]) -> None:
    await sending


def _servers(count: int, **hardware: Any) -> list[Hardware]:
    return [Hardware(block=BLOCK, **hardware)] * count


_CHAT, _DOCUMENTS = "mooncake-conversation", "mooncake-synthetic"
_SLOW = _servers(4, prefill_rate=5000, step_seconds=0.02, kv_tokens=500_000)
_FAST = {"prefill_rate": 15_000, "step_seconds": 0.01, "kv_tokens": 800_000}

SCENARIOS: dict[str, tuple[list[Hardware], Workload]] = {
    "chat": (_servers(8), timed(_CHAT, 0, 900, 1.2)),
    "chat-busy": (_servers(8), timed(_CHAT, 0, 900, 1.6)),
    "documents": (_servers(6), timed(_DOCUMENTS, 0, 600, 1.0)),
    "unequal": (_servers(4) + _SLOW, timed(_CHAT, 0, 900, 1.0)),
    "agents": (_servers(4), agents(56, 40, seed=1)),
    "agents-busy": (_servers(4), agents(96, 40, seed=1, one_key=True)),
    "flood": (_servers(8), flooded(timed(_CHAT, 0, 450, 0.8), 800, at=100)),
}
VARIANTS: dict[str, tuple[list[Hardware], Workload]] = {
    "chat-2": (_servers(4, prefill_rate=25_000, kv_tokens=2_000_000, step_tokens=8192), timed(_CHAT, 1800, 900, 1.4)),
    "chat-busy-2": (_servers(6, **_FAST), timed(_CHAT, 2700, 800, 1.6)),
    "documents-2": (_servers(5, **_FAST), timed(_DOCUMENTS, 300, 600, 1.2)),
    "unequal-2": (_servers(2, **_FAST) + _SLOW, timed(_CHAT, 1000, 800, 0.7)),
    "agents-2": (_servers(5, **_FAST), agents(58, 40, seed=11)),
    "agents-busy-2": (_servers(3, prefill_rate=8000, kv_tokens=1_200_000), agents(84, 40, seed=12, one_key=True)),
    "flood-2": (_servers(6, **_FAST), flooded(timed(_CHAT, 2000, 450, 0.8), 900, at=60)),
}
"""The same kinds of traffic, with other windows, hardware and seeds. No constant was tuned on these."""
