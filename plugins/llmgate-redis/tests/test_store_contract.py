"""What every store promises. Each test runs on the core's memory stores and on Redis."""

import asyncio
import math
import random
import time

import pytest

from llmgate import Gateway, History, Hold, Quota
from llmgate.testing import Answer, SimulatedServer, rig, until
from tests.support import hang_up, queue_reaches

AT_ONCE, A_MINUTE = Quota("at once", 2), Quota("a minute", 100, 60)
ODD = 'a b\n"c" \\ \ud800 é *'


@pytest.fixture(params=["memory", "redis"])
def plugins(request):
    return [request.getfixturevalue("store").plugin()] if request.param == "redis" else []


@pytest.fixture
async def stores(plugins):
    gateway = Gateway([], plugins, open=True)
    async with gateway.lifespan():
        yield gateway.stores


async def reserved(stores, amounts):
    hold = Hold(amounts)
    assert await stores.rates.reserve(hold)
    return hold


async def count_of(stores, quota):
    hold = Hold({quota: quota.limit + 1})
    assert not await stores.rates.reserve(hold)
    stores.rates.settle(hold, {})
    return hold.counts[quota][0]


async def eventually(probe, expected):
    async with asyncio.timeout(10):
        while await probe() != expected:
            await asyncio.sleep(0.01)


async def test_a_backend_is_filled_and_never_overfilled(plugins):
    hold = asyncio.Event()
    async with rig(
        (server := SimulatedServer(slots=9, answer=Answer(hold=hold)), {"slots": 2}), plugins=plugins
    ) as test:
        calls = [asyncio.create_task(test.chat()) for _ in range(7)]
        await queue_reaches(test.gateway, 5)
        await until(lambda: server.active == 2)
        hold.set()
        assert [(await call).status_code for call in calls] == [200] * 7
        assert server.peak == 2
        await test.idle()


async def test_a_hang_up_frees_the_slot(plugins):
    async with rig((server := SimulatedServer(), {"slots": 1}), plugins=plugins) as test:
        server.script(Answer(hold=asyncio.Event()))
        running = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        await hang_up(running)
        assert (await test.chat()).status_code == 200


async def test_a_reservation_is_all_or_nothing(stores):
    first = await reserved(stores, {AT_ONCE: 1, A_MINUTE: 60})
    assert first.counts[AT_ONCE] == (1, math.inf)
    assert first.counts[A_MINUTE] == (60, pytest.approx(time.time() + 60, abs=5))
    second = Hold({AT_ONCE: 1, A_MINUTE: 41})
    assert not await stores.rates.reserve(second)
    stores.rates.settle(second, {A_MINUTE: 7})
    assert [count for count, _ in second.counts.values()] == [1, 60]
    assert (await reserved(stores, {AT_ONCE: 1, A_MINUTE: 40})).counts[A_MINUTE][0] == 100


@pytest.mark.parametrize(("used", "count"), [({A_MINUTE: 10}, 10), ({A_MINUTE: 250}, 250), ({}, 60)])
async def test_settling_counts_what_was_used_once_and_frees_what_was_held(stores, used, count):
    hold = await reserved(stores, {AT_ONCE: 2, A_MINUTE: 60})
    stores.rates.settle(hold, used)
    stores.rates.settle(hold, used)
    assert (await count_of(stores, A_MINUTE), await count_of(stores, AT_ONCE)) == (count, 0)


async def test_a_window_that_has_ended_gives_no_refund_but_is_charged_an_excess(stores):
    quota = Quota("brief", 100, 0.2)
    under, over = await reserved(stores, {quota: 50}), await reserved(stores, {quota: 10})
    await eventually(lambda: count_of(stores, quota), 0)
    quota_now = Quota("brief", 100, 60)
    await reserved(stores, {quota_now: 30})
    stores.rates.settle(under, {quota: 0})
    stores.rates.settle(over, {quota: 15})
    assert await count_of(stores, quota_now) == 35


async def test_random_reservations_add_up(stores):
    quotas, chance = [Quota(ODD, 500, 600), Quota("b", 900, 600), Quota(f"{ODD} held", 90)], random.Random(1)
    counts, holds = dict.fromkeys(quotas, 0), []
    for _ in range(400):
        if holds and chance.random() < 0.45:
            hold = holds.pop(chance.randrange(len(holds)))
            used = {quota: chance.randrange(8) for quota in hold.amounts}
            stores.rates.settle(hold, used)
            for quota, amount in hold.amounts.items():
                counts[quota] += (used[quota] if quota.seconds else 0) - amount
        else:
            hold = Hold({quota: chance.randrange(1, 30) for quota in chance.sample(quotas, 2)})
            fits = all(counts[quota] + amount <= quota.limit for quota, amount in hold.amounts.items())
            assert await stores.rates.reserve(hold) == fits
            for quota, amount in hold.amounts.items():
                counts[quota] += amount * fits
                assert hold.counts[quota][0] == counts[quota]
            holds += [hold] * fits


async def test_enormous_limits_and_usage_do_no_harm(stores):
    quota = Quota("vast", 10**30, 60)
    stores.rates.settle(await reserved(stores, {quota: 5}), {quota: 10**25})
    assert (await reserved(stores, {A_MINUTE: 1})).counts[A_MINUTE][0] == 1
    assert not await stores.rates.reserve(Hold({Quota("vast", 10**12, 60): 1}))


async def test_hints_keep_each_backends_last_stamp(stores):
    stores.hints.put([1, 2**64 - 1], "a", 1.5)
    stores.hints.put([1], "b", 2)
    stores.hints.put([1], "a", 3)
    assert [stores.hints.get(key) for key in (1, 2**64 - 1, 7)] == [{"a": 3, "b": 2}, {"a": 1.5}, None]


@pytest.mark.parametrize("seconds", [None, 60, 1e300])
@pytest.mark.parametrize("value", [b"", b"-", bytes(range(256))], ids=["empty", "dash", "binary"])
async def test_a_memo_is_kept_until_it_is_removed(stores, value, seconds):
    assert await stores.memos.get(ODD) is None
    await stores.memos.put(ODD, value, seconds)
    assert await stores.memos.get(ODD) == value
    await stores.memos.put(ODD, None)
    assert await stores.memos.get(ODD) is None


async def test_a_memo_with_seconds_expires(stores):
    await stores.memos.put("key", b"value", 0.05)
    await eventually(lambda: stores.memos.get("key"), None)


async def test_followers_have_heard_of_a_permanent_memo_when_put_returns(stores):
    heard = []
    await stores.memos.put("x/early", b"1")
    stores.follow("x/", lambda *memo: heard.append(memo))
    for memo in [(f"x/{ODD}", b"2"), ("x/early", None)]:
        await stores.memos.put(*memo)
        assert heard[-1] == memo
    await stores.memos.put("x/passing", b"3", 60)
    await stores.memos.put("x/never", None)
    assert heard == [("x/early", b"1"), (f"x/{ODD}", b"2"), ("x/early", None)]


async def entries_of(stores, history, containing=b""):
    return [entry async for entry in stores.history.read(history, containing)]


async def test_a_history_is_read_newest_first_and_its_largest_group_gives_way(stores):
    history, other = History(ODD, 10_000, 60), History("other", 100, 60)
    stores.history.add(history, ODD, rare := "rare é \\ % \n".encode())
    stores.history.add(other, "", b"apart")
    for number in range(1500):
        stores.history.add(history, "common", b"entry %04d" % number)
    stores.history.add(history, "common", b"x" * 10_001)
    assert await entries_of(stores, history) == [*(b"entry %04d" % number for number in range(1499, 501, -1)), rare]
    assert await entries_of(stores, history, "é \\ %".encode()) == [rare]
    await stores.history.clear(history)
    assert (await entries_of(stores, history), await entries_of(stores, other)) == ([], [b"apart"])


async def test_a_historys_entries_expire(stores):
    stores.history.add(History("h", 100, 60), "", b"entry")
    await eventually(lambda: entries_of(stores, History("h", 100, 0.02)), [])
    assert await entries_of(stores, History("h", 100, 60)) == []
