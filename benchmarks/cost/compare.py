"""Compares the CPU that checkouts of llmgate use.

Two run at the same time on the same core, under the same load, so that a change in the machine's speed affects both.
"""

import argparse
import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cost import loads
from benchmarks.cost.common import PREFIX, ROUTER_CORE, backends, spread, take_the_other_core
from benchmarks.processes import Process
from benchmarks.routers import AUTHORIZATION, llmgate_config, router

_LARGE, _BLOCKS = (loads.agent_prompt("local/bench", 400, blocks=blocks) for blocks in (False, True))
LOADS: dict[str, Callable[[Process], float]] = {
    "request": lambda process: loads.request_cost(process, loads.chat(), 2)[0],
    "chunk": lambda process: asyncio.run(loads.chunk_cost(process, 2, 150)),
    "renamed-chunk": lambda process: asyncio.run(loads.chunk_cost(process, 2, 150, model="local/bench")),
    "large": lambda process: loads.request_cost(process, _LARGE, 2, 4)[0],
    "large-blocks": lambda process: loads.request_cost(process, _BLOCKS, 2, 4)[0],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="a checkout, with a src/llmgate")
    parser.add_argument("others", nargs="+", type=Path, help="checkouts to compare with it")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    take_the_other_core()

    print("| Checkout | Load | CPU µs, base | CPU µs | Ratio in each round |\n|---|---|---|---|---|")
    with backends(2) as urls, ThreadPoolExecutor(2) as threads:
        for other in options.others:
            for load in options.loads:
                with started(options.base, urls) as first, started(other, urls) as second:
                    rounds = [list(threads.map(LOADS[load], (first, second))) for _ in range(options.rounds + 1)]
                rows = [(base, cost, cost / base) for base, cost in rounds[1:]]  # The first round is a warm-up.
                cells = [spread(list(column)) for column in zip(*rows, strict=True)]
                print(f"| {other.resolve().name} | {load} | {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def started(checkout: Path, urls: list[str]) -> Iterator[Process]:
    config, source = llmgate_config(urls, plugins=PREFIX), checkout.resolve() / "src"
    with router("llmgate", urls, "bench", smart=False, core=ROUTER_CORE, config=config, source=source) as process:
        process.wait_for("/v1/chat/completions", loads.chat(), AUTHORIZATION)
        yield process


if __name__ == "__main__":
    main()
