"""A node that has calls and answers no probe may be hung, or only slow."""

import asyncio

from llmgate import State
from llmgate.testing import Answer, SimulatedServer, serve, until

from .support import gateway_with, mesh


async def test_new_calls_go_elsewhere_and_the_running_one_is_not_cut():
    running, release = asyncio.Event(), asyncio.Event()
    slow = SimulatedServer(answer=Answer(hold=release))

    async def pausable(scope, receive, send):
        await running.wait()
        await slow(scope, receive, send)

    running.set()
    async with serve(pausable, lifespan="off") as a, serve(SimulatedServer(), lifespan="off") as b:
        nodes = [{"node_id": id, "endpoint": s.url, "shard_start": 0, "shard_end": 1} for id, s in (("a", a), ("b", b))]
        routes = [{"model": "sim", "nodes": [node]} for node in nodes]
        async with gateway_with(mesh(routes=routes, timeout=1)) as test:
            calls = [asyncio.ensure_future(test.chat(str(number))) for number in range(8)]
            await until(lambda: slow.active)
            running.clear()
            try:
                await until(lambda: test.gateway.pool.get("sim:a").state is State.BACKED_OFF)
                assert {(await test.chat(f"New {n}")).headers["x-llmgate-backend"] for n in range(6)} == {"sim:b"}
            finally:
                running.set()
                release.set()
            assert {reply.status_code for reply in await asyncio.gather(*calls)} == {200}
            assert {len(record.attempts) for record in test.records} == {1}
            await until(lambda: test.gateway.pool.get("sim:a").state is State.READY)
