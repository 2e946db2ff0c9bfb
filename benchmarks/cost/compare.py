"""Compares the CPU that checkouts of llmgate use.

Two run at the same time on the same core, under the same load, so that a change in the machine's speed affects both.
"""

import argparse
import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cost import loads
from benchmarks.cost.common import backends, spread, started, take_the_other_core
from benchmarks.processes import Process

_LARGE, _BLOCKS = (loads.agent_prompt("local/bench", 400, blocks=blocks) for blocks in (False, True))
_EXTENDING = loads.agent_prompt("local/bench", 400, extends=True)
_TRANSLATED = loads.agent_prompt("local/bench", 400, blocks=True, extends=True, path=loads.MESSAGES)
LOADS: dict[str, Callable[[Process], float]] = {
    "request": lambda process: loads.request_cost(process, loads.chat(), 2)[0],
    "chunk": lambda process: asyncio.run(loads.chunk_cost(process, 2, 150)),
    "renamed-chunk": lambda process: asyncio.run(loads.chunk_cost(process, 2, 150, model="local/bench")),
    "translated-chunk": lambda process: asyncio.run(loads.chunk_cost(process, 2, 150, path=loads.MESSAGES)),
    "large-extending": lambda process: loads.request_cost(process, _EXTENDING, 2, 4)[0],
    "large-translated": lambda process: loads.request_cost(process, _TRANSLATED, 2, 4, loads.MESSAGES)[0],
    "large": lambda process: loads.request_cost(process, _LARGE, 2, 4)[0],
    "large-blocks": lambda process: loads.request_cost(process, _BLOCKS, 2, 4)[0],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="a checkout, with a src/llmgate")
    parser.add_argument("others", nargs="+", type=Path, help="checkouts to compare with it")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--backends", type=int, default=2)
    options = parser.parse_args()
    take_the_other_core()

    print("| Checkout | Load | CPU µs, base | CPU µs | Ratio in each round |\n|---|---|---|---|---|")
    with backends(options.backends) as urls, ThreadPoolExecutor(2) as threads:
        for other in options.others:
            for load in options.loads:
                gateways = (started("llmgate", urls, source=each.resolve() / "src") for each in (options.base, other))
                with next(gateways) as first, next(gateways) as second:
                    rounds = [list(threads.map(LOADS[load], (first, second))) for _ in range(options.rounds + 1)]
                rows = [(base, cost, cost / base) for base, cost in rounds[1:]]  # The first round is a warm-up.
                cells = [spread(list(column)) for column in zip(*rows, strict=True)]
                print(f"| {other.resolve().name} | {load} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
