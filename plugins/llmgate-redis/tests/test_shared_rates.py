import asyncio

from llmgate.testing import until


async def test_workers_share_a_backends_rates(cluster, store):
    server = await cluster.server(kind="openai")
    cluster.backends[0] |= {"calls_per_minute": 3, "tokens_per_minute": 10_000}
    workers = await cluster.workers(2)
    calls = [asyncio.create_task(worker.chat(max_tokens=1000)) for worker in workers * 3]
    await until(lambda: sum(call.done() for call in calls) == 3 and sum(len(w.gateway.waiting) for w in workers) == 3)
    used = sum(r.usage.prompt_tokens + r.usage.completion_tokens for worker in workers for r in worker.records)
    await until(lambda: store.held() == 3 + used)
    assert len(server.requests) == 3
    for worker in workers:  # As the end of their minute would.
        for rate in list(worker.gateway.stores.kept["slots"].rates):
            rate.free()
    assert [reply.status_code for reply in await asyncio.gather(*calls)] == [200] * 6


async def test_workers_share_a_teams_limits(cluster):
    await cluster.server()
    keys = {"use": "auth", "keys": [{"name": name, "key": name, "team": "ml"} for name in "pq"]}
    workers = await cluster.workers(2, keys, {"use": "limits", "teams": {"ml": {"calls_per_minute": 3}}})
    replies = await asyncio.gather(*(w.chat(headers={"x-api-key": name}) for w in workers for name in "pqpq"))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
