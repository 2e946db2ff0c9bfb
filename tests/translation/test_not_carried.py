"""What cannot be carried is refused with its name, or left out and noted. A backend may refuse what is optional."""

import json

import pytest

from tests.faults.mocks import refusal
from tests.support import HELLO
from tests.translation.asking import (
    ask,
    complaint,
    every_way,
    plain_and_streamed,
    post,
    text,
    tools,
    user,
    with_effort,
    with_schema,
    with_temperature,
)
from tests.translation.backends import SAYING, Says, left_out, scripted, sent, simulated

on_anthropic = pytest.mark.parametrize("client", ["chat", "responses", "ollama"])
AUDIO = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
CITED = {"type": "document", "source": {"type": "text", "data": "A."}, "citations": {"enabled": True}}
SEARCHED = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
STRICT = {"type": "function", "function": tools("chat", "look")[0]["function"] | {"strict": True}}


def answered(**message):
    return [*HELLO, {"role": "assistant", **message}, user("And?")]


REFUSED = [
    ("messages", "mcp_servers", {"mcp_servers": [{"type": "url", "name": "notes"}]}),
    ("messages", "container", {"container": "container_1"}),
    ("messages", "bash_20250124", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
    ("messages", "citations", {"messages": [user([CITED])]}),
    ("messages", "file", {"messages": [user([{"type": "image", "source": {"type": "file", "file_id": "f"}}])]}),
    ("messages", "server_tool_use", {"messages": answered(content=[SEARCHED])}),
    ("responses", "conversation", {"conversation": "conv_1"}),
    ("responses", "prompt", {"prompt": {"id": "pmpt_1"}}),
    ("responses", "top_logprobs", {"top_logprobs": 2}),
    ("responses", "log probabilities", {"include": ["message.output_text.logprobs"]}),
    ("responses", "file_search", {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}),
    ("responses", "input_file", {"input": [user([{"type": "input_file", "file_id": "f"}])]}),
    ("responses", "computer_call", {"input": [*HELLO, {"type": "computer_call", "call_id": "a"}]}),
    ("responses", "compaction", {"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}),
    ("generate", "suffix", {"suffix": "}"}),
    ("generate", "raw", {"raw": True}),
    ("generate", "context", {"context": [1, 2]}),
    ("ollama", "logprobs", {"logprobs": True}),
    ("chat", "logprobs", {"logprobs": True}),
    ("chat", "logit_bias", {"logit_bias": {"1": 5}}),
    ("chat", "web_search_options", {"web_search_options": {}}),
    ("chat", "input_audio", {"messages": [user([AUDIO])]}),
    ("chat", "custom", {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}),
    ("chat", "function_call", {"messages": answered(function_call={"name": "look", "arguments": "{}"})}),
    ("chat", "blank", {"messages": [user("")]}),
    ("chat", "blank", {"messages": [*HELLO, {"role": "assistant", "content": "Hi."}, user(" ")]}),
    ("chat", "audio", {"messages": answered(audio={"id": "audio_1"})}),
]
LEFT_OUT = [
    ("messages", "chat", "context_management", {"context_management": {"edits": []}}),
    ("messages", "chat", "metadata", {"metadata": {"user_id": "u"}}),
    ("messages", "chat", "next_years_field", {"next_years_field": 1}),
    ("messages", "chat", "output_config.task_budget", {"output_config": {"task_budget": {"total": 9}}}),
    (
        *("messages", "chat", "messages.redacted_thinking"),
        {"messages": answered(content=[{"type": "redacted_thinking", "data": "x"}, text("Hi.")])},
    ),
    ("responses", "chat", "client_metadata", {"client_metadata": {"a": "b"}}),
    ("responses", "chat", "truncation", {"truncation": "auto"}),
    (
        *("responses", "chat", "input.encrypted_content"),
        {"input": [*HELLO, {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}]},
    ),
    ("responses", "anthropic", "prompt_cache_key", {"prompt_cache_key": "k"}),
    ("ollama", "chat", "keep_alive", {"keep_alive": "5m"}),
    ("ollama", "chat", "options.mirostat", {"options": {"mirostat": 1}}),
    ("ollama", "anthropic", "seed", {"options": {"seed": 0}}),
    ("chat", "anthropic", "frequency_penalty", {"frequency_penalty": 0.5}),
    ("chat", "anthropic", "messages.name", {"messages": [HELLO[0] | {"name": "ann"}]}),
    ("chat", "anthropic", "tools.strict", {"tools": [STRICT]}),
]


@pytest.mark.parametrize(("client", "name", "fields"), REFUSED, ids=[f"{c}-{name}" for c, name, _ in REFUSED])
async def test_what_would_change_the_answer_is_refused_with_its_name(client, name, fields):
    async with scripted("anthropic" if client == "chat" else "chat") as test:
        reply = await post(test, client, **fields)
        assert reply.status_code == 400 and name in complaint(reply) and not test.mock.requests
        assert client not in ("chat", "responses") or reply.json()["error"]["code"] == "unsupported_parameter"


@pytest.mark.parametrize(("client", "backend", "name", "fields"), LEFT_OUT, ids=[row[2] for row in LEFT_OUT])
async def test_what_clients_send_as_a_hint_is_left_out_and_noted(client, backend, name, fields):
    async with simulated(backend) as test:
        reply = await post(test, client, **fields)
        assert (reply.status_code, left_out(test), reply.headers["x-llmgate-left-out"]) == (200, [name], name)
        assert f'"{name.rpartition(".")[2]}"' not in json.dumps(sent(test))


@every_way
async def test_a_plain_question_has_nothing_left_out_and_nothing_added(client, backend):
    async with simulated(backend) as test:
        await ask(test, client)
        assert left_out(test) == [] and "system" not in sent(test)
        assert [message["role"] for message in sent(test)["messages"]] == ["user"]


def refusing(backend, *rules):
    """Each rule is a text, and the message for a request that has it."""

    def answer(body):
        for found, message in rules:
            if found in json.dumps(body):
                return refusal(400, message, type="invalid_request_error")
        return SAYING[backend](Says("Fine."))(body)

    return scripted(backend, answer)


@every_way
@plain_and_streamed
async def test_a_refused_temperature_is_given_up_and_not_offered_again(client, backend, streamed):
    message = {
        "chat": "Unsupported value: 'temperature' does not support 0.2 with this model.",
        "anthropic": "`temperature` is deprecated for this model.",
    }[backend]
    async with refusing(backend, ('"temperature"', message)) as test:
        for _ in range(2):
            assert (await ask(test, client, streamed, **with_temperature(client, 0.2))).text == "Fine."
            assert left_out(test) == ["temperature"]
        assert ["temperature" in body for body in test.mock.bodies] == [True, False, False]


@pytest.mark.parametrize("client", ["messages", "responses", "ollama"])
async def test_several_refused_fields_are_given_up_one_at_a_time(client):
    rules = [(f'"{n}"', f"Unrecognized request argument supplied: {n}") for n in ("reasoning_effort", "stream_options")]
    async with refusing("chat", *rules) as test:
        heard = await ask(test, client, True, **with_effort(client), **with_temperature(client, 0.2))
        assert (heard.text, left_out(test), sent(test)["temperature"]) == ("Fine.", ["reasoning_effort"], 0.2)
        assert (sent(test, 0)["reasoning_effort"], sent(test, 1)["stream_options"]) == ("high", {"include_usage": True})


@on_anthropic
async def test_a_model_that_refuses_adaptive_thinking_gets_a_budget_below_the_cap(client):
    async with refusing("anthropic", ("adaptive", "adaptive thinking is not supported on this model")) as test:
        assert (await ask(test, client, **with_effort(client))).text == "Fine."
        assert 1024 <= sent(test)["thinking"]["budget_tokens"] < sent(test)["max_tokens"]
        assert "output_config" not in sent(test) and left_out(test) == []


async def test_a_chat_call_may_have_anthropics_own_thinking():
    async with refusing("anthropic") as test:
        assert (await test.chat(thinking=(own := {"type": "enabled", "budget_tokens": 1024}))).status_code == 200
        assert (sent(test)["thinking"], left_out(test)) == (own, [])
        assert (await test.chat(thinking="yes")).json()["error"]["param"] == "thinking"


@on_anthropic
async def test_a_model_that_refuses_all_thinking_is_asked_without_it(client):
    rules = [("adaptive", "adaptive thinking is not supported on this model")]
    async with refusing("anthropic", *rules, ('"thinking"', "'sim' does not support thinking.")) as test:
        assert (await ask(test, client, **with_effort(client))).text == "Fine."
        assert left_out(test) == ["reasoning_effort"]


@pytest.mark.parametrize("client", ["messages", "responses", "ollama"])
async def test_a_schema_that_a_chat_backend_refuses_is_an_error_since_nothing_stands_in_for_it(client):
    async with refusing("chat", ("json_schema", "'response_format' of type 'json_schema' is not supported.")) as test:
        reply = await post(test, client, **with_schema(client))
        assert reply.status_code == 400 and "json_schema" in complaint(reply)


@every_way
async def test_a_refusal_that_names_no_optional_field_is_not_asked_again(client, backend):
    async with refusing(backend, ("Hello", "The prompt was flagged.")) as test:
        reply = await post(test, client, **with_effort(client), **with_temperature(client, 0.2))
        assert (reply.status_code, len(test.mock.requests)) == (400, 1)
