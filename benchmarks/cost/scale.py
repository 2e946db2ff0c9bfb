"""What a call costs at ten times the usual size, and how long the largest body holds up other streams."""

import asyncio
import functools
import statistics
import time

from benchmarks.cost import loads
from benchmarks.cost.backend import CHUNK_SECONDS
from benchmarks.cost.common import backends, spread, started, take_the_other_core
from benchmarks.processes import Process

ROUNDS = 3
gateway = functools.partial(started, "llmgate")


def compare(
    label: str, usual: tuple[Process, bytes, int], tenfold: tuple[Process, bytes, int], seconds: int = 2
) -> None:
    """Each side is a gateway, a body and a number of connections."""
    rounds = [
        [loads.request_cost(target, body, seconds, count)[0] for target, body, count in (usual, tenfold)]
        for _ in range(ROUNDS)
    ]
    costs = " to ".join(f"{statistics.median(side):,.0f}" for side in zip(*rounds, strict=True))
    print(f"| {label} | {costs} | {spread([large / small for small, large in rounds])} |", flush=True)


async def longest_pause(target: Process) -> float:
    """The longest gap in a stream, less its usual one, while a body just under the limit passes."""
    large = loads.request(loads.agent_prompt("local/bench", 64_000))
    async with loads.open_streams(target, 1, 100_000) as [(reader, _)]:
        answer, writer = await asyncio.open_connection("127.0.0.1", target.port)

        async def upload() -> None:
            for start in range(0, len(large), 1 << 20):
                writer.write(large[start : start + (1 << 20)])
                await writer.drain()
            assert b" 200 " in await answer.readline()

        passing, gaps = asyncio.create_task(upload()), []
        while not passing.done():
            began = time.monotonic()
            await reader.read(65536)
            gaps.append(time.monotonic() - began)
        passing.result()
        writer.close()
    return (max(gaps) - CHUNK_SECONDS) * 1000


def main() -> None:
    take_the_other_core()
    chat = loads.chat()
    print("| From the usual to ten times it | CPU µs for a call | Ratio |\n|---|---|---|")
    with backends(100) as urls:
        with gateway(urls[:10]) as few, gateway(urls) as many:
            compare("10 to 100 backends", (few, chat, 64), (many, chat, 64))
        with gateway(urls[:2], keys=100) as few, gateway(urls[:2], keys=1000) as many:
            compare("100 to 1,000 keys", (few, chat, 64), (many, chat, 64))
        with gateway(urls[:2], "slots = 4") as queueing:
            compare("400 to 4,000 queued calls", (queueing, chat, 408), (queueing, chat, 4008), seconds=6)
        with gateway(urls[:2]) as plain:
            small, large = (loads.agent_prompt("local/bench", size) for size in (400, 4000))
            compare("A 400 KB to a 4 MB body", (plain, small, 2), (plain, large, 2))
            pauses = [asyncio.run(longest_pause(plain)) for _ in range(ROUNDS)]
    print(f"\nA body of nearly 64 MiB holds up another stream for at most {spread(pauses)} ms")


if __name__ == "__main__":
    main()
