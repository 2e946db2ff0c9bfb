"""Runs the queries of docs/capacity.md on simulated pools, each of which names its model after itself."""

import asyncio
import contextlib
import random
import subprocess
import time

from llmgate import GatewayError
from llmgate.testing import SimulatedServer, loopback_client, run_in_virtual_time
from tests.builtin.batching import BACKGROUND, pool, text
from tests.builtin.metrics.scraping import fenced, in_process, needs_prometheus, prometheus, query
from tests.support import off

MINUTES, SCRAPE_SECONDS = 15, 15
POOLS = {
    "enough": ({}, "nothing"),
    "overloaded": ({"calls_a_minute": 30}, "another server"),
    "relieved": ({"calls_a_minute": 30, "servers": 4}, "nothing"),
    "flood": ({"flood": {}}, "a flood"),
    "background": ({"flood": BACKGROUND}, "nothing"),
    "cold": ({"cold": True}, "cold caches"),
    "swaps": ({"swaps": True}, "swaps"),
    "limited": ({"backend": {"calls_per_minute": 5}}, "rate limits"),
}


def verdict(queued, slots, largest_caller, cached, swaps, rate):
    """The page's thresholds."""
    if queued < 0.5:
        return "nothing"
    causes = {
        "a flood": largest_caller > 0.8,
        "cold caches": cached < 0.1,
        "swaps": swaps > 4,
        "rate limits": rate > 0.5,
    }
    return " and ".join(name for name in causes if causes[name]) or ("another server" if slots > 0.9 else "unknown")


async def simulate(name, start, calls_a_minute=14, servers=2, flood=None, cold=False, swaps=False, backend=None):
    """Returns the scrapes, as lines with their times."""
    chance, models = random.Random(1), [name, "second"] if swaps else [name]
    options = {"slots": 2, "prefill_rate": 30, "decode_rate": 2, "tokens_per_event": 20, "answer": "word " * 20}
    options |= {"kind": "ollama", "max_models": 1, "load_seconds": 60} if swaps else {}
    entries = [(SimulatedServer(models, **options), {"slots": 2, **(backend or {})}) for _ in range(servers)]
    lines, calls = [], []
    async with pool(*entries, plugins=[*off("log"), {"use": "affinity", "scope": "everyone"}]) as test:

        async def ask(caller, headers=None):
            prompt = text(f"{chance.random()}" if cold else "Rules:", 300)
            with contextlib.suppress(GatewayError):
                await test.ask(prompt, model=chance.choice(models), caller=caller, headers=headers)

        async def arrive():
            calls.extend(asyncio.create_task(ask("flood", flood)) for _ in range(0 if flood is None else 200))
            while True:
                await asyncio.sleep(chance.expovariate(calls_a_minute / 60))
                calls.append(asyncio.create_task(ask(chance.choice("abcde"))))

        calls.append(asyncio.create_task(arrive()))
        for second in range(SCRAPE_SECONDS, MINUTES * 60 + 1, SCRAPE_SECONDS):
            await asyncio.sleep(SCRAPE_SECONDS)
            page = (await in_process(test.gateway).get("/metrics")).text
            lines += [
                f"{line} {start + second}" for line in page.splitlines() if f'"{name}"' in line and "le=" not in line
            ]
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
    return lines


async def run_queries(url, when):
    async with loopback_client(url) as client:
        return [await query(client, expression, time=when) for expression in fenced("capacity.md", "promql")]


@needs_prometheus
def test_the_page_tells_a_pool_that_needs_a_server_from_those_that_do_not(tmp_path):
    start = (int(time.time()) // 7200 - 1) * 7200  # Within one of Prometheus's blocks.
    lines = []
    for name, (options, _) in POOLS.items():
        lines += run_in_virtual_time(simulate(name, start, **options))
    (tmp_path / "scrapes").write_text("\n".join([*lines, "# EOF\n"]))
    (tmp_path / "prometheus.yml").touch()
    backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "scrapes", "data"]
    subprocess.run(backfill, cwd=tmp_path, check=True, capture_output=True)
    with prometheus(tmp_path) as process:
        results = asyncio.run(run_queries(process.url, start + MINUTES * 60))
    columns = [{labels["model"]: value for labels, value in result} for result in results]
    for name in POOLS:
        print(name, *(f"{column[name]:.2f}" if name in column else "-" for column in columns), sep=" | ")
    verdicts = {name: verdict(*(column.get(name, 0) for column in columns)) for name in POOLS}
    assert verdicts == {name: expected for name, (_, expected) in POOLS.items()}
