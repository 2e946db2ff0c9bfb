"""One conversation in each of the four dialects, and each dialect's own SDK to read the answer."""

import contextlib
import json
from types import SimpleNamespace

import anthropic
import ollama
import openai

from tests.support import anthropic_client, openai_client

PATHS = {
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
    "ollama": "/api/chat",
}
ERRORS = (openai.APIError, anthropic.APIError, ollama.ResponseError)


def request(dialect, text="Hello", **fields):
    said = {"input": text} if dialect == "responses" else {"messages": [{"role": "user", "content": text}]}
    return {"model": "sim", "stream": False, **said, **({"max_tokens": 100} if dialect == "messages" else {}), **fields}


def with_tool_turn(dialect, system, user, arguments, result):
    """A request whose history has a tool call and its result."""
    asked, text = {"role": "user", "content": user}, json.dumps(arguments)
    if dialect == "messages":
        use = {"type": "tool_use", "id": "c1", "name": "f", "input": arguments}
        done = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": result}]}
        history = [asked, {"role": "assistant", "content": [use]}, {"role": "user", "content": [done]}]
        return request(dialect, system=[{"type": "text", "text": system}], messages=history)
    if dialect == "responses":
        use = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": text}
        done = {"type": "function_call_output", "call_id": "c1", "output": result}
        return request(dialect, instructions=system, input=[asked, use, done])
    use = {
        "id": "c1",
        "type": "function",
        "function": {"name": "f", "arguments": text if dialect == "chat" else arguments},
    }
    history = [
        asked,
        {"role": "assistant", "tool_calls": [use]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]
    return request(dialect, messages=[{"role": "system", "content": system}, *history])


async def ask(url, dialect, *, stream, key="none", cap=100, seen=None):
    """The answer's `text`, `calls` and `tokens`, as the SDK's helper adds them up. `seen` gathers streamed text."""
    hello, seen = [{"role": "user", "content": "Hello"}], [] if seen is None else seen
    read = {"chat": _chat, "messages": _messages, "responses": _responses, "ollama": _ollama}[dialect]
    text, calls, tokens = await read(url, key, hello, stream, cap, seen)
    assert not stream or "".join(seen) == text
    return SimpleNamespace(text=text, calls=calls, tokens=tokens)


async def _chat(url, key, hello, stream, cap, seen):
    async with openai_client(url, key) as sdk:
        fields = {"model": "sim", "messages": hello, "max_tokens": cap}
        if stream:
            async with sdk.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
                async for event in events:
                    seen += [event.delta] if event.type == "content.delta" else []
                final = events.current_completion_snapshot
        else:
            final = await sdk.chat.completions.create(**fields)
    message = final.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return message.content or "", calls, final.usage.completion_tokens


async def _messages(url, key, hello, stream, cap, seen):
    async with anthropic_client(url, key) as sdk:
        fields = {"model": "sim", "messages": hello, "max_tokens": cap}
        if stream:
            async with sdk.messages.stream(**fields) as events:
                async for text in events.text_stream:
                    seen.append(text)
                final = await events.get_final_message()
        else:
            final = await sdk.messages.create(**fields)
    calls = [(block.name, block.input) for block in final.content if block.type == "tool_use"]
    return "".join(block.text for block in final.content if block.type == "text"), calls, final.usage.output_tokens


async def _responses(url, key, hello, stream, cap, seen):
    async with openai_client(url, key) as sdk:
        fields, events = {"model": "sim", "input": hello, "max_output_tokens": cap}, []
        if stream:
            async with sdk.responses.stream(**fields) as helper:
                async for event in helper:
                    events.append(event)
                    seen += [event.delta] if event.type == "response.output_text.delta" else []
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert len({event.response.id for event in events if hasattr(event, "response")}) == 1
        final = events[-1].response if stream else await sdk.responses.create(**fields)
    calls = [(item.name, json.loads(item.arguments)) for item in final.output if item.type == "function_call"]
    assert not stream or [json.loads(e.delta) for e in events if "arguments.delta" in e.type] == [c[1] for c in calls]
    assert all(event.text == final.output_text for event in events if event.type == "response.output_text.done")
    return final.output_text, calls, final.usage.output_tokens


async def _ollama(url, key, hello, stream, cap, seen):
    client, lines = ollama.AsyncClient(url, headers={"x-api-key": key}, trust_env=False), []
    async with contextlib.aclosing(client._client):
        answer = await client.chat("sim", hello, stream=stream, options={"num_predict": cap})
        async for line in answer if stream else _one(answer):
            lines.append(line)
            seen.append(line.message.content or "")
    calls = [(call.function.name, call.function.arguments) for line in lines for call in line.message.tool_calls or ()]
    return "".join(seen), calls, lines[-1].eval_count


async def _one(value):
    yield value
