"""Workers share one model of each server that batches."""

import asyncio

from llmgate import Caller
from llmgate.builtin.slots.ranks import peers
from llmgate.testing import Answer, Hardware, chat_body, until

BATCHING = {"kind": "vllm", "hardware": Hardware(prefill_rate=40_000, step_seconds=0.001)}


async def ranks_of(worker):
    return [rank for ranks in (await worker.gateway.status())["slots"]["tokens"].values() for rank in ranks]


async def total_reaches(worker, field, wanted):
    async with asyncio.timeout(20):
        while not wanted(sum(rank[field] for rank in await ranks_of(worker))):
            await asyncio.sleep(0.005)


async def ask(worker, text, caller="ann", **fields):
    body = chat_body(text, stream=True, **fields)
    async with worker.gateway.submit("/v1/chat/completions", body, caller=Caller(caller)) as reply:
        async for _ in reply.events():
            pass
    return reply.attempt


async def test_a_conversation_keeps_its_rank_through_any_worker_and_one_that_starts_later(cluster):
    await cluster.server(ranks=2, **BATCHING), await cluster.server(ranks=2, **BATCHING)
    first, second = await cluster.workers(2)
    texts = [f"{number} " + "abc " * 4000 for number in range(8)]
    homes = await asyncio.gather(*(ask(first, text) for text in texts))
    assert len({(home.backend, home.rank) for home in homes}) == 4

    for make in (lambda: asyncio.sleep(0, second), cluster.worker):
        worker = await make()
        await total_reaches(worker, "cached", lambda tokens: tokens > 31_000)
        for text, home in reversed(list(zip(texts, homes, strict=True))):
            attempt = await ask(worker, text + "And then?")
            assert (attempt.backend, attempt.rank) == (home.backend, home.rank)
            assert "cached" in attempt.reason


async def test_a_flood_at_one_worker_does_not_hold_up_a_chat_at_another(cluster):
    server = await cluster.server(**BATCHING)
    flooded, quiet = await cluster.workers(2)
    flood = asyncio.gather(*(ask(flooded, f"{number} " + "abc " * 4000, "flood") for number in range(40)))
    await until(lambda: server.requests)
    await ask(quiet, "Hello")
    await flood
    assert [request.json["messages"][0]["content"] for request in server.requests].index("Hello") < 20
    assert server.ranks[0].most_waiting < 20


async def test_the_calls_of_a_worker_that_has_gone_silent_are_forgotten(cluster, monkeypatch):
    monkeypatch.setattr(peers, "CONFIRM_SECONDS", 0.1)
    monkeypatch.setattr(peers, "_FORGET_SECONDS", 1.5)
    await cluster.server(answer=Answer(hold=(hold := asyncio.Event()), after=1), metrics=False, **BATCHING)
    dying, other = await cluster.workers(2)
    call = asyncio.ensure_future(ask(dying, "Hello"))
    await total_reaches(other, "calls", lambda calls: calls == 1)
    dying.gateway.stores.broadcast = None
    await total_reaches(other, "calls", lambda calls: calls == 0)
    hold.set()
    await call
