"""Several workers act as one."""

import asyncio
import random
import re

import pytest

from llmgate import Hold, Lease, Quota
from llmgate.testing import Answer, chat_body, until
from tests.support import hang_up, queue_reaches

ADMIN = {"use": "auth", "keys": [{"name": "root", "key": "root-key", "admin": True}]}
AS_ADMIN = {"x-api-key": "root-key"}
WIDE = {"n": 2, "best_of": 2}  # It takes two slots, and cannot be split.


async def submit(worker, text="Hello", **fields):
    async with worker.gateway.submit("/v1/chat/completions", chat_body(text, **fields)) as reply:
        return reply.status


def order_at(server):
    return [request.json["messages"][0]["content"] for request in server.requests]


def turns(seed, count):
    words = (" ".join(map(str, random.Random(f"{seed}-{i}").choices(range(9999), k=300))) for i in range(2 * count - 1))
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(words)]


async def wait_for_hints(worker, workers):
    """Hints go in order, so once this one has come, all before it have."""
    key = random.getrandbits(64)
    worker.gateway.stores.hints.put([key], "marker", 1)
    await worker.gateway.stores.memos.get("to send it now")
    await until(lambda: all(other.gateway.stores.hints.get(key) for other in workers))


@pytest.mark.parametrize("seed", range(3))
async def test_the_limit_holds_and_nobody_is_left_waiting_without_polling(cluster, store, no_polling, seed):
    chance = random.Random(seed)
    servers = [await cluster.server(slots, lambda body: Answer(delay=chance.random() / 200)) for slots in (2, 3)]
    workers = [await cluster.worker() for _ in range(3)]

    async def client():
        for _ in range(12):
            fields = chance.choice([{}, {}, {"n": 3}, WIDE])
            call = asyncio.create_task(submit(chance.choice(workers), **fields))
            if chance.random() < 0.2:
                await asyncio.wait([call], timeout=chance.random() / 200)
                await hang_up(call)
            else:
                assert await call == 200

    async with asyncio.timeout(60):
        await asyncio.gather(*(client() for _ in range(12)))
    assert [server.peak for server in servers] == [2, 3]
    await until(lambda: store.held() == store.queued_workers() == 0)
    assert [worker.report["slots_held"] for worker in workers] == [0, 0, 0]


async def test_workers_take_turns_however_many_calls_each_has(cluster, store, no_polling):
    server, hold = await cluster.server(slots=1), asyncio.Event()
    busy, second, third = [await cluster.worker() for _ in range(3)]
    server.script(Answer(hold=hold))
    calls = [asyncio.create_task(submit(busy, "busy")) for _ in range(20)]
    await until(lambda: server.active)
    calls += [asyncio.create_task(submit(second, "second")) for _ in range(2)]
    await until(lambda: store.queued_workers() == 1)
    calls += [asyncio.create_task(submit(third, "third"))]
    await until(lambda: store.queued_workers() == 2)
    hold.set()
    await asyncio.gather(*calls)
    assert order_at(server)[:3] == ["busy", "second", "third"]
    assert order_at(server)[:6].count("second") == 2


async def test_a_wide_call_is_not_starved_by_another_workers_narrow_ones(cluster, store, no_polling):
    server, holds = await cluster.server(slots=2), [asyncio.Event(), asyncio.Event()]
    narrow, wide = await cluster.worker(), await cluster.worker()
    server.script(*(Answer(hold=hold) for hold in holds))
    calls = [asyncio.create_task(submit(narrow, "narrow")) for _ in range(10)]
    await until(lambda: server.active == 2)
    calls.append(asyncio.create_task(submit(wide, "wide", **WIDE)))
    await until(store.queued_workers)
    holds[0].set()
    await until(lambda: '"needs":2' in str(store.client.hvals("llmgate:1:lines")))
    holds[1].set()
    await asyncio.gather(*calls)
    assert order_at(server).index("wide") == 2


async def test_a_worker_whose_waiter_hung_up_passes_its_turn_on(cluster, store, no_polling):
    server, hold = await cluster.server(slots=1), asyncio.Event()
    workers, calls = [await cluster.worker() for _ in range(3)], []
    server.script(Answer(hold=hold))
    for number, worker in enumerate(workers):
        calls.append(asyncio.create_task(submit(worker)))
        await until(lambda number=number: server.active and store.queued_workers() == number)
    await hang_up(calls[1])
    hold.set()
    assert await asyncio.wait_for(calls[2], 10) == await calls[0] == 200


async def test_a_call_takes_the_backend_that_another_worker_has_not_filled(cluster):
    first, _ = await cluster.server(1, Answer(hold=asyncio.Event())), await cluster.server(slots=1)
    one, other = await cluster.worker(), await cluster.worker()
    running = asyncio.create_task(one.chat("one"))
    await until(lambda: first.active)
    assert (await other.chat("other")).headers["x-llmgate-backend"] == "b"
    await hang_up(running)


async def test_models_namespaces_and_databases_are_counted_apart(cluster, store):
    await cluster.server()
    places = [{}, {}, {"namespace": "other"}, {"url": f"{store.url}/3"}]
    gateways = [(await cluster.worker(**place)).gateway for place in places]

    async def take(gateway, model):
        return await gateway.stores.slots.acquire(Lease(gateway.pool.get("a")), model, 1)

    assert [await take(gateway, "x") for gateway in gateways] == [1, 0, 1, 1]
    assert await take(gateways[1], "y") == 1
    await gateways[3].stores.memos.put("key", b"elsewhere")
    await gateways[0].stores.memos.put("later", b"here")
    heard = []
    gateways[1].stores.follow("", lambda key, value: heard.append(key))
    await until(lambda: heard)
    assert heard == ["later"]
    assert {tuple(key.split(":")[:2]) for key in store.client.keys("*")} == {("llmgate", "1"), ("other", "1")}


async def test_what_redis_grants_to_a_cancelled_call_is_given_back(cluster, store, proxy):
    await cluster.server()
    gateway = (await cluster.worker(url=proxy.url)).gateway
    lease, hold = Lease(gateway.pool.get("a")), Hold({Quota("held", 5): 1, Quota("rate", 5, 60): 3})
    proxy.passing.clear()
    asking = asyncio.gather(gateway.stores.slots.acquire(lease, None, 1), gateway.stores.rates.reserve(hold))
    await until(lambda: store.held() == 2)
    await hang_up(asking)
    assert isinstance(asking.exception(), asyncio.CancelledError)
    gateway.stores.slots.release(lease)
    gateway.stores.rates.settle(hold, {})
    proxy.passing.set()
    await until(lambda: store.held() == 0)
    assert store.client.hget("llmgate:1:quota:rate", "count") == "0"


async def test_a_call_keeps_its_slot_for_longer_than_a_lease(cluster, store):
    server, hold = await cluster.server(slots=1), asyncio.Event()
    one, other = await cluster.worker(lease_seconds=2), await cluster.worker(lease_seconds=2)
    server.script(Answer(hold=hold))
    calls = [asyncio.create_task(submit(one))]
    await until(lambda: server.active)
    calls.append(asyncio.create_task(submit(other)))

    def first_lease_ends():
        return store.client.zrange("llmgate:1:workers", 0, 0, withscores=True)[0][1]

    ends = first_lease_ends()
    await until(lambda: first_lease_ends() > ends + 2000)
    await queue_reaches(other.gateway, 1)
    hold.set()
    assert (await asyncio.gather(*calls), server.peak) == ([200, 200], 1)


async def test_a_callers_limits_count_every_workers_calls(cluster, store):
    server, hold = await cluster.server(), asyncio.Event()
    limits = {"use": "limits", "calls_per_minute": 5, "calls_at_once": 1}
    workers = [await cluster.worker(limits), await cluster.worker(limits)]
    server.script(Answer(hold=hold))
    running = asyncio.create_task(workers[0].chat())
    await until(lambda: server.active)
    assert "calls_at_once" in (await workers[1].chat()).json()["error"]["message"]
    hold.set()
    replies = [await running]
    for number in range(5):
        await until(lambda: not store.held())
        replies.append(await workers[number % 2].chat())
    assert [reply.status_code for reply in replies] == [200] * 5 + [429]
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 60


async def test_a_conversation_stays_on_its_backend_whichever_worker_gets_each_turn(cluster):
    for _ in range(3):
        await cluster.server()
    workers = [await cluster.worker(), await cluster.worker()]

    async def turn(worker, seed, count):
        reply = await worker.chat(messages=turns(seed, count))
        await wait_for_hints(worker, workers)
        return reply.headers["x-llmgate-backend"]

    homes = [await turn(workers[0], seed, 1) for seed in range(6)]
    assert sorted(homes) == [*"aabbcc"]
    for count, worker in ((2, 1), (3, 2), (4, 0)):
        if worker == len(workers):
            workers.append(await cluster.worker())  # It starts with the recent hints.
        for seed in random.Random(count).sample(range(6), 6):
            assert await turn(workers[worker], seed, count) == homes[seed]
            assert workers[worker].records[-1].attempts[0].reason == "holds the conversation"


async def test_a_quiet_workers_hints_are_good_at_a_busy_one_that_has_seen_the_backend_restart(cluster):
    await cluster.server(), await cluster.server()
    workers = busy, quiet = await cluster.worker(), await cluster.worker()
    for seed in range(4):
        await busy.chat(messages=turns(seed, 5))
    for backend in busy.gateway.pool:
        backend.evictions += 1
    for seed in range(4, 6):
        await busy.chat(messages=turns(seed, 1))
    await wait_for_hints(busy, workers)
    await quiet.chat(messages=turns("new", 1))
    await wait_for_hints(quiet, workers)
    await busy.chat(messages=turns("new", 2))
    attempt = busy.records[-1].attempts[0]
    assert (attempt.backend, attempt.reason) == (quiet.records[-1].backend, "holds the conversation")


async def test_an_admins_changes_reach_running_workers_and_later_ones(cluster):
    await cluster.server(), await cluster.server()
    added = cluster.backends.pop()
    one, other = await cluster.worker(ADMIN), await cluster.worker(ADMIN)

    def states(worker):
        return {backend.name: backend.state for backend in worker.gateway.pool}

    assert (await one.client.post("/admin/backends", json=added, headers=AS_ADMIN)).status_code == 201
    assert (await one.client.post("/admin/backends/a/drain", headers=AS_ADMIN)).json()["state"] == "draining"
    await until(lambda: states(other) == {"a": "draining", "b": "ready"})
    late = await cluster.worker(ADMIN)
    assert states(late) == {"a": "draining", "b": "ready"}
    assert (await late.chat(headers=AS_ADMIN)).headers["x-llmgate-backend"] == "b"
    await late.client.delete("/admin/backends/a/drain", headers=AS_ADMIN)
    await late.client.delete("/admin/backends/b", headers=AS_ADMIN)
    await until(lambda: states(one) == states(other) == {"a": "ready"})


async def test_a_follow_up_finds_its_response_through_another_worker(cluster):
    await cluster.server(kind="openai"), await cluster.server(kind="openai")
    one, other = await cluster.worker(ADMIN), await cluster.worker(ADMIN)
    for number in range(2):
        first = await one.client.post("/v1/responses", json={"model": "sim", "input": f"{number}"}, headers=AS_ADMIN)
        body = {"model": "sim", "input": "And?", "previous_response_id": first.json()["id"]}
        second = await other.client.post("/v1/responses", json=body, headers=AS_ADMIN)
        assert (second.status_code, second.headers["x-llmgate-backend"]) == (200, first.headers["x-llmgate-backend"])


@pytest.mark.parametrize(
    ("plugins", "trips"),
    [([], 2), ([{"use": "limits", "calls_at_once": 9, "tokens_per_minute": 10**6}], 3)],
    ids=["alone", "with limits"],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_round_trips_for_a_call_when_nothing_waits(cluster, store, proxy, plugins, trips, stream):
    await cluster.server(slots=2), await cluster.server(slots=2)
    worker = await cluster.worker(*plugins, url=proxy.url)
    proxy.sent.clear()
    for number in range(10):
        assert (await worker.chat(f"Call {number}", stream=stream)).status_code == 200
        await until(lambda: not store.held())
    for_calls = [data for data in proxy.sent if any(word in data for word in (b'"take"', b'"hold"', b'"reserve"'))]
    assert len(for_calls) == 10 * trips
    assert [data for data in proxy.sent if data not in for_calls and b'"beat"' not in data] == []
    assert {data.count(b"EVALSHA") for data in proxy.sent} == {1}
    assert store.client.llen("llmgate:1:hints") == 10


async def test_round_trips_that_the_responses_api_adds(cluster, store, proxy):
    await cluster.server(slots=2, kind="openai"), await cluster.server(slots=2, kind="openai")
    worker, body = await cluster.worker(url=proxy.url), {"model": "sim", "input": "Hello"}
    for trips in (3, 5):
        proxy.sent.clear()
        body["previous_response_id"] = (await worker.client.post("/v1/responses", json=body)).json()["id"]
        await until(lambda: not store.held())
        assert sum(bool(re.search(rb'"(take|hold|remember|recall)"', data)) for data in proxy.sent) == trips


async def test_calls_that_come_together_share_a_round_trip(cluster, proxy):
    await cluster.server(slots=50)
    worker = await cluster.worker(url=proxy.url)
    assert await asyncio.gather(*(submit(worker) for _ in range(50))) == [200] * 50
    assert [data.count(b'"take"') for data in proxy.sent if b'"take"' in data] == [50]
