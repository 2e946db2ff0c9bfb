"""Runs each router over the same seeded workloads on simulated servers."""

import argparse
import itertools
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.processes import CACHE
from benchmarks.routers import PEERS, ROUTERS, peer_program
from benchmarks.routing.lane import run_lane
from benchmarks.routing.workloads import WORKLOADS

Run = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--loads", nargs="+", type=float, default=[0.5, 0.75, 0.9])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=32, help="of each run; the first quarter is not timed")
    parser.add_argument("--lanes", type=int, default=1, help="runs of each router at once; each needs a core")
    parser.add_argument("--output", type=Path, default=CACHE / "routing.json")
    parser.add_argument("--chart", type=Path, help="where to draw the first workload")
    options = parser.parse_args()

    for name in PEERS.keys() & options.routers:
        peer_program(name)
    cells = list(itertools.product(options.workloads, options.loads, range(options.seeds)))
    lanes = [(name, cells[lane :: options.lanes]) for name in options.routers for lane in range(options.lanes)]
    with ProcessPoolExecutor(len(lanes)) as executor:
        futures = [executor.submit(run_lane, name, share, options.seconds) for name, share in lanes]
        runs = [run for future in futures for run in future.result()]
    options.output.parent.mkdir(exist_ok=True)
    options.output.write_text(json.dumps(runs))
    report(runs, options.chart)


def report(runs: list[Run], chart: Path | None) -> None:
    routers, workloads, loads = (
        list(dict.fromkeys(run[key] for run in runs)) for key in ("router", "workload", "load")
    )

    def figures(workload: str, load: float, name: str) -> tuple[float, float]:
        own = [run for run in runs if (run["workload"], run["load"], run["router"]) == (workload, load, name)]
        p95 = statistics.quantiles([seconds for run in own for seconds in run["first_token"]], n=20)[-1]
        return p95, sum(run["computed_tokens"] for run in own) / sum(run["ideal_tokens"] for run in own)

    print("p95 seconds to the first token over all seeds (and prompt tokens computed, against the ideal)\n")
    print(f"| Workload | Load | {' | '.join(routers)} | Against the best peer |\n{'|---' * (len(routers) + 3)}|")
    for workload, load in itertools.product(workloads, loads):
        row = [figures(workload, load, name) for name in routers]
        against = f"{row[0][0] / min(p95 for p95, _ in row[1:]):.2f}" if row[1:] else ""
        shown = " | ".join(f"{p95:.2f} ({ratio:.2f})" for p95, ratio in row)
        print(f"| {workload} | {load:.0%} | {shown} | {against} |")
    print()
    for name in routers:
        own = [run for run in runs if run["router"] == name]
        busiest = max(run["cpu_share"] for run in own)
        calls, failures = sum(len(run["first_token"]) for run in own), sum(run["failures"] for run in own)
        print(f"{name}: {calls} calls timed, {failures} failed, at most {busiest:.0%} of a core")
    if chart is not None:
        from benchmarks.charts import draw

        titles = ("p95 time to first token (s)", "Prompt tokens computed, against the ideal")
        panels = {
            title: {
                f"{load:.0%} load": {name: figures(workloads[0], load, name)[index] for name in routers}
                for load in loads
            }
            for index, title in enumerate(titles)
        }
        draw(panels, chart)


if __name__ == "__main__":
    main()
