"""Which calls are translated. What translation does to them is in tests/translation."""

import asyncio
import json

import pytest
from starlette.responses import PlainTextResponse

from llmgate import State
from llmgate.builtin.translate import Translate
from llmgate.testing import Answer, Refusal, SimulatedServer, check_plugin, rig, until
from tests.dialects import PATHS, request
from tests.faults.mocks import Mock, completion, error_of, mocked, refusal
from tests.support import queue_reaches

CHAT, MESSAGES, RESPONSES = PATHS["chat"], PATHS["messages"], PATHS["responses"]
FUNCTION = {"type": "function", "name": "look", "parameters": {"type": "object"}}
NAMESPACE = {"type": "namespace", "name": "mcp__notes", "description": "", "tools": [FUNCTION]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def chat_only(*models, **options):
    return SimulatedServer(models or ["sim"], kind="openai", routes=["chat"], **options)


def paths(server):
    return [received.path for received in server.requests]


def way(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers["x-llmgate-translation"]


@pytest.mark.parametrize("dialect", ["messages", "responses", "ollama"])
async def test_a_call_that_its_backend_can_serve_passes_untouched(dialect):
    body = json.dumps(request(dialect, unheard_of=1), indent=2).encode()
    async with rig(SimulatedServer(kind="ollama")) as test:
        assert way(await test.client.post(PATHS[dialect], content=body)) == "native"
    assert (test.servers[0].requests[0].body, test.records[0].notes) == (body, {"translate": {"way": "native"}})


@pytest.mark.parametrize(("kind", "expected"), [("llama.cpp", "responses-to-chat"), ("vllm", "native")])
async def test_a_call_is_translated_only_for_a_server_that_would_lose_part_of_it(kind, expected):
    async with rig(SimulatedServer(kind=kind)) as test:
        assert way(await test.client.post(RESPONSES, json=request("responses", tools=[FUNCTION]))) == "native"
        assert way(await test.client.post(RESPONSES, json=request("responses", tools=[NAMESPACE]))) == expected
    assert ("loses namespace_tools" in str(test.records[1].notes)) == (expected != "native")


async def test_a_conversation_does_not_change_back_when_its_image_is_dropped():
    def turn(start, result):
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
        done = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]}
        return request("messages", messages=[{"role": "user", "content": start}, use, done])

    async with rig() as test:
        bodies = [turn("One", [IMAGE]), turn("One", "Cleared"), turn("Two", "Cleared")]
        ways = [way(await test.client.post(MESSAGES, json=body)) for body in bodies]
    assert ways == ["messages-to-chat", "messages-to-chat", "native"]


@pytest.mark.parametrize("missing", [PlainTextResponse("404 page not found", 404), refusal(404, "Nothing here")])
async def test_a_missing_route_is_learned_however_its_404_is_worded(missing):
    server = Mock(lambda body: missing if "input" in body else completion())
    async with mocked(server) as test:
        for _ in range(3):
            assert way(await test.client.post(RESPONSES, json=request("responses"))) == "responses-to-chat"
    assert [sent.url.path for sent in server.requests] == [RESPONSES, CHAT, CHAT, CHAT]


async def test_the_404_of_an_unknown_model_teaches_nothing():
    server = SimulatedServer(kind="openai")
    async with rig((server, {"models": ["sim", "gone"]})) as test:
        assert (await test.client.post(MESSAGES, json=request("messages", model="gone"))).status_code == 502
        assert way(await test.client.post(MESSAGES, json=request("messages"))) == "native"


async def test_a_missing_route_is_forgotten_when_the_server_changes():
    server = chat_only()
    async with rig(server, plugins=[{"use": "health", "retry_interval": 0.01}]) as test:
        assert way(await test.client.post(MESSAGES, json=request("messages"))) == "messages-to-chat"
        await test.sockets[0].kill()
        assert not (await test.chat()).is_success
        server.routes = None
        await test.sockets[0].start()
        await until(lambda: test.gateway.pool.get("a").state is State.READY)
        assert way(await test.client.post(MESSAGES, json=request("messages"))) == "native"


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"max_tokens": 32000}, "max_tokens=32000 cannot be greater than max_model_len=4096."),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            "thinking_token_budget is set but reasoning_config is not",
        ),
    ],
)
async def test_what_vllms_own_route_refuses_is_tried_in_chat(fields, refusal):
    server = SimulatedServer(kind="vllm", context=4096)
    server.script(Refusal(400, refusal))
    async with rig(server) as test:
        assert way(await test.client.post(MESSAGES, json=request("messages", **fields))) == "messages-to-chat"
        assert way(await test.client.post(MESSAGES, json=request("messages"))) == "native"


async def test_an_operator_can_force_either_way():
    plugins = [{"use": "translate", "mode": "always", "backends": {"b*": "never"}}]
    async with rig(SimulatedServer(), SimulatedServer(["other"]), plugins=plugins) as test:
        assert way(await test.client.post(RESPONSES, json=request("responses"))) == "responses-to-chat"
        lossy = request("responses", model="other", tools=[NAMESPACE])
        assert way(await test.client.post(RESPONSES, json=lossy)) == "native"
        assert (await test.client.post(PATHS["ollama"], json=request("ollama", model="other"))).status_code == 404


async def test_both_sorts_of_backend_share_one_queue():
    holds = [asyncio.Event(), asyncio.Event()]
    native = SimulatedServer(slots=1, answer=Answer(hold=holds[0]))
    translated = chat_only(answer=Answer(hold=holds[1]))
    async with rig(native, (translated, {"slots": 1, "routes": ["chat"]})) as test:
        calls = [asyncio.create_task(test.client.post(MESSAGES, json=request("messages", f"{n}"))) for n in range(4)]
        await queue_reaches(test.gateway, 2)
        holds[1].set()
        await until(lambda: sum(call.done() for call in calls) == 3)
        holds[0].set()
        assert sorted(map(way, await asyncio.gather(*calls))) == ["messages-to-chat"] * 3 + ["native"]


@pytest.mark.parametrize("dialect", ["messages", "responses", "ollama"])
async def test_a_fallback_may_need_translation(dialect):
    broken, plugins = (
        SimulatedServer(kind="ollama", answer=Refusal(500)),
        [{"use": "failover", "fallbacks": {"sim": ["spare"]}}],
    )
    async with rig(broken, chat_only("spare"), plugins=plugins) as test:
        reply = await test.client.post(PATHS[dialect], json=request(dialect))
    assert (way(reply), reply.json()["model"]) == (f"{dialect}-to-chat", "spare")


async def test_what_cannot_be_translated_goes_where_it_need_not_be_or_is_refused_before_it_waits():
    search = request("messages", tools=[{"type": "web_search_20250305", "name": "web_search"}])
    async with rig(SimulatedServer(), SimulatedServer(kind="openai")) as test:
        assert {(await test.client.post(MESSAGES, json=search)).headers["x-llmgate-backend"] for _ in range(4)} == {"b"}
    async with rig(SimulatedServer(slots=1, answer=Answer(hold=(hold := asyncio.Event())))) as test:
        busy = asyncio.create_task(test.chat())
        await until(lambda: test.servers[0].active)
        reply = await test.client.post(MESSAGES, json=search)
        assert (reply.status_code, "web_search_20250305" in reply.text) == (400, True)
        hold.set()
        await busy


async def test_claude_codes_habits_spoil_neither_the_cache_nor_affinity():
    def turn(version, count):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: v={version}"},
            {"type": "text", "text": "Be brief."},
        ]
        messages = [{"role": ("user", "assistant")[n % 2], "content": f"Message {n}. " * 300} for n in range(count)]
        messages[-1]["content"] = [
            {"cache_control": {"type": "ephemeral"}, "text": messages[-1]["content"], "type": "text"}
        ]
        return request("messages", system=system, messages=messages)

    async with rig(*(SimulatedServer() for _ in range(3))) as test:
        replies = [await test.client.post(MESSAGES, json=turn(number, 2 * number + 1)) for number in range(4)]
    assert {(way(reply), reply.headers["x-llmgate-backend"]) for reply in replies} == {("native", "a")}
    assert [record.attempts[0].reason for record in test.records[1:]] == ["holds the conversation"] * 3
    assert [r.usage.cached_tokens for r in test.records[1:]] >= [r.usage.prompt_tokens for r in test.records[:-1]]
    assert not any(b"billing" in received.body for received in test.servers[0].requests)


async def test_our_own_items_are_taken_out_for_a_backend_that_needs_no_translation():
    translated = chat_only(answer=Answer("We met Ada.", reasoning="Hm."))
    async with rig(translated, SimulatedServer(["hosted"], kind="openai")) as test:
        thought = (await test.client.post(RESPONSES, json=request("responses"))).json()["output"][0]
        (summary,) = (await test.client.post(f"{RESPONSES}/compact", json=request("responses"))).json()["output"]
        reply = await test.client.post(RESPONSES, json=request("responses", model="hosted", input=[summary, thought]))
    (item,) = test.servers[1].requests[0].json["input"]
    assert (way(reply), item["role"], item["content"].endswith("We met Ada.")) == ("native", "user", True)
    assert reply.headers["x-llmgate-left-out"] == "input.reasoning"


@pytest.mark.parametrize(
    ("choice", "offered", "noted"),
    [
        ("none", [], False),
        ({"type": "function", "function": {"name": "g"}}, ["g"], True),
        ("required", ["f", "g"], True),
    ],
)
async def test_ollama_is_offered_only_the_tools_that_the_choice_allows(choice, offered, noted):
    async with rig(SimulatedServer(kind="ollama")) as test:
        await test.chat(tools=[{"type": "function", "function": {"name": name}} for name in "fg"], tool_choice=choice)
    assert [tool["function"]["name"] for tool in test.servers[0].requests[0].json.get("tools", ())] == offered
    assert test.records[0].notes == ({"repair": {"left_out": ["tool_choice"]}} if noted else {})


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
async def test_an_overflow_on_a_servers_own_route_is_in_words_that_agents_know(kind):
    async with rig(SimulatedServer(kind=kind, context=100)) as test:
        messages, responses = [
            await test.client.post(PATHS[d], json=request(d, "word " * 200)) for d in ("messages", "responses")
        ]
    assert messages.json()["error"]["message"].startswith("prompt is too long")
    assert error_of(responses) == (400, "context_length_exceeded")


async def test_it_keeps_the_contract():
    await check_plugin(Translate())
