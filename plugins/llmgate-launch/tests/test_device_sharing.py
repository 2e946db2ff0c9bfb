"""Models that share a device. A server leaves the file `clash` if it finds another on its device."""

import asyncio

import pytest
from llmgate_launch import locks

from tests.support import hang_up, text_of


@pytest.fixture
def on(site):
    def server(model, device=0, **options):
        return site.server(model, "--device", "{device}", **{"devices": [device], "on_demand": True} | options)

    yield server
    assert not (site.folder / "clash").exists()


@pytest.mark.parametrize("lock", [locks.SystemLock, locks.LocalLock])
@pytest.mark.slow
async def test_a_swap_waits_for_calls_in_flight_and_holds_back_new_ones(site, on, lock, monkeypatch):
    monkeypatch.setattr(locks, "SystemLock", lock)
    async with site.gateway(on("a", swap_wait=0.5), on("b", "0,1")) as test:
        async with test.stream("hold", model="a") as reply:
            competing = asyncio.create_task(test.answered_by("b"))
            first = (await test.reaches("finishing its calls", "a@0"))["pid"]
            late = asyncio.create_task(test.answered_by("a"))
            await site.until(lambda: test.gateway.pool.get("a@0").in_flight == 2)
            assert (await test.status("b@0,1"))["phase"] == "waiting for its device"
            await test.ask_server("/release", "a@0")
            assert text_of(await reply.aread()) == f"a from {first}"
        assert [first, await competing, await late] == [start["pid"] for start in site.starts()]


@pytest.mark.slow
async def test_a_swap_is_called_off_when_its_caller_hangs_up(site, on):
    async with site.gateway(on("a", swap_wait=0.5), on("b")) as test, test.stream("hold", model="a"):
        competing = asyncio.create_task(test.chat(model="b"))
        first = (await test.reaches("finishing its calls", "a@0"))["pid"]
        await hang_up(competing)
        assert await test.answered_by("a") == first
        assert len(site.starts()) == 1


@pytest.mark.slow
async def test_a_server_that_starts_at_once_makes_way_and_comes_back(site, on):
    async with site.gateway(on("a", on_demand=False), on("b", idle_timeout=0.1)) as test:
        await test.reaches("running", "a@0")
        await test.answered_by("b")
        assert (await test.reaches("running", "a@0"))["starts"] == 2


@pytest.mark.slow
async def test_a_start_that_no_call_waits_for_makes_way(site, on):
    slow = on("a", on_demand=False)
    slow["command"] += ["--loads-until", "never"]
    async with site.gateway(slow, on("b")) as test:
        await site.until(site.starts)
        await test.answered_by("b")
        assert (await test.status("a@0"))["failures"] == 0


@pytest.mark.slow
async def test_steady_calls_to_three_models_from_two_workers_starve_none_and_lose_none(site, on):
    servers = [on(model, swap_wait=0.5) for model in "abc"]
    async with site.gateway(*servers) as one, site.gateway() as two:
        turns = {model: set() for model in "abc"}

        async def keep_calling(test, model):
            while min(map(len, turns.values())) < 3:
                turns[model].add(await test.answered_by(model))

        await asyncio.gather(*(keep_calling(test, model) for test in (one, two, one, two) for model in "abc"))
        order = [start["argv"][3] for start in site.starts()]
        assert order[:9] == order[:3] * 3
        assert {len(record.attempts) for record in one.records + two.records} == {1}
