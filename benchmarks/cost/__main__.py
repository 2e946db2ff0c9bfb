"""Measures each router in turn against the same two near-free backends. The router has one core, all else another."""

import argparse
import asyncio
import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cost import loads
from benchmarks.cost.common import CACHE_AWARE, ROUND_ROBIN, SUBJECTS, backends, spread, started, take_the_other_core
from benchmarks.processes import Process
from benchmarks.routers import PEERS, peer_program

TWENTY = "".join(f'[[plugins]]\nuse = "benchmarks.cost.plugins:Passing"\nname = "p{n}"\n' for n in range(20))
VARIANTS = ("mounted in FastAPI", "on httpx", "renamed model", "with 20 more plugins", "bare relay")
REQUEST, CHUNK, LARGE = "CPU µs, 1 KB request", "CPU µs, chunk", "CPU µs, 400 KB request"
PADDED, BLOCKS = "CPU µs, padded chunk", "CPU µs, 400 KB in blocks"
EXTENDING = "CPU µs, 400 KB that extends an earlier prompt"
TRANSLATED_CHUNK, TRANSLATED_LARGE = "CPU µs, translated chunk", "CPU µs, 400 KB translated"
START = "Seconds to first answer"


class Results(defaultdict[str, dict[str, list[float]]]):
    """Each measure's value for each subject, in each round."""

    def __init__(self) -> None:
        super().__init__(dict)

    def add(self, subject: str, measures: dict[str, float]) -> None:
        for measure, value in measures.items():
            self[measure].setdefault(subject, []).append(value)

    def show(self, subjects: Sequence[str]) -> None:
        print(f"\n| | {' | '.join(subjects)} |\n{'|---' * (len(subjects) + 1)}|")
        for measure, values in self.items():
            if any(subject in values for subject in subjects):
                print(f"| {measure} | {' | '.join(spread(values.get(subject, [])) for subject in subjects)} |")

    def ratios(self, measure: str, subject: str, other: str) -> list[float]:
        return [a / b for a, b in zip(self[measure].get(subject, []), self[measure].get(other, []), strict=False)]


@contextlib.contextmanager
def idle(subject: str, urls: list[str], results: Results) -> Iterator[Process]:
    backend, plugins = 'transport = "httpx"' * (subject == "on httpx"), TWENTY * (subject == "with 20 more plugins")
    with started(subject, urls, backend, plugins) as process:
        loads.wait_until_idle(process)
        results.add(subject, {START: process.seconds_to_answer, "MB when idle": process.memory() / 1e6})
        yield process


def measure(subject: str, process: Process, direct_port: int, seconds: int) -> dict[str, float]:
    model = "local/bench" if subject == "renamed model" else "bench"
    slow = subject in ("litellm", "on httpx")
    # With fewer calls in hand when the time is up, less of a slow router's work goes uncounted.
    cpu, rate = loads.request_cost(process, loads.chat(model), seconds, 4 if slow else 64)
    found = {REQUEST: cpu, "Requests a second": rate}
    if subject == "with 20 more plugins":
        return found

    def chunk(**fields: Any) -> float:
        cost = asyncio.run(loads.chunk_cost(process, seconds, 30 if subject == "litellm" else 300, **fields))
        loads.wait_until_idle(process)
        return cost

    def large(path: str = loads.CHAT, **shape: bool) -> float:
        body = loads.agent_prompt("bench" if subject in SUBJECTS[1:] else "local/bench", 400, path=path, **shape)
        return loads.request_cost(process, body, seconds, 4, path)[0]

    found[CHUNK] = chunk(model=model)
    if subject in ("llmgate", "litellm"):
        found[TRANSLATED_CHUNK] = chunk(path=loads.MESSAGES)
        found[TRANSLATED_LARGE] = large(loads.MESSAGES, blocks=True, extends=True)
    found[EXTENDING] = large(extends=True)
    if subject in ("llmgate", ROUND_ROBIN, CACHE_AWARE):  # The shapes that suit llmgate least.
        found |= {LARGE: large(), BLOCKS: large(blocks=True), PADDED: chunk(padded=True)}
    if subject in SUBJECTS:
        through, direct = (asyncio.run(loads.latency(port, 25, seconds)) for port in (process.port, direct_port))
        found |= {"Added ms at 25 a second, p50": through[0] - direct[0], "Added ms, p99": through[1] - direct[1]}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS + VARIANTS, default=SUBJECTS + VARIANTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each load")
    parser.add_argument("--streams", type=int, default=5000, help="to hold open, for their memory")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    for name in PEERS.keys() & {subject.partition(",")[0] for subject in options.subjects}:
        peer_program(name)
    take_the_other_core()

    results = Results()
    with backends(2) as urls:
        for subject in options.subjects:
            with idle(subject, urls, Results()) as process:  # This start also warms the disk cache.
                if subject not in ("litellm", "on httpx", "with 20 more plugins"):
                    results.add(
                        subject, {"KB for each open stream": asyncio.run(loads.stream_memory(process, options.streams))}
                    )
        with contextlib.ExitStack() as stack:
            processes = {subject: stack.enter_context(idle(subject, urls, results)) for subject in options.subjects}
            for _ in range(options.rounds):
                for subject, process in processes.items():
                    results.add(subject, measure(subject, process, int(urls[0].rpartition(":")[2]), options.seconds))
    report(results, options.subjects, options.chart)


def report(results: Results, subjects: Sequence[str], chart: Path | None) -> None:
    for group in (SUBJECTS, VARIANTS):
        if shown := [subject for subject in group if subject in subjects]:
            results.show(shown)
    print("\n| llmgate's ratio in each round | |\n|---|---|")
    for measure in (REQUEST, CHUNK, EXTENDING, LARGE, BLOCKS, PADDED):
        for peer in (ROUND_ROBIN, CACHE_AWARE):
            print(f"| {measure}, against {peer} | {spread(results.ratios(measure, 'llmgate', peer))} |")
    pairs = zip(*(results[measure].get("llmgate", []) for measure in (TRANSLATED_CHUNK, CHUNK)), strict=True)
    print(f"| {TRANSLATED_CHUNK}, against one passed through | {spread([a / b for a, b in pairs])} |")
    for measure in (REQUEST, CHUNK, TRANSLATED_CHUNK, TRANSLATED_LARGE, START):
        print(f"| {measure}, LiteLLM against us | {spread(results.ratios(measure, 'litellm', 'llmgate'))} |")
    each = [(ratio - 1) / 20 * 100 for ratio in results.ratios(REQUEST, "with 20 more plugins", "llmgate")]
    print(f"| Per cent of a request for each further plugin | {spread(each)} |")
    if chart is not None:
        from benchmarks.charts import draw

        labels = {REQUEST: "1 KB request", CHUNK: "streamed chunk", EXTENDING: "400 KB request"}
        groups = {
            label: {name: statistics.median(v) for name, v in results[key].items()} for key, label in labels.items()
        }
        draw({"CPU microseconds (log scale)": groups}, chart, log=True)


if __name__ == "__main__":
    main()
