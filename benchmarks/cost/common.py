"""What the cost benchmarks share. The router has one core, and all else another."""

import contextlib
import os
import resource
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost import loads
from benchmarks.processes import Process, free_port, running
from benchmarks.routers import AUTHORIZATION, llmgate_config, router

PREFIX = '[[plugins]]\nuse = "prefix"\nrules = [{ match = "local/" }]\n'
ROUND_ROBIN, CACHE_AWARE = "vllm-router, round robin", "vllm-router, cache aware"
SUBJECTS = ("llmgate", "nginx", ROUND_ROBIN, CACHE_AWARE, "litellm")
_PROGRAMS = {"nginx": "nginx", "litellm": "litellm", "mounted in FastAPI": "mounted", "bare relay": "bare"}
_PROGRAMS |= dict.fromkeys((ROUND_ROBIN, CACHE_AWARE), "vllm-router")
# The backends have no Messages route, and llmgate would find that out only by trying it.
_CHAT_ONLY = 'routes = ["chat"]\n'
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


@contextlib.contextmanager
def started(
    subject: str, urls: list[str], backend: str = "", plugins: str = "", keys: int = 1, source: Path | None = None
) -> Iterator[Process]:
    """A router that has answered its first call. The other arguments are for llmgate."""
    config, smart = llmgate_config(urls, _CHAT_ONLY + backend, PREFIX + plugins, keys), subject == CACHE_AWARE
    name = _PROGRAMS.get(subject, "llmgate")
    with router(name, urls, "bench", smart=smart, core=ROUTER_CORE, config=config, source=source) as process:
        process.wait_for(loads.CHAT, loads.chat(), AUTHORIZATION)
        yield process
