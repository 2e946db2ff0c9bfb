"""Several workers behind one port. test_prometheus.py has them under a real Prometheus."""

import asyncio
import contextlib
import itertools
import os
import sys
import tempfile

import psutil
import pytest

from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, rig, serve
from tests.builtin.batching import pool, virtual
from tests.builtin.metrics.scraping import in_process, scrape
from tests.support import LLMGATE, serving

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs file locks")
SHARING = "import llmgate\nclass Shared:\n shares_state = True\n @llmgate.hookimpl\n def status(self): return {}"


@contextlib.asynccontextmanager
async def connections(url, count):
    """A client for each worker, by its process id."""
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(60):
        clients = {}
        while len(clients) < count:
            client = await stack.enter_async_context(loopback_client(url))
            pid = (await client.get("/admin/status")).json()["worker"]
            if clients.setdefault(pid, client) is not client:
                await client.aclose()
        yield clients


async def test_every_worker_gives_the_totals_and_a_dead_one_resets_nothing(tmp_path):
    server = SimulatedServer(slots=8)
    (tmp_path / "own.py").write_text(SHARING)
    (temporary := tmp_path / "temporary").mkdir()
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(temporary)}}
    async with serve(server) as backend:
        (tmp_path / "llmgate.toml").write_text(f'backends = ["{backend.url}"]\nplugins = ["own:Shared"]')
        async with serving(*LLMGATE, "serve", "--workers", "2", **options) as gateway:
            async with connections(gateway.url, 2) as clients:
                (victim, first), (_, second) = clients.items()
                for client in (first, first, second):
                    await client.post("/v1/chat/completions", json=chat_body())
                # The second worker is not asked until the first has its calls, which it therefore wrote unasked.
                while (await scrape(first)).total("calls_total") < 3:
                    await asyncio.sleep(0.05)
                seen = await scrape(second)
                assert [seen.total(name) for name in ("calls_total", "workers", "slots")] == [3, 2, 8]
                psutil.Process(victim).kill()
                assert (await scrape(second)).total("calls_total") == 3
            await gateway.process.stderr.readuntil(b"Starting another")
            async with connections(gateway.url, 2) as clients:
                for calls, client in enumerate(clients.values(), 4):
                    await client.post("/v1/chat/completions", json=chat_body())
                    seen = await scrape(client)
                    assert (seen.total("calls_total"), seen.total("call_seconds_count")) == (calls, calls)
                assert seen.total("workers") == 2
    assert list(temporary.iterdir()) == []


@pytest.fixture
def as_workers(monkeypatch, tmp_path):
    """Every gateway in this process takes itself for a worker of the same one."""
    monkeypatch.setenv("SERVER_SOFTWARE", "gunicorn/23")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("llmgate.builtin.metrics._numbers", itertools.repeat(0))


@virtual
async def test_gauges_add_up_and_leave_with_their_worker(as_workers):
    async with pool((SimulatedServer(answer=Answer(delay=60)), {"slots": 1})) as staying:
        async with pool((SimulatedServer(answer=Answer(delay=60)), {"slots": 1})) as leaving:
            calls = asyncio.gather(staying.flood(2, 5), leaving.flood(3, 5))
            await asyncio.sleep(5)
            busy = await scrape(in_process(staying.gateway))
            await calls
        seen = await scrape(in_process(staying.gateway))
    # With no shared state, each worker's limit is its own part of the server.
    assert [busy.total(name) for name in ("slots", "slots_in_use", "model_queue_calls")] == [2, 2, 3]
    assert busy.by("state", "backend_state")["ready"] == 1
    assert [seen.total(name) for name in ("slots", "workers", "calls_total")] == [1, 1, 5]


@virtual
async def test_a_worker_that_stops_writing_leaves_the_gauges_and_not_the_counters(as_workers, monkeypatch):
    monkeypatch.setattr("llmgate.builtin.metrics._WRITE_SECONDS", 3600)
    async with pool(SimulatedServer()) as scraped, pool(SimulatedServer()) as stalled:
        await stalled.ask("Hello")
        assert (await scrape(in_process(stalled.gateway))).total("workers") == 2
        await asyncio.sleep(11)
        seen = await scrape(in_process(scraped.gateway))
    assert (seen.total("workers"), seen.total("calls_total")) == (1, 1)


@virtual
async def test_a_worker_that_starts_again_counts_nothing_twice(as_workers):
    async with pool(SimulatedServer()), pool(SimulatedServer()) as restarted:
        await restarted.ask("Hello")
        await restarted.gateway.stop()
        await restarted.gateway.start()
        assert (await scrape(in_process(restarted.gateway))).total("calls_total") == 1


async def test_workers_with_ports_of_their_own_are_not_counted_twice(as_workers):
    async with rig() as first, rig() as second:
        for test in (first, second):
            await test.chat()
            await scrape(test.client)
        assert [(await scrape(test.client)).total("calls_total") for test in (first, second)] == [1, 1]


@virtual
async def test_two_gateways_in_one_host_keep_their_metrics_apart(as_workers, monkeypatch):
    monkeypatch.setattr("llmgate.builtin.metrics._numbers", itertools.count())
    async with pool(SimulatedServer()) as one, pool(SimulatedServer()) as other:
        await one.ask("Hello")
        assert [(await scrape(in_process(test.gateway))).total("calls_total") for test in (one, other)] == [1, 0]


async def test_a_folder_that_others_can_write_to_fails_scrapes_and_no_call(as_workers, tmp_path):
    async with rig():
        next(tmp_path.iterdir()).chmod(0o777)
        async with rig() as test:
            assert (await test.chat()).status_code == 200
            reply = await test.client.get("/metrics")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "metrics_unavailable")
    assert "other users have access" in reply.text
