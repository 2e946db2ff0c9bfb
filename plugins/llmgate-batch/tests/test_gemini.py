"""Chat requests in Gemini's own format, and its answers as chat completions."""

import asyncio

from openai.types.chat import ChatCompletion

from llmgate.testing import Answer, Refusal
from tests.support import HELLO, anthropic_client, openai_client

from .gemini import UNSIGNED, signature_of
from .scripted import ask, deferring, said
from .vertex import Vertex

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
LOOK = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}


def call_of(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def signatures(request):
    return [part.get("thoughtSignature") for part in request["contents"][1]["parts"] if "functionCall" in part]


async def test_a_request_with_tools_images_files_and_settings(tmp_path):
    content = [
        {"type": "text", "text": "Compare."},
        {"type": "text", "text": ""},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.webp.png?size=2"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,BBBB"}},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": "CCCC"}},
    ]
    calls = [call_of("1", "look", '{"city":"Oslo"}'), call_of("2", "look", '{"ci'), call_of("3", "now", "")]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": content},
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": number, "content": f"r{number}"} for number in "312"),
        {"role": "system", "content": "Go on."},
    ]
    now = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
    fields = {"tools": [LOOK, now], "tool_choice": {"type": "function", "function": {"name": "look"}}, "user": "ada"}
    fields |= {"temperature": 0, "seed": 7, "stop": "END", "max_completion_tokens": 50, "logprobs": False}
    fields |= {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
    async with deferring(tmp_path, provider := Vertex()) as test:
        reply = await ask(test, messages=messages, **fields)
        assert (said(reply), reply.headers["x-llmgate-left-out"]) == ("Go on.", "user")
    [[request]] = provider.requests
    del request["labels"]
    media = [
        {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
        {"fileData": {"mimeType": "image/png", "fileUri": "https://example.com/a.webp.png?size=2"}},
        {"inlineData": {"mimeType": "application/pdf", "data": "BBBB"}},
        {"inlineData": {"mimeType": "audio/wav", "data": "CCCC"}},
    ]
    called = [
        {"functionCall": {"name": "look", "args": {"city": "Oslo"}}, "thoughtSignature": UNSIGNED},
        {"functionCall": {"name": "look", "args": {"invalid_arguments": '{"ci'}}},
        {"functionCall": {"name": "now"}},
    ]
    outputs = [("look", "r1"), ("look", "r2"), ("now", "r3")]
    results = [{"functionResponse": {"name": name, "response": {"output": text}}} for name, text in outputs]
    declared = [
        {"name": "look", "description": "Looks.", "parametersJsonSchema": SCHEMA},
        {"name": "now", "parametersJsonSchema": {"type": "object"}},
    ]
    config = {"temperature": 0, "seed": 7, "stopSequences": ["END"], "maxOutputTokens": 50}
    config |= {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}
    assert request == {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Compare."}, *media]},
            {"role": "model", "parts": called},
            {"role": "user", "parts": results},
            {"role": "user", "parts": [{"text": "Go on."}]},
        ],
        "tools": [{"functionDeclarations": declared}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["look"]}},
        "generationConfig": config | {"thinkingConfig": {"includeThoughts": True}},
    }


async def test_each_model_gets_an_effort_in_the_form_that_it_takes(tmp_path):
    cases = {
        ("gemini-2.0-flash", None): None,
        ("gemini-2.5-flash-image", None): None,
        ("gemini-2.5-flash", "none"): {"thinkingBudget": 0, "includeThoughts": False},
        ("gemini-2.5-pro", "none"): {"thinkingBudget": 128, "includeThoughts": False},
        ("gemini-2.5-pro", "medium"): {"thinkingBudget": 8192, "includeThoughts": True},
        ("gemini-3-flash-preview", "minimal"): {"thinkingLevel": "MINIMAL", "includeThoughts": True},
        ("gemini-3-pro-preview", "minimal"): {"thinkingLevel": "LOW", "includeThoughts": True},
        ("gemini-3-pro-preview", "xhigh"): {"thinkingLevel": "HIGH", "includeThoughts": True},
    }
    async with deferring(tmp_path, provider := Vertex(), models=[model for model, _ in cases]) as test:
        await asyncio.gather(*(ask(test, str(c), model=f"batch/{c[0]}", reasoning_effort=c[1]) for c in cases))
    sent = {body["contents"][0]["parts"][0]["text"]: body for bodies in provider.requests for body in bodies}
    assert {case: sent[str(case)].get("generationConfig", {}).get("thinkingConfig") for case in cases} == cases


async def test_thoughts_come_back_and_their_signature_returns_with_the_tool_call(tmp_path):
    provider = Vertex()
    provider.replies["Hello"] = Answer("", [("look", {"city": "Oslo"}), ("look", {})], reasoning="I should look.")
    async with deferring(tmp_path, provider) as test, openai_client(test.url) as sdk:
        async with sdk.chat.completions.stream(model="batch/big", messages=HELLO) as stream:
            await stream.until_done()
            [choice] = stream.current_completion_snapshot.choices
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I should look.")
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny."} for call in choice.message.tool_calls]
        await sdk.chat.completions.create(model="batch/big", messages=[*HELLO, choice.message, *results])
        assert signatures(provider.requests[-1][0]) == [signature_of("look"), None]

        async with anthropic_client(test.url) as claude:
            fields = {"model": "batch/big", "max_tokens": 2000, "thinking": {"type": "adaptive"}}
            first = await claude.messages.create(messages=HELLO, **fields)
            thought, *uses = first.content
            results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sunny."} for use in uses]
            turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
            await claude.messages.create(messages=[*HELLO, *turns], **fields)
        assert thought.thinking == "I should look."
        assert signatures(provider.requests[-1][0]) == [signature_of("look"), None]
        usage = test.records[0].usage
        assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens) == (
            5,
            2,
            6,
            3,
        )


async def test_an_effort_that_the_model_refuses_is_left_out_of_a_translated_call(tmp_path):
    provider = Vertex()
    refusal = Refusal(400, "Unable to submit request because thinking_level MEDIUM is not supported by this model.")
    provider.reply = lambda body: refusal if "thinkingLevel" in str(body) else Answer("Hi.")
    async with deferring(tmp_path, provider) as test:
        body = {"model": "batch/big", "input": "Hello", "reasoning": {"effort": "medium"}, "parallel_tool_calls": False}
        reply = await test.client.post("/v1/responses", json=body | {"tools": [{"type": "function", "name": "now"}]})
        assert reply.headers["x-llmgate-left-out"] == "reasoning_effort, parallel_tool_calls"


async def test_each_way_that_an_answer_ends(tmp_path):
    def ending(reason, *parts):
        return {"candidates": [{"content": {"role": "model", "parts": list(parts) or None}, "finishReason": reason}]}

    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}, "text": None, "thoughtSignature": "c2ln"}
    cases = {
        "cut": (ending("MAX_TOKENS", {"text": "Hal", "functionCall": None}), ("Hal", "length")),
        "only thought": (ending("MAX_TOKENS"), ("", "length")),
        "unsafe": (ending("SAFETY"), ("", "content_filter")),
        "blocked": ({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, ("", "content_filter")),
        "drawn": (ending("STOP", image), ("", "stop")),
        "garbled call": (ending("MALFORMED_FUNCTION_CALL"), (502, "batch_failed")),
        "no candidate": ({"modelVersion": "gemini"}, (502, "batch_failed")),
        "malformed": ({"candidates": ["what"]}, (502, "batch_failed")),
    }

    def told(reply):
        if not reply.is_success:
            return said(reply)
        return said(reply), ChatCompletion.model_validate(reply.json()).choices[0].finish_reason

    provider = Vertex()
    provider.replies = {text: response for text, (response, _) in cases.items()}
    async with deferring(tmp_path, provider, window=60, max_calls=len(cases)) as test:
        replies = await asyncio.gather(*(ask(test, text) for text in cases))
    assert list(map(told, replies)) == [wanted for _, wanted in cases.values()]
    drawn = replies[4].json()["choices"][0]["message"]
    assert drawn["images"][0]["image_url"]["url"] == "data:image/png;base64,AAAA"
    assert drawn["extra_content"] == {"google": {"thought_signature": "c2ln"}}


async def test_what_gemini_cannot_take_is_refused_before_it_waits(tmp_path):
    cases = [
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "'custom'"),
        ({"reasoning_effort": "huge"}, "must be one of"),
        ({"messages": [*HELLO, {"role": "tool", "tool_call_id": "a", "content": "b"}]}, "must follow"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "a"}}]}]}, "'file' part"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "file:///a"}]}]}, "data URL"),
        ({"messages": [{"role": "user", "content": ""}]}, "some content"),
        ({"messages": [{"content": "No role."}]}, "not in the form"),
        ({"tools": "look"}, "not in the form"),
    ]
    async with deferring(tmp_path, provider := Vertex(), window=60) as test:
        for fields, words in cases:
            reply = await ask(test, **fields)
            assert (reply.status_code, words in reply.text) == (400, True), reply.text
        reply = await test.client.post("/v1/embeddings", json={"model": "batch/big", "input": "a"})
        assert (said(reply), provider.asked) == ((400, "unsupported_parameter"), {})
