"""Translated calls to a real llama-server: its prompt cache, its token counts, and replayed history."""

import itertools
import json

import pytest

from llmgate.testing import until
from tests.support import anthropic_client, chunks_of, fronting, openai_client

ALWAYS = {"use": "translate", "mode": "always"}
MODEL, CAP = "qwen3", 8
SYSTEM = " ".join(f"Rule {number}: answer in one short sentence." for number in range(1, 21))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": name, "description": f"Gives a city's {name}.", "parameters": SCHEMA} for name in ("sky", "time")]
FIRST, ARGUMENTS, RESULT = "How is the sky in Oslo?", {"city": "Oslo"}, "The sky in Oslo is clear."
LATER = [f"What is the capital of {country}?" for country in ("France", "Italy", "Spain", "Japan", "Egypt")]
NOTE = "Be brief."


class Chat:
    """Each class holds the same conversation. Its first turn has a tool call and its result."""

    path, way = "/v1/chat/completions", None

    def __init__(self):
        self.history = self.start()

    def start(self):
        call = {"id": "call_1", "type": "function", "function": {"name": "sky", "arguments": json.dumps(ARGUMENTS)}}
        return [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": FIRST},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": RESULT},
        ]

    def request(self):
        tools = [{"type": "function", "function": function} for function in FUNCTIONS]
        return {"messages": self.history, "tools": tools, "max_tokens": CAP}

    def go_on(self, answer, question):
        self.history += [answer["choices"][0]["message"], {"role": "user", "content": f"{question}\n\n{NOTE}"}]


class Messages(Chat):
    """With Claude Code's habits: a billing block, a cache mark that moves, and late system messages."""

    path, way = "/v1/messages", "messages-to-chat"

    def start(self):
        return [
            {"role": "user", "content": FIRST},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "sky", "input": ARGUMENTS}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": RESULT}]},
        ]

    def request(self):
        mark, (*earlier, last) = {"cache_control": {"type": "ephemeral"}}, self.history
        (block,) = [{"type": "text", "text": last["content"]}] if last["role"] == "system" else last["content"]
        billing = f"x-anthropic-billing-header: cc_version=2.1.{len(earlier)}; cch={len(earlier):05};"
        return {
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": SYSTEM, **mark}],
            "messages": [*earlier, last | {"content": [block | mark]}],
            "tools": [{"name": f["name"], "description": f["description"], "input_schema": SCHEMA} for f in FUNCTIONS],
            "max_tokens": CAP,
        }

    def go_on(self, answer, question):
        said = {"role": "assistant", "content": answer["content"]}
        self.history += [said, {"role": "user", "content": question}, {"role": "system", "content": NOTE}]


class Responses(Chat):
    path, way = "/v1/responses", "responses-to-chat"

    def start(self):
        return [
            {"role": "user", "content": FIRST},
            {"type": "function_call", "call_id": "call_1", "name": "sky", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "call_1", "output": RESULT},
        ]

    def request(self):
        tools = [{"type": "function", **function} for function in FUNCTIONS]
        return {"instructions": SYSTEM, "input": self.history, "tools": tools, "max_output_tokens": CAP}

    def go_on(self, answer, question):
        self.history += [
            *answer["output"],
            {"role": "user", "content": question},
            {"role": "developer", "content": NOTE},
        ]


class StoredResponses(Responses):
    previous = None

    def request(self):
        return super().request() | {"previous_response_id": self.previous}

    def go_on(self, answer, question):
        self.history, self.previous = [], answer["id"]
        super().go_on({"output": []}, question)


class Ollama(Chat):
    path, way = "/api/chat", "ollama-to-chat"

    def start(self):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": ARGUMENTS}}]}
        return [*super().start()[:2], call, {"role": "tool", "tool_name": "sky", "content": RESULT}]

    def request(self):
        tools = super().request()["tools"]
        return {"messages": self.history, "tools": tools, "options": {"num_predict": CAP}, "stream": False}

    def go_on(self, answer, question):
        super().go_on({"choices": [answer]}, question)


async def six_turns(server, conversation):
    """Returns the usage of each turn."""
    async with fronting(server.url, plugins=[ALWAYS]) as test:
        # The server has one slot and no other cache, so this replaces all that it holds.
        (await test.client.post("/v1/completions", json={"model": MODEL, "prompt": "A", "max_tokens": 1})).json()
        for question in [*LATER, None]:
            reply = await test.client.post(conversation.path, json={"model": MODEL, **conversation.request()})
            assert (reply.status_code, reply.headers.get("x-llmgate-translation")) == (200, conversation.way), (
                reply.text
            )
            conversation.go_on(reply.json(), question)
        await until(lambda: len(test.records) == 7)
    usages = [record.usage for record in test.records[1:]]
    assert not usages[0].cached_tokens
    assert not any(usage.estimated for usage in usages)
    return usages


@pytest.mark.slow
async def test_a_translated_conversation_computes_no_more_than_the_same_one_in_chat(llama_with_tools):
    computed = {}
    for kind in (Chat, Messages, Responses, StoredResponses, Ollama):
        usages = await six_turns(llama_with_tools, kind())
        sent = sum(usage.prompt_tokens for usage in usages)
        computed[kind] = sent - sum(usage.cached_tokens or 0 for usage in usages)
        print(f"{kind.__name__}: computed {computed[kind]} of {sent} prompt tokens")
        assert all(later.cached_tokens >= earlier.prompt_tokens for earlier, later in itertools.pairwise(usages))
        # The lower bound shows that no part of the conversation was lost.
        assert 0.9 * computed[Chat] <= computed[kind] <= 1.1 * computed[Chat]


async def test_a_count_of_a_translated_request_is_its_usage(llama_with_tools):
    (conversation := Messages()).go_on({"content": "It is clear."}, LATER[0])
    asked = {name: value for name, value in conversation.request().items() if name != "max_tokens"}
    async with fronting(llama_with_tools.url) as test, anthropic_client(test.url) as sdk:
        counted = await sdk.messages.count_tokens(model=MODEL, **asked)
        usage = (await sdk.messages.create(model=MODEL, max_tokens=1, **asked)).usage
        await until(lambda: len(test.records) == 2)
    assert counted.to_dict() == {"input_tokens": usage.input_tokens + usage.cache_read_input_tokens}
    assert [record.notes["translate"]["way"] for record in test.records] == [Messages.way] * 2


async def test_a_previous_response_is_replayed(llama_with_tools):
    told, question = "My name is Ada.", {"role": "user", "content": "What is my name?"}
    asked = {"model": MODEL, "max_output_tokens": 16}
    async with fronting(llama_with_tools.url) as test, openai_client(test.url) as sdk:
        first = await sdk.responses.create(input=told, **asked)
        async with sdk.responses.stream(input=[question], previous_response_id=first.id, **asked) as stream:
            *_, last = [event async for event in stream]
        history = [{"role": "user", "content": told}, {"role": "assistant", "content": first.output_text}, question]
        whole = await sdk.chat.completions.create(model=MODEL, messages=history, max_tokens=1)
        assert (await sdk.responses.retrieve(last.response.id)).output_text == last.response.output_text
    assert "Ada" in last.response.output_text
    assert (last.response.previous_response_id, last.response.usage.input_tokens) == (
        first.id,
        whole.usage.prompt_tokens,
    )


@pytest.mark.parametrize("server", ["llama_with_tools", "ollama"])
async def test_a_conversation_goes_on_after_a_tool_call_that_was_cut(request, server):
    cut = {"type": "function_call", "name": "sky", "call_id": "c", "arguments": '{"city": "Os'}
    items = [
        {"role": "user", "content": FIRST},
        cut,
        {"type": "function_call_output", "call_id": "c", "output": "Bad."},
    ]
    async with fronting(request.getfixturevalue(server).url) as test:
        reply = await test.client.post("/v1/responses", json={"model": MODEL, "max_output_tokens": 2, "input": items})
    assert (reply.status_code, "broken_arguments" in test.records[0].notes["translate"]["why"]) == (200, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("server", ["llama_with_tools", "ollama"])
async def test_an_answer_that_the_cap_cut_is_incomplete(request, server, stream):
    body = {"model": MODEL, "max_output_tokens": 2, "temperature": 0, "input": "Tell a long story.", "stream": stream}
    async with fronting(request.getfixturevalue(server).url) as test:
        reply = await test.client.post("/v1/responses", json=body)
    response = chunks_of(reply.content)[-1]["response"] if stream else reply.json()
    assert reply.headers["x-llmgate-translation"] == "native"
    assert not stream or "event: response.incomplete\n" in reply.text
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
