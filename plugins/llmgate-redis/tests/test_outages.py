"""Redis goes away, and comes back."""

import asyncio
import time

import pytest

from llmgate import GatewayError, Hold, Lease, Quota
from llmgate.testing import Answer, until
from tests.faults.mocks import ANN, KEYS, error_of
from tests.support import queue_reaches, text_of

QUICK = {"lease_seconds": 2.5}  # Workers count each other twice a second.


async def connected(workers, wanted=True):
    await until(lambda: all(worker.report["connected"] is wanted for worker in workers))


def permanent_memos(worker):
    memos = {}
    worker.gateway.stores.follow("", memos.__setitem__)()
    return memos


@pytest.mark.parametrize("policy", ["share", "refuse"])
async def test_a_running_stream_goes_on(cluster, store, policy):
    hold = asyncio.Event()
    server = await cluster.server(1, Answer("one two three", after=1, hold=hold))
    worker = await cluster.worker({"use": "limits", "tokens_per_minute": 9999}, on_outage=policy)
    call = asyncio.create_task(worker.chat(stream=True))
    await until(lambda: server.active)
    store.kill()
    await connected([worker], False)
    hold.set()
    assert text_of((await call).content) == "one two three"
    await worker.idle()


@pytest.mark.parametrize(("limit", "share"), [(5, 2), (1, 1)])
async def test_each_worker_takes_a_share_of_at_least_one_slot(cluster, store, caplog, limit, share):
    hold = asyncio.Event()
    server = await cluster.server(limit, Answer(hold=hold))
    workers = await cluster.workers(2, **QUICK)
    store.kill()
    calls = [asyncio.create_task(worker.chat()) for worker in workers for _ in range(4)]
    for worker in workers:
        await queue_reaches(worker.gateway, 4 - share)
    await until(lambda: server.active == 2 * share)
    hold.set()
    assert [(await call).status_code for call in calls] == [200] * 8
    assert server.peak == 2 * share
    assert caplog.text.count("This worker takes 1/2 of each limit") == 2
    assert workers[0].report["outages"] == 1
    assert workers[0].report["connected"] is False


async def test_a_call_wider_than_the_share_still_runs(cluster, store):
    server = await cluster.server(slots=2)
    worker, _ = await cluster.workers(2, **QUICK)
    store.kill()
    assert ((await worker.chat(n=2, best_of=2)).status_code, server.peak) == (200, 2)


async def test_refusing_turns_away_new_and_waiting_calls_until_redis_is_back(cluster, store, no_polling):
    server, hold = await cluster.server(slots=1), asyncio.Event()
    workers = one, other = await cluster.worker(on_outage="refuse"), await cluster.worker(on_outage="refuse")
    server.script(Answer(hold=hold))
    running = asyncio.create_task(one.chat())
    await until(lambda: server.active)
    waiting = asyncio.create_task(other.chat())
    await until(store.queued_workers)
    store.kill()
    for reply in (await waiting, await other.chat()):
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_unavailable")
        assert reply.headers["retry-after"] == "1"
    with pytest.raises(GatewayError, match="is away"):
        await other.gateway.stores.rates.reserve(Hold({Quota("calls", 1): 1}))
    hold.set()
    assert (await running).status_code == 200
    store.start()
    await connected(workers)
    assert (await other.chat()).status_code == 200


async def test_a_redis_that_hangs_is_an_outage_too(cluster, store, proxy):
    await cluster.server(slots=1)
    worker = await cluster.worker(url=proxy.url, timeout=0.7)
    proxy.passing.clear()
    assert (await worker.chat()).status_code == 200
    assert worker.report["problem"] == "no answer in time"
    proxy.passing.set()
    await connected([worker])
    await until(lambda: not store.held())  # Redis had granted the slot, though its answer never came.


async def test_a_redis_that_is_out_of_memory_is_an_outage_too(cluster, store):
    await cluster.server(slots=1)
    worker = await cluster.worker()
    store.client.config_set("maxmemory", 1)
    assert (await worker.chat()).status_code == 200
    assert "maxmemory" in worker.report["problem"]
    store.client.config_set("maxmemory", 0)
    await connected([worker])


@pytest.mark.parametrize("command", ["CLIENT KILL TYPE normal", "CLIENT KILL TYPE pubsub", "SCRIPT FLUSH", "FLUSHALL"])
async def test_what_a_new_connection_cures_is_no_outage(cluster, store, command):
    server, hold = await cluster.server(slots=2), asyncio.Event()
    worker = await cluster.worker(on_outage="refuse")
    server.script(Answer(hold=hold))
    running = asyncio.create_task(worker.chat())
    await until(lambda: server.active)
    store.client.execute_command(*command.split())
    assert (await worker.chat()).status_code == 200
    await until(lambda: store.held() == 1)
    hold.set()
    assert ((await running).status_code, worker.report["outages"]) == (200, 0)


async def test_a_subscription_that_has_gone_silent_is_made_again(cluster, proxy):
    cut_off, other = await cluster.worker(url=proxy.url, lease_seconds=1, timeout=1), await cluster.worker()
    proxy.drops_messages = True
    await other.gateway.stores.memos.put("key", b"value")
    await until(lambda: permanent_memos(cut_off) == {"key": b"value"})


async def test_an_empty_redis_grants_nothing_until_the_workers_have_said_what_they_hold(cluster, store, proxy):
    await cluster.server()
    workers = slow, quick = await cluster.worker(url=proxy.url), await cluster.worker()

    async def take(worker):
        return await worker.gateway.stores.slots.acquire(Lease(worker.gateway.pool.get("a")), None, 2)

    assert await take(slow) == 1
    proxy.cut()
    store.kill()
    await connected(workers, False)
    store.start()
    await connected([quick])
    assert await take(quick) == 0
    proxy.refusing = False
    await connected(workers)
    assert [await take(quick), await take(quick)] == [1, 0]


async def test_a_worker_that_never_comes_back_holds_nobody_up_for_long(cluster, store, proxy):
    await cluster.server(slots=2)
    _, survivor = await cluster.worker(url=proxy.url), await cluster.worker()
    proxy.cut()
    store.client.flushall()
    assert (await survivor.chat()).status_code == 200


async def test_a_worker_that_is_cut_off_loses_its_slots_and_claims_them_again(cluster, store, proxy):
    await cluster.server()
    gateway = (await cluster.worker(url=proxy.url, lease_seconds=1)).gateway
    await cluster.worker(lease_seconds=1)
    assert await gateway.stores.slots.acquire(Lease(gateway.pool.get("a"), 2), None, 2) == 2
    proxy.cut()
    await until(lambda: store.held() == 0)
    proxy.refusing = False
    await until(lambda: store.held() == 2)


@pytest.mark.parametrize("emptied", [True, False])
async def test_rate_counts_are_shared_out_and_then_rebuilt(cluster, store, proxy, emptied):
    await cluster.server()
    workers = await cluster.workers(2, {"use": "limits", "calls_per_minute": 12}, url=proxy.url, **QUICK)

    async def left(worker):
        reply = await worker.chat()
        return int(reply.headers["x-ratelimit-remaining-requests"]) if reply.is_success else reply.status_code

    assert [await left(workers[number % 2]) for number in range(4)] == [11, 10, 9, 8]
    proxy.cut()
    await connected(workers, False)
    assert [await left(workers[1]) for _ in range(5)] == [7, 5, 3, 1, 429]
    if emptied:
        store.client.flushall()
    proxy.refusing = False
    await connected(workers)
    assert await left(workers[0]) == 3


async def test_many_callers_counts_are_rebuilt_in_several_batches(cluster, store):
    rates = (await cluster.worker()).gateway.stores.rates
    granted = await asyncio.gather(*(rates.reserve(Hold({Quota(f"{n}", 9, 600): 7})) for n in range(4500)))
    assert [n for n in range(4500) if not granted[n]] == []
    store.client.flushall()
    await until(lambda: store.client.dbsize() >= 4502 and len(store.client.keys("*:quota:*")) == 4500)
    assert store.client.hget("llmgate:1:quota:4499", "count") == "7"


async def test_permanent_memos_outlast_an_empty_restart_and_an_old_snapshot(cluster, store):
    worker = await cluster.worker()
    memos = worker.gateway.stores.memos
    await memos.put("removed", b"old")
    await memos.put("changed", b"old")
    for snapshot in (False, True):
        if snapshot:
            store.client.save()
            await memos.put("removed", None)
            await memos.put("changed", b"new")
        store.kill()
        await connected([worker], False)
        store.start()
        await connected([worker])
        expected = {"changed": b"new"} if snapshot else {"removed": b"old", "changed": b"old"}
        assert permanent_memos(await cluster.worker()) == permanent_memos(worker) == expected


async def test_a_worker_that_missed_a_removal_does_not_undo_it(cluster, proxy):
    absent, present = await cluster.worker(url=proxy.url), await cluster.worker()
    await absent.gateway.stores.memos.put("drain", b"1")
    proxy.cut()
    await present.gateway.stores.memos.put("drain", None)
    proxy.refusing = False
    await until(lambda: permanent_memos(absent) == {})
    assert permanent_memos(await cluster.worker()) == {}


async def test_only_a_permanent_memo_fails_while_redis_is_away(cluster, store):
    worker = await cluster.worker(on_outage="refuse")
    memos = worker.gateway.stores.memos
    store.kill()
    await memos.put("follow-up", b"a", 60)
    assert (await memos.get("follow-up"), await memos.get("unknown")) == (b"a", None)
    with pytest.raises(GatewayError) as refusal:
        await memos.put("drain", b"1")
    assert (refusal.value.status, permanent_memos(worker)) == (503, {})
    store.start()
    await connected([worker])
    assert await (await cluster.worker()).gateway.stores.memos.get("follow-up") == b"a"


DAILY = Quota("tokens", 100_000, 86400)


async def counted(worker):
    hold = Hold({DAILY: 0})
    assert await worker.gateway.stores.rates.reserve(hold)
    return hold.counts[DAILY][0]


async def test_a_first_reservation_whose_answer_was_lost_counts_once(cluster, store, proxy):
    worker = await cluster.worker(url=proxy.url)
    proxy.passing.clear()
    reserving = asyncio.create_task(worker.gateway.stores.rates.reserve(Hold({DAILY: 40_000})))
    await until(lambda: store.client.keys("*quota*"))
    proxy.cut()
    proxy.refusing = False
    proxy.passing.set()
    assert await reserving is True
    assert await counted(worker) == 40_000


async def test_reservations_from_an_outage_are_refunded_after_it(cluster, store):
    workers = await cluster.workers(2, **QUICK)
    store.kill()
    await connected(workers, False)
    holds = [Hold({DAILY: 30_000}) for _ in workers]
    for worker, hold in zip(workers, holds, strict=True):
        assert await worker.gateway.stores.rates.reserve(hold)
        await until(lambda hold=hold: time.time() > hold.counts[DAILY][1] - 86400 + 0.05)  # So that windows differ.
    store.start()
    await connected(workers)
    for worker, hold in zip(workers, holds, strict=True):
        await counted(worker)
        worker.gateway.stores.rates.settle(hold, {DAILY: 10})
    await until(lambda: [store.client.hget(key, "count") for key in store.client.keys("*quota*")] == ["20"])


async def test_a_follow_up_waits_for_the_store_and_is_not_told_that_its_response_is_gone(cluster, store):
    await cluster.server()
    one, other = await cluster.workers(2, KEYS)
    first = await one.client.post("/v1/responses", json={"model": "sim", "input": "Hi"}, headers=ANN)
    store.kill()
    await connected([other], False)
    body = {"model": "sim", "input": "And?", "previous_response_id": first.json()["id"]}
    assert error_of(await other.client.post("/v1/responses", json=body, headers=ANN)) == (503, "store_unavailable")
