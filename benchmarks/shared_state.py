"""What `limits`, `redis` and both add to a call. The gateway has one core; Redis, the backends and the load another."""

import argparse
import asyncio
import contextlib
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import redis

from benchmarks.cost import loads
from benchmarks.cost.common import ROUTER_CORE, backends, spread, take_the_other_core
from benchmarks.processes import Process, free_port, running
from benchmarks.routers import AUTHORIZATION, llmgate_config, router

SUBJECTS = {"neither": (), "`limits`": ("limits",), "`redis`": ("redis",), "both": ("limits", "redis")}
CAPS = ("calls_at_once", "calls_per_minute", "tokens_per_minute", "tokens_per_day")
SLOTS = "slots = 1000"  # Counted, and never full.
CALLS_A_SECOND = 200
CPU, LATENCY = "Gateway's CPU µs, 64 at once", "Median ms, one at a time"


class Work(NamedTuple):
    round_trips: int
    cpu_seconds: float


class Subject(NamedTuple):
    gateway: Process
    store: redis.Redis | None

    def work_in_redis(self) -> Work:
        if self.store is None:
            return Work(0, 0)
        info = self.store.info("all")
        return Work(info["cmdstat_evalsha"]["calls"], info["used_cpu_user"] + info["used_cpu_sys"])


@contextlib.contextmanager
def redis_server() -> Iterator[tuple[redis.Redis, int]]:
    if (program := shutil.which("redis-server") or shutil.which("valkey-server")) is None:
        raise SystemExit("This needs redis-server or valkey-server on PATH.")
    port = free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(Process(command, port)), redis.Redis("127.0.0.1", port) as client:
        for _ in range(100):
            with contextlib.suppress(redis.ConnectionError):
                client.ping()
                break
            time.sleep(0.05)
        yield client, port


@contextlib.contextmanager
def started(plugins: tuple[str, ...], urls: list[str]) -> Iterator[Subject]:
    with contextlib.ExitStack() as stack:
        listed, store = "", None
        if "limits" in plugins:
            listed += '[[plugins]]\nuse = "limits"\n' + "".join(f"{cap} = {10**12}\n" for cap in CAPS)
        if "redis" in plugins:
            store, port = stack.enter_context(redis_server())
            # An outage must fail the run, and not make it look cheap.
            listed += f'[[plugins]]\nuse = "redis"\nurl = "redis://127.0.0.1:{port}"\non_outage = "refuse"\n'
        config = llmgate_config(urls, SLOTS, listed)
        gateway = stack.enter_context(router("llmgate", urls, "bench", smart=False, core=ROUTER_CORE, config=config))
        gateway.wait_for("/v1/chat/completions", loads.chat(), AUTHORIZATION)
        yield Subject(gateway, store)


def measure(subject: Subject, seconds: int) -> dict[str, float]:
    """Redis's figures include the worker's one lease renewal a second."""
    start = subject.work_in_redis()
    latency, _ = asyncio.run(loads.latency(subject.gateway.port, CALLS_A_SECOND, 1))
    loads.wait_until_idle(subject.gateway)
    middle = subject.work_in_redis()
    cpu, rate = loads.request_cost(subject.gateway, loads.chat(), seconds)
    end, calls = subject.work_in_redis(), rate * seconds
    return {
        CPU: cpu,
        LATENCY: latency,
        "Round trips, one at a time": (middle.round_trips - start.round_trips) / CALLS_A_SECOND,
        "Round trips, 64 at once": (end.round_trips - middle.round_trips) / calls,
        "Redis's CPU µs, one at a time": (middle.cpu_seconds - start.cpu_seconds) / CALLS_A_SECOND * 1e6,
        "Redis's CPU µs, 64 at once": (end.cpu_seconds - middle.cpu_seconds) / calls * 1e6,
    }


def report(results: dict[str, dict[str, list[float]]]) -> None:
    print(f"| For each call | {' | '.join(SUBJECTS)} |\n{'|---' * (len(SUBJECTS) + 1)}|")
    for name, values in results.items():
        print(f"| {name} | {' | '.join(spread(found) if any(found) else '0' for found in values.values())} |")
        if name in (CPU, LATENCY):
            plain, *others = values.values()
            ratios = [spread([a / b for a, b in zip(other, plain, strict=True)]) for other in others]
            print(f"| The same, as a ratio in each round | 1 | {' | '.join(ratios)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each load at 64 connections")
    options = parser.parse_args()
    take_the_other_core()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with backends(2) as urls, contextlib.ExitStack() as stack:
        subjects = {name: stack.enter_context(started(plugins, urls)) for name, plugins in SUBJECTS.items()}
        for _ in range(options.rounds):
            for name, subject in subjects.items():
                for measured, value in measure(subject, options.seconds).items():
                    results[measured][name].append(value)
    report(results)


if __name__ == "__main__":
    main()
