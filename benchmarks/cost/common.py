"""What the cost benchmarks share. The router has one core, and all else another."""

import contextlib
import os
import resource
import statistics
import sys
from collections.abc import Iterator

from benchmarks.processes import Process, free_port, running

PREFIX = '[[plugins]]\nuse = "prefix"\nrules = [{ match = "local/" }]\n'
ROUTER_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def take_the_other_core() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.sched_setaffinity(0, {LOAD_CORE})


def spread(values: list[float]) -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    if len(values) < 2:
        return "".join(map(short, values))
    return f"{short(statistics.median(values))} ({short(min(values))} to {short(max(values))})"


@contextlib.contextmanager
def backends(count: int) -> Iterator[list[str]]:
    ports = [free_port() for _ in range(count)]
    with running(Process([sys.executable, "-m", "benchmarks.cost.backend", *map(str, ports)], ports[-1])) as process:
        process.wait_for("/v1/models")
        yield [f"http://127.0.0.1:{port}" for port in ports]
