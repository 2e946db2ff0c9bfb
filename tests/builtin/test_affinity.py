import asyncio
import json
import random

import pytest

from llmgate import Backend, Gateway, hookimpl
from llmgate.testing import Answer, SimulatedServer, chat_body, rig, until
from tests.support import queue_reaches


def words(seed, count=300):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(9999), k=count))


SYSTEM = words("system", 2000)
TOOLS = [{"name": "search", "description": words("tools")}]


def turns(seed, count):
    return [{"role": ("user", "assistant")[i % 2], "content": words(f"{seed}-{i}")} for i in range(2 * count - 1)]


def marked(messages):
    blocks = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    blocks[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    return blocks


DIALECTS = {
    "/v1/chat/completions": lambda said: {"tools": TOOLS, "messages": [{"role": "system", "content": SYSTEM}, *said]},
    "/v1/messages": lambda said: {"system": SYSTEM, "tools": TOOLS, "messages": marked(said)},
    "/v1/responses": lambda said: {"instructions": SYSTEM, "input": said},
    "/v1/completions": lambda said: {"prompt": "\n".join(message["content"] for message in said)},
    "/api/chat": lambda said: {"messages": [{"content": SYSTEM, "role": "system"}, *said], "stream": False},
}


async def where(test, body, path="/v1/chat/completions", **options):
    return (await test.client.post(path, json={"model": "sim", **body}, **options)).headers["x-llmgate-backend"]


@pytest.mark.parametrize("path", DIALECTS)
async def test_conversations_are_spread_and_then_stay_where_they_are(path):
    kind = "ollama" if path == "/api/chat" else "llama.cpp"
    servers = [SimulatedServer(kind=kind) for _ in range(3)]
    for server in servers:
        server.engine.loaded["sim"] = None
    async with rig(*servers) as test:
        homes = {seed: await where(test, DIALECTS[path](turns(seed, 1)), path) for seed in range(6)}
        assert sorted(homes.values()) == [*"aabbcc"]
        for count in (2, 3, 4):
            for seed in random.Random(count).sample(range(6), 6):
                assert await where(test, DIALECTS[path](turns(seed, count)), path) == homes[seed]
        assert test.records[6].attempts[0].reason == "holds the conversation"


async def test_a_hot_prefix_inside_one_message_does_not_pile_everyone_on_one_server():
    hold = asyncio.Event()
    async with rig(*(SimulatedServer(slots=8, answer=Answer(hold=hold)) for _ in range(3))) as test:
        calls = asyncio.gather(*(test.chat(f"{SYSTEM} question {i}") for i in range(12)))
        await until(lambda: sum(server.active for server in test.servers) == 12)
        assert [server.active for server in test.servers] == [4, 4, 4]
        hold.set()
        await calls


@pytest.mark.parametrize("hint", [{"body": {"prompt_cache_key": "k"}}, {"headers": {"x-session-id": "k"}}])
async def test_a_session_key_is_honoured_where_prompts_share_nothing(hint):
    async with rig(SimulatedServer(), SimulatedServer()) as test:
        bodies = [{"messages": turns(seed, 1), **hint.get("body", {})} for seed in range(4)]
        assert {await where(test, body, headers=hint.get("headers")) for body in bodies} == {"a"}
        assert test.records[-1].attempts[0].reason == "has the session"


async def test_a_call_waits_for_its_warm_backend_as_long_as_that_is_worth():
    hold = asyncio.Event()
    servers = [SimulatedServer(slots=1, prefill_rate=10_000) for _ in range(2)]
    async with rig(*servers) as test:
        for seed in ("mine", "theirs", "blocker"):
            await where(test, {"messages": turns(seed, 2)})
        assert (await test.gateway.status())["affinity"]["a"]["prefill_tokens_a_second"] == 10_000
        servers[0].script(Answer(hold=hold))
        blocker = asyncio.create_task(where(test, {"messages": turns("blocker", 3)}))
        await until(lambda: servers[0].active)

        assert await where(test, {"messages": turns("mine", 3)}) == "b"
        attempt = test.records[-1].attempts[0]
        assert attempt.reason == "a holds the conversation, but was busy"
        assert attempt.waited > 0.2

        patient = asyncio.create_task(where(test, {"messages": turns("blocker", 9)}))
        await queue_reaches(test.gateway, 1)
        hold.set()
        assert (await blocker, await patient) == ("a", "a")


async def test_a_listed_routers_order_outranks_affinity():
    class Pin:
        first = "a"

        @hookimpl
        def route(self, backends):
            return sorted(backends, key=lambda backend: backend.name != self.first)

    async with rig(SimulatedServer(), SimulatedServer(), plugins=[pin := Pin()]) as test:
        assert await where(test, {"messages": turns(0, 1)}) == "a"
        pin.first = "b"
        assert await where(test, {"messages": turns(0, 2)}) == "b"


async def test_a_restarted_server_is_taken_to_hold_nothing():
    async with rig(
        SimulatedServer(), SimulatedServer(), plugins=[{"use": "health", "interval": 0.02, "retry_interval": 0.02}]
    ) as test:
        backend = test.gateway.pool.get(await where(test, {"messages": turns(0, 1)}))
        await test.sockets[0].kill()
        await until(lambda: not backend.live)
        await test.sockets[0].start()
        await until(lambda: backend.live)
        assert await where(test, {"messages": turns(0, 2)}) == "b"


async def test_it_learns_that_a_small_cache_has_forgotten():
    async with rig(*(SimulatedServer(slots=1, host_cache_tokens=1000) for _ in range(2))) as test:
        for count in (1, 2):  # A hit first, so that the servers are known to report them.
            for seed in ("x", "y"):
                await where(test, {"messages": turns(seed, count)})
        for count in range(1, 5):
            for seed in range(20):
                await where(test, {"messages": turns(seed, count)})
        assert test.records[-1].attempts[0].reason != "holds the conversation"


async def test_its_memory_is_bounded():
    gateway = Gateway([Backend(app=SimulatedServer()) for _ in range(2)], open=True)
    gateway.stores.hints = hints = type(gateway.stores.hints)(200)
    async with gateway.lifespan():
        for seed in range(200):
            async with gateway.submit("/v1/chat/completions", chat_body(words(seed))):
                pass
    assert 0 < len(hints) < 220


@pytest.mark.parametrize("messages", [None, [], "text", [1, None, []], {"a": 1}, [{}]])
async def test_an_odd_prompt_is_left_for_the_backend_to_judge(messages, caplog):
    async with rig(SimulatedServer(), SimulatedServer()) as test:
        body = json.dumps({"model": "sim", "input": messages, "prompt_cache_key": messages})
        assert [(await test.client.post("/v1/responses", content=body)).status_code for _ in range(3)] == [200] * 3
    assert "Traceback" not in caplog.text


async def test_a_cache_marker_on_the_newest_message_is_no_part_of_the_prompt():
    async with rig(SimulatedServer(), SimulatedServer()) as test:
        for count in (1, 2):
            *earlier, newest = turns(0, count)
            await where(test, {"messages": [*earlier, newest | {"cache_control": {"type": "ephemeral"}}]})
        assert test.records[-1].attempts[0].reason == "holds the conversation"


async def test_a_long_conversation_is_found_from_its_end_and_after_an_edit_in_its_middle():
    async with rig(*(SimulatedServer(context=10**6) for _ in range(3))) as test:
        home = await where(test, {"messages": turns("long", 60)})
        for messages in (turns("long", 68), [*turns("long", 20), {"role": "assistant", "content": "A summary."}]):
            assert await where(test, {"messages": messages}) == home
            assert test.records[-1].attempts[0].reason == "holds the conversation"
