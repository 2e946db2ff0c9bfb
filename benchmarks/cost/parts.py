"""Where a 1 KB request's CPU goes. Each row turns off one more part of the gateway."""

import argparse
import contextlib

from benchmarks.cost import loads
from benchmarks.cost.common import CACHE_AWARE, backends, spread, started, take_the_other_core


def _off(*names: str) -> str:
    return "".join(f'[[plugins]]\nuse = "{name}"\nenabled = false\n' for name in names)


PARTS = {
    "Everything on": "",
    "Without token scheduling": '[[plugins]]\nuse = "slots"\ntokens = false\n',
    "Nor `log`, `calls`, `metrics` or `status`": _off("log", "calls", "metrics", "status"),
    "Nor `affinity`, `balance` or `failover`": _off("affinity", "balance", "failover"),
    "Nor the eight that have nothing to do": _off(
        "limits", "heartbeat", "fanout", "followups", "responses", "translate", "repair", "ollama"
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    take_the_other_core()
    with backends(2) as urls, contextlib.ExitStack() as stack:
        processes, plugins = {}, ""
        for label, more in PARTS.items():
            processes[label] = stack.enter_context(started("llmgate", urls, plugins=(plugins := plugins + more)))
        processes |= {subject: stack.enter_context(started(subject, urls)) for subject in ("bare relay", CACHE_AWARE)}
        found = [
            {label: loads.request_cost(process, loads.chat(), 2)[0] for label, process in processes.items()}
            for _ in range(rounds)
        ]
    print(f"| | CPU µs | Against {CACHE_AWARE} |\n|---|---|---|")
    for label in processes:
        ratios = [costs[label] / costs[CACHE_AWARE] for costs in found]
        print(f"| {label} | {spread([costs[label] for costs in found])} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
