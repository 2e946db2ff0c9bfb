"""The simulated servers accept and refuse what the real ones do."""

import base64
import contextlib
import json

import anthropic
import ollama
import openai
import pytest

from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, chat_body, loopback_client, serve
from tests.support import HELLO, anthropic_client, chunks_of, openai_client

VERSION = {"anthropic-version": "2023-06-01"}
MARK = {"cache_control": {"type": "ephemeral"}}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
TOOL = {"name": "weather", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "function": {"name": "weather"}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
CALLING = Answer("Let me see.", [("weather", city) for city in CITIES], reasoning="Two cities, two calls.")


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def use(name="a"):
    return {"type": "tool_use", "id": name, "name": "weather", "input": {}}


def result(name="a", content="Sunny"):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


def calls(*names):
    function = {"name": "weather", "arguments": "{}"}
    return {"role": "assistant", "tool_calls": [{"id": n, "type": "function", "function": function} for n in names]}


def tool(name, content="Sunny"):
    return {"role": "tool", "tool_call_id": name, "content": content}


def after_hello(*messages):
    return {"messages": [*HELLO, *messages]}


@contextlib.asynccontextmanager
async def direct(server, **options):
    async with serve(server, lifespan="off") as served, loopback_client(served.url, **options) as client:
        yield client


@contextlib.asynccontextmanager
async def claude(*models, **options):
    server = SimulatedServer(models or ["sim"], kind="anthropic", api_key="key", **options)
    async with serve(server, lifespan="off") as served, anthropic_client(served.url, "key") as sdk:
        yield sdk


async def test_routes_that_are_not_listed_get_a_plain_404():
    async with direct(SimulatedServer(kind="openai", routes=["chat", "embeddings"])) as client:
        assert (await client.post("/v1/chat/completions", json=chat_body())).is_success
        assert (await client.post("/v1/embeddings", json={"model": "sim", "input": "Hi"})).is_success
        for path in ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/api/chat", "/api/show"):
            reply = await client.post(path, json=chat_body())
            assert (reply.status_code, reply.json()) == (404, {"detail": "Not Found"})
    async with direct(SimulatedServer(routes=["messages"])) as client:
        assert (await client.post("/v1/messages/count_tokens", json=chat_body())).json() == {"input_tokens": 2}
    with pytest.raises(ValueError, match="'chats'"):
        SimulatedServer(routes=["chats"])


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        (after_hello({"role": "system", "content": "Late"}), "must be at the beginning"),
        ({"messages": [{"role": "developer", "content": "Hi"}]}, "'messages[0].role': 'developer'"),
        ({"messages": [user({"type": "input_text", "text": "Hi"})]}, "'messages[0].content[0].type': 'input_text'"),
        (after_hello({"role": "assistant", "content": None}), "expected a string, got null"),
        (after_hello(tool("a")), "must be a response to"),
        (after_hello(calls("a"), tool("a"), tool("a")), "must be a response to"),
        (after_hello(calls("a", "b"), tool("a")), "did not have response messages: b"),
        (after_hello(calls("a"), *HELLO, tool("a")), "did not have response messages: a"),
        (after_hello(calls("a"), tool("a", [PICTURE])), "Image URLs are only allowed"),
        ({"tools": [FUNCTION | {"function": {"name": "notes.look"}}]}, "does not match pattern"),
        ({"tools": [FUNCTION | {"function": {"name": "n" * 65}}]}, "maximum length 64"),
        ({"tools": [FUNCTION, FUNCTION]}, "duplicate"),
        ({"tools": [{"type": "web_search"}]}, "'tools[0].type': 'web_search'"),
        ({"tools": []}, "empty array"),
        ({"tool_choice": "auto"}, "'tool_choice' is only allowed when 'tools'"),
        ({"parallel_tool_calls": True}, "'parallel_tool_calls' is only allowed when 'tools'"),
        ({"stream_options": {"include_usage": True}}, "only allowed when 'stream'"),
    ],
)
async def test_only_a_strict_server_refuses(fields, says):
    async with direct(server := SimulatedServer(kind="openai")) as client:
        assert (await client.post("/v1/chat/completions", json=chat_body(**fields))).is_success
        server.strict = True
        reply = await client.post("/v1/chat/completions", json=chat_body(**fields))
    assert reply.status_code == 400
    assert says in reply.json()["error"]["message"]
    assert server.refusals[0].message == reply.json()["error"]["message"]


async def test_a_strict_server_takes_a_whole_tool_turn_and_counts_the_token_limit():
    history = [{"role": "system", "content": "Be brief"}, *HELLO, calls("a", "b"), tool("b"), tool("a"), user(PICTURE)]
    request = {"model": "sim", "messages": history, "tools": [FUNCTION], "tool_choice": FUNCTION}
    server = SimulatedServer(kind="openai", strict=True, context=100)
    size = server.count(request)
    async with serve(server, lifespan="off") as served, openai_client(served.url) as sdk:
        assert (await sdk.chat.completions.create(**request, max_tokens=100 - size)).usage.prompt_tokens == size
        with pytest.raises(openai.BadRequestError, match=rf"requested 101 tokens \({size} in the messages") as both:
            await sdk.chat.completions.create(**request, max_tokens=101 - size)
        with pytest.raises(openai.BadRequestError, match=r"is 100 tokens.*resulted in 101 tokens") as prompt:
            await sdk.chat.completions.create(**chat_body("word " * 100))
    assert both.value.code == prompt.value.code == "context_length_exceeded"


def test_base64_is_one_token_even_with_line_breaks():
    data = base64.encodebytes(bytes(5000)).decode()
    messages = [
        user({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}),
        user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
        {"role": "user", "images": [data]},
    ]
    assert [SimulatedServer().count({"messages": [message]}) for message in messages] == [2, 2, 2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_anthropics_sdk_runs_a_tool_turn_with_thinking(stream, display):
    async def ask(messages):
        request = {"model": "sim", "max_tokens": 2000, "tools": [TOOL], "thinking": BUDGET | {"display": display}}
        if not stream:
            return await sdk.messages.create(messages=messages, **request)
        async with sdk.messages.stream(messages=messages, **request) as events:
            return await events.get_final_message()

    async with claude(answer=lambda request: CALLING if len(request["messages"]) == 1 else Answer()) as sdk:
        first = await ask(HELLO)
        thinking, said, *uses = first.content
        assert thinking.thinking == (CALLING.reasoning if display == "summarized" else "")
        assert (said.text, [block.input for block in uses], first.stop_reason) == (CALLING.text, CITIES, "tool_use")
        results = user(*(result(block.id) for block in reversed(uses)))
        last = await ask([*HELLO, assistant(*first.content), results])
        assert [block.type for block in last.content] == ["thinking", "text"]
        assert (last.content[1].text, last.stop_reason) == (DEFAULT_ANSWER, "end_turn")
        with pytest.raises(anthropic.BadRequestError, match="Invalid `signature`"):
            await ask([*HELLO, assistant(thinking.model_copy(update={"thinking": "Changed"}), *uses), results])


async def test_the_order_of_anthropics_events():
    async with direct(SimulatedServer(kind="anthropic", answer=CALLING), headers=VERSION) as client:
        body = chat_body(max_tokens=100, stream=True)
        events = chunks_of((await client.post("/v1/messages", json=body | {"thinking": {"type": "adaptive"}})).content)
        assert "thinking" not in (await client.post("/v1/messages", json=body)).text
    kinds = [event["type"] for event in events]
    assert (kinds[:2], kinds[-2:]) == (["message_start", "ping"], ["message_delta", "message_stop"])
    edges = [(event["type"], event["index"]) for event in events if "index" in event and "delta" not in event]
    assert edges == [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    deltas = [[event["delta"] for event in events if event.get("index") == n and "delta" in event] for n in range(4)]
    assert [delta["type"] for delta in deltas[0]] == ["thinking_delta"] * 4 + ["signature_delta"]
    assert len(deltas[2]) > 2
    assert json.loads("".join(delta["partial_json"] for delta in deltas[2])) == CITIES[0]


async def test_anthropics_cache_follows_the_marks():
    async def usage(*messages, system="one two three", **more):
        used = (await sdk.messages.create(model="sim", max_tokens=9, system=system, messages=messages, **more)).usage
        return used.input_tokens, used.cache_creation_input_tokens, used.cache_read_input_tokens

    marked, longer = [text("one two three", **MARK)], [*HELLO, assistant(text("Hi")), user(text("More", **MARK))]
    async with claude() as sdk:
        assert [await usage(*HELLO) for _ in range(2)] == [(6, 0, 0)] * 2
        assert [await usage(*HELLO, system=marked) for _ in range(2)] == [(2, 4, 0), (2, 0, 4)]
        assert await usage(*HELLO) == (6, 0, 0)
        assert await usage(*HELLO, **MARK) == (0, 2, 4)
        assert await usage(*longer) == (0, 4, 6)
        assert await usage(*longer, system="one two four") == (0, 10, 0)
        assert await usage(*HELLO, assistant(*[text("Hi")] * 20), longer[-1]) == (0, 29, 0)


async def test_anthropics_models_counts_and_errors():
    names = [f"model-{number}" for number in range(5)]
    async with claude(*names, context=50, max_output=40, answer=Answer(after=2, fault="error")) as sdk:
        page = await sdk.models.list(limit=2)
        assert (len(page.data), page.has_more, page.last_id) == (2, True, "model-1")
        listed = [(model.id, model.max_input_tokens, model.max_tokens) async for model in sdk.models.list(limit=2)]
        assert listed == [(name, 50, 40) for name in names]
        request = {"model": "model-0", "messages": HELLO}
        assert (await sdk.messages.count_tokens(**request, system="Be brief", tools=[TOOL])).input_tokens == 7
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 53 tokens > 50 maximum"):
            await sdk.messages.create(**request, max_tokens=9, system="word " * 50)
        with pytest.raises(anthropic.NotFoundError, match="model: other"):
            await sdk.messages.create(model="other", messages=HELLO, max_tokens=9)
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            async with sdk.messages.stream(**request, max_tokens=9) as events:
                await events.get_final_message()


async def test_anthropics_headers_and_routes():
    async def error(path="/v1/messages", **headers):
        reply = await client.post(path, json=chat_body(max_tokens=9), headers=headers)
        assert reply.json()["type"] == "error"
        return reply.status_code, reply.json()["error"]["type"]

    key = {"x-api-key": "key"}
    async with direct(SimulatedServer(kind="anthropic", api_key="key", answer=Refusal(529))) as client:
        for wrong in ({}, {"x-api-key": "other"}, {"authorization": "Bearer other"}):
            assert await error(**wrong, **VERSION) == (401, "authentication_error")
        assert await error(**key) == (400, "invalid_request_error")
        assert await error("/v1/chat/completions", **key, **VERSION) == (404, "not_found_error")
        assert await error(**key, **VERSION) == (529, "overloaded_error")


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"seed": 1}, "seed: Extra inputs are not permitted"),
        ({"context_management": {}}, "context_management: Extra inputs"),
        ({"max_tokens": ...}, "max_tokens: Field required"),
        ({"max_tokens": 64001}, "64001 > 64000"),
        ({"messages": []}, "at least one message"),
        ({"messages": [3]}, "messages.0: Input should be a valid dictionary"),
        ({"messages": [user()]}, "messages.0: all messages must have non-empty content"),
        ({"messages": [user(text(""))]}, "must be non-empty"),
        ({"messages": [user(text(" \n"))]}, "must contain non-whitespace text"),
        ({"messages": [user(PICTURE)]}, "Input tag 'image_url'"),
        ({"messages": [{"role": "system", "content": "Hi"}, *HELLO]}, "must follow a 'user' message"),
        (after_hello({"role": "system", "content": "Hi"}, *HELLO), "must precede an 'assistant' message"),
        (after_hello(assistant(text("So "))), "trailing whitespace"),
        (after_hello(assistant(use("f.Bash:0")), user(result("f.Bash:0"))), "tool_use.id: String should match"),
        (after_hello(*[assistant(use()), user(result())] * 2), "messages.3.content.0: `tool_use` ids must be unique"),
        (after_hello(assistant(use(), use("b")), user(result())), "immediately after: b."),
        (after_hello(assistant(use()), user(text("First"), result())), "immediately after: a."),
        (after_hello(assistant(use()), user(result(), result())), "must have a single result"),
        ({"messages": [user(result())]}, "unexpected `tool_use_id`"),
        (after_hello(assistant(use()), user(result("a", [{"type": "tool_reference", "tool_name": "x"}]))), "'x' not"),
        ({"temperature": 0, "top_p": 1}, "cannot both be specified"),
        ({"temperature": 1.5}, "temperature: range"),
        ({"system": [text("Hi", **MARK)] * 4, "tools": [TOOL | MARK]}, "Found 5."),
        ({"tools": [TOOL, TOOL]}, "must be unique"),
        ({"tools": [TOOL | {"input_schema": {}}]}, "input_schema.type"),
        ({"tools": [FUNCTION]}, "Input tag 'function'"),
        (after_hello(assistant({"type": "thinking", "thinking": "Hm", "signature": ""}), *HELLO), "`signature`"),
        (after_hello(assistant(use()), user(result())) | {"thinking": BUDGET}, "but found `tool_use`"),
        ({"thinking": BUDGET, "tools": [TOOL], "tool_choice": {"type": "any"}}, "forces tool use"),
        ({"thinking": BUDGET, "temperature": 0}, "may only be set to 1"),
        ({"thinking": BUDGET, "max_tokens": 1024}, "must be greater than `thinking.budget_tokens`"),
    ],
)
async def test_anthropic_refuses(fields, says):
    body = {name: value for name, value in (chat_body(max_tokens=2000) | fields).items() if value is not ...}
    async with direct(SimulatedServer(kind="anthropic"), headers=VERSION) as client:
        reply = await client.post("/v1/messages", json=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert says in reply.json()["error"]["message"]


async def test_anthropics_newest_version_has_no_sampling_fields():
    async with direct(SimulatedServer(kind="anthropic")) as client:
        body = chat_body(max_tokens=9, temperature=0)
        assert (await client.post("/v1/messages", json=body, headers=VERSION)).is_success
        reply = await client.post("/v1/messages", json=body, headers={"anthropic-version": "2026-10-21"})
    assert reply.json()["error"]["message"] == "temperature: Extra inputs are not permitted"


async def test_anthropic_joins_neighbouring_messages_and_needs_no_block_for_adaptive_thinking():
    history = [*HELLO, assistant(use(), use("b")), user(result()), user(result("b")), *HELLO]
    async with claude() as sdk:
        reply = await sdk.messages.create(model="sim", max_tokens=3, messages=history, thinking={"type": "adaptive"})
    assert ([block.text for block in reply.content], reply.stop_reason) == (["This is a"], "max_tokens")


async def test_ollamas_chat_has_thinking_and_whole_tool_calls():
    async with serve(SimulatedServer(kind="ollama", answer=CALLING), lifespan="off") as served:
        async with ollama.AsyncClient(served.url, trust_env=False) as sdk:
            whole = await sdk.chat("sim", HELLO)
            parts = [part async for part in await sdk.chat("sim", HELLO, stream=True)]
            assert (await sdk.chat("sim", HELLO, think=False)).message.thinking is None
    for replies in ([whole], parts):
        messages = [reply.message for reply in replies]
        assert "".join(message.thinking or "" for message in messages) == CALLING.reasoning
        assert "".join(message.content for message in messages) == CALLING.text
        assert [call.function.arguments for message in messages for call in message.tool_calls or ()] == CITIES
        assert (replies[-1].done, replies[-1].done_reason) == (True, "stop")
