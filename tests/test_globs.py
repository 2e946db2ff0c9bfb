"""Every option that takes glob patterns reads them in the same way."""

import asyncio

from llmgate import matches, matching
from llmgate.testing import Answer, SimulatedServer, rig

NAME = "sonnet[1m]"


def test_exact_names_come_first_and_then_globs_in_their_order():
    table = {"*": "any", "q*": "q", "qwen": "model", "fast": "alias", "llama*": "other"}
    assert list(matching(table, "fast", "qwen", "qwen")) == ["alias", "model", "any", "q"]
    assert matches("qwen[23]", "llama", "qwen3")
    assert not matches("Qwen*", "qwen3")
    assert not matches("*")


async def test_a_name_with_brackets_selects_its_vote():
    servers = [SimulatedServer([NAME]) for _ in range(3)]
    async with rig(*servers, plugins=[{"use": "vote", "models": {NAME: 3}, "wait": "all"}]) as test:
        assert (await test.chat(model=NAME)).is_success
    assert [len(server.requests) for server in servers] == [1, 1, 1]


async def test_a_name_with_brackets_selects_its_heartbeat():
    server = SimulatedServer([NAME])
    server.script(Answer("late", hold=(hold := asyncio.Event())))
    heartbeat = {"use": "heartbeat", "interval": 600, "models": {NAME: {"interval": 0.01}}}
    async with rig(server, plugins=[heartbeat]) as test:
        async with asyncio.timeout(10), test.stream(model=NAME) as reply:
            assert b"late" not in await anext(reply.aiter_raw())
            hold.set()


async def test_a_name_with_brackets_is_found_by_the_check():
    params = {"use": "params", "backends": {"gpu[0]": {"defaults": {"temperature": 0}}}}
    async with rig((SimulatedServer(), {"name": "gpu[0]"}), plugins=[params]) as test:
        assert not [warning for warning in await test.gateway.check() if "gpu[0]" in warning]
