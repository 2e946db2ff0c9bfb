"""Replays traces on a model of vLLM, in virtual time. docs/scheduling.md explains the figures."""

import argparse
from pathlib import Path

from benchmarks.charts import draw_ratios
from benchmarks.replay.figures import ALL, FIRST, P99, WHOLE, Figures, play, table
from benchmarks.replay.routers import POLICIES, ROUTERS, Router
from benchmarks.replay.workloads import SCENARIOS, VARIANTS
from llmgate.testing import run_in_virtual_time
from llmgate.testing.batching import BatchingEngine

KNOWN = SCENARIOS | VARIANTS


async def measure(scenario: str, router: Router, folder: Path) -> Figures:
    hardware, workload = KNOWN[scenario]
    engines = [BatchingEngine(each) for each in hardware]
    async with router(engines) as send:
        figures = await play(workload, folder, send)
    computed, asked = sum(e.computed_tokens for e in engines), sum(e.asked_tokens for e in engines)
    return figures | {"Cached, %": 100 - 100 * computed / asked}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that has the traces")
    parser.add_argument("--scenarios", nargs="+", choices=list(KNOWN), default=list(SCENARIOS))
    parser.add_argument("--variants", action="store_true", help="use other windows, hardware and seeds")
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    ratios = {}
    for scenario in VARIANTS if given.variants else given.scenarios:
        rows = {name: run_in_virtual_time(measure(scenario, router, given.traces)) for name, router in ROUTERS.items()}
        print(table(scenario, rows), flush=True)
        ours = rows["llmgate"]
        ratios[scenario] = {key: ours[key] / min(rows[p][key] for p in POLICIES) for key in (FIRST, P99, WHOLE, ALL)}
    print(table("llmgate against the best policy", ratios))
    if given.chart:
        draw_ratios(ratios, "llmgate's time, divided by that of the best of five published policies", given.chart)


main()
