"""Sends a trace to real servers, through any router, in real time. The prompts are random words."""

import argparse
import asyncio
import json
import os
import random
import sys
from functools import lru_cache, partial
from pathlib import Path

import httpx

from benchmarks.replay.figures import Figures, play, table
from benchmarks.replay.routers import messages_of
from benchmarks.replay.workloads import BLOCK, Job, Workload, agents, timed

KEY_VARIABLE = "LLMGATE_KEY"
# Each is one token in the usual vocabularies.
_WORDS = "time year way day man thing world life hand part child eye place work week case point group home water"


@lru_cache(maxsize=20_000)
def words(run: int, count: int, block: int) -> str:
    """`run` keeps one run from finding another's prompts in a cache."""
    return " ".join(random.Random(f"{run} {block}").choices(_WORDS.split(), k=count))


async def measure(url: str, model: str, workload: Workload, folder: Path, scale: float) -> Figures:
    text_of = partial(words, random.getrandbits(64), max(round(BLOCK * scale), 1))
    headers = {"authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE, "").strip()) else {}
    now = asyncio.get_running_loop().time
    problems: set[int | str] = set()

    async def send(job: Job) -> None:
        messages = messages_of(job, text_of)
        if messages[-1]["role"] != "user":
            messages.append({"role": "user", "content": "Go on."})
        body = {"model": model, "messages": messages, "stream": True, "ignore_eos": True}
        try:
            cap = {"max_tokens": max(round(job.output * scale), 1)}
            async with client.stream("POST", "/v1/chat/completions", json=body | cap) as reply:
                reply.raise_for_status()
                async for line in reply.aiter_lines():
                    if line.startswith('data: {"error"'):
                        raise httpx.ReadError("a stream ended with an error")
                    if line.startswith("data: {") and _has_token(line):
                        job.first_token = job.first_token or now()
            job.first_token, job.ended = job.first_token or now(), now()
        except httpx.HTTPError as error:
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
            if status not in problems:
                problems.add(status)
                print(f"A call failed: {status}.", file=sys.stderr)

    limits, base = httpx.Limits(max_connections=None), url.rstrip("/").removesuffix("/v1")
    async with httpx.AsyncClient(base_url=base, headers=headers, limits=limits, timeout=900) as client:
        return await play(workload, folder, send)


def _has_token(line: str) -> bool:
    """A router's keep-alive chunk has no text."""
    delta = (json.loads(line.removeprefix("data: ")).get("choices") or [{}])[0].get("delta") or {}
    return any(value for name, value in delta.items() if name != "role")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay.real", description=__doc__)
    parser.epilog = f"If the routers need a key, put it in {KEY_VARIABLE}."
    parser.add_argument("traces", type=Path, help="the folder that has the traces")
    parser.add_argument("urls", nargs="+", help="routers in front of the same servers; each gets the trace in turn")
    parser.add_argument("--model", required=True)
    parser.add_argument("--trace", default="mooncake-conversation", help="its name, or coding-agents")
    parser.add_argument("--seconds", type=float, default=300, help="how much of a timed trace to play")
    parser.add_argument(
        "--speed", type=float, default=0.15, help="0.15 suits one server that reads 10,000 tokens a second"
    )
    parser.add_argument("--agents", type=int, default=16)
    parser.add_argument("--turns", type=int, default=20, help="for each agent")
    parser.add_argument("--scale", type=float, default=1, help="shrinks prompts and answers, for a small context")
    given = parser.parse_args()
    workload = timed(given.trace, 0, given.seconds, given.speed)
    if given.trace == "coding-agents":
        workload = agents(given.agents, given.turns, seed=1, one_key=True)
    runs = (measure(url, given.model, workload, given.traces, given.scale) for url in given.urls)
    print(table("Router", {f"{number}": asyncio.run(run) for number, run in enumerate(runs, 1)}))


if __name__ == "__main__":
    main()
