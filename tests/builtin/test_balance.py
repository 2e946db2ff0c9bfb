import asyncio
from collections import Counter

from llmgate.testing import Answer, SimulatedServer, rig, until


async def served_by(test, count):
    return [(await test.chat(f"prompt {i}")).headers["x-llmgate-backend"] for i in range(count)]


async def test_calls_go_where_the_most_capacity_is_free():
    hold = asyncio.Event()
    async with rig(*(SimulatedServer(slots=slots, answer=Answer(hold=hold)) for slots in (2, 6))) as test:
        calls = asyncio.gather(*(test.chat(f"prompt {i}") for i in range(4)))
        await until(lambda: sum(server.active for server in test.servers) == 4)
        assert [server.active for server in test.servers] == [1, 3]
        hold.set()
        await calls


async def test_round_robin():
    servers = [SimulatedServer(slots=slots) for slots in (1, 8, 2)]
    async with rig(*servers, plugins=[{"use": "balance", "strategy": "round_robin"}]) as test:
        assert await served_by(test, 6) == [*"abcabc"]


async def test_weights():
    servers = [(SimulatedServer(), {"weight": weight}) for weight in (3, 1)]
    async with rig(*servers, plugins=[{"use": "balance", "strategy": "weights"}]) as test:
        assert Counter(await served_by(test, 40)) == {"a": 30, "b": 10}
