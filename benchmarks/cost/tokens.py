"""The most tokens a second that a router relays on one core, at 100 a second for each stream, with little delay."""

import argparse
import asyncio
import contextlib
import math
import statistics
import time
from typing import NamedTuple, cast

import uvloop

from benchmarks.cost import loads
from benchmarks.cost.backend import STEP_SECONDS
from benchmarks.cost.common import SUBJECTS, backends, spread, started, take_the_other_core

MOST_DELAY_MS = 50
_KEPT_UP = 0.97
_CLOSE_ENOUGH = 1.07


class Trial(NamedTuple):
    streams: int
    tokens_a_second: float
    p99_ms: float

    @property
    def kept_up(self) -> bool:
        return self.tokens_a_second >= _KEPT_UP * self.streams / STEP_SECONDS


class Reader(asyncio.Protocol):
    """Notes how many tokens each read has, and the delay of the oldest, which then stands for them all."""

    def __init__(self, reads: list[tuple[int, int]]) -> None:
        self._reads = reads
        self.began = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        body = loads.chat(stream=True, max_tokens=100_000, timed=True)
        cast(asyncio.Transport, transport).write(loads.request(body))

    def data_received(self, data: bytes) -> None:
        if (at := data.find(b'"@') + 2) > 1 and len(sent := data[at : at + 16]) == 16 and sent.isdigit():
            self._reads.append((time.monotonic_ns() // 1000 - int(sent), data.count(b'"@')))
            self.began.set()


async def trial(port: int, streams: int, seconds: float) -> Trial:
    reads: list[tuple[int, int]] = []
    loop = asyncio.get_running_loop()

    async def open_one() -> None:
        transport, reader = await loop.create_connection(lambda: Reader(reads), "127.0.0.1", port)
        stack.callback(transport.abort)
        await reader.began.wait()

    with contextlib.ExitStack() as stack:
        for start in range(0, streams, 50):
            await asyncio.wait_for(asyncio.gather(*(open_one() for _ in range(min(50, streams - start)))), 60)
        await asyncio.sleep(0.5)
        reads.clear()
        began = time.monotonic()
        await asyncio.sleep(seconds)
        took, delays = time.monotonic() - began, [delay for delay, count in reads for _ in range(count)]
    return Trial(streams, len(delays) / took, statistics.quantiles(delays, n=100)[-1] / 1000)


def best_trial(subject: str, urls: list[str], seconds: float, most: int) -> tuple[Trial, Trial]:
    """The largest that was good enough, and the smallest that was not, by bisection."""
    best, failed = Trial(1, 0, 0), Trial(most, 0, 0)
    with started(subject, urls) as process:
        while failed.streams > best.streams * _CLOSE_ENOUGH + 1:
            found = uvloop.run(trial(process.port, round(math.sqrt(best.streams * failed.streams)), seconds))
            loads.wait_until_idle(process)
            if found.kept_up and found.p99_ms < MOST_DELAY_MS:
                best = found
            else:
                failed = found
    return best, failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", nargs="+", default=SUBJECTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each trial")
    parser.add_argument("--most-streams", type=int, default=2500)
    options = parser.parse_args()
    take_the_other_core()
    with backends(2) as urls:
        rounds = [
            {subject: best_trial(subject, urls, options.seconds, options.most_streams) for subject in options.subjects}
            for _ in range(options.rounds)
        ]
    print("| | Tokens a second | Delay at p99, ms | What ended it |\n|---|---|---|---|")
    for subject in options.subjects:
        bests, failures = zip(*(found[subject] for found in rounds), strict=True)
        ends = {"the delay" if failed.p99_ms >= MOST_DELAY_MS else "tokens fell behind" for failed in failures}
        cells = spread([best.tokens_a_second for best in bests]), spread([best.p99_ms for best in bests])
        print(f"| {subject} | {' | '.join(cells)} | {', or '.join(sorted(ends))} |")


if __name__ == "__main__":
    main()
