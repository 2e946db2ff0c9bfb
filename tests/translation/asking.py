"""Makes requests in each dialect."""

import pytest

from llmgate.testing import until
from tests.support import HELLO
from tests.translation import hearing
from tests.translation.backends import PNG, SCHEMA

_CLIENTS = {
    "messages": ("/v1/messages", {"messages": HELLO, "max_tokens": 4096}, hearing.of_messages),
    "responses": ("/v1/responses", {"input": "Hello"}, hearing.of_responses),
    "chat": ("/v1/chat/completions", {"messages": HELLO}, hearing.of_chat),
    "ollama": ("/api/chat", {"messages": HELLO}, hearing.of_ollama),
    "generate": ("/api/generate", {"prompt": "Hello"}, hearing.of_ollama),
}
WAYS = [(client, "chat") for client in ("messages", "responses", "ollama")]
WAYS += [(client, "anthropic") for client in ("chat", "responses", "ollama")]
GENERATE_WAYS = [("generate", "chat"), ("generate", "anthropic")]
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}

every_way = pytest.mark.parametrize(("client", "backend"), WAYS)
both_agents = pytest.mark.parametrize("client", ["messages", "responses"])
plain_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


def request(client, streamed=False, **fields):
    path, usual, _ = _CLIENTS[client]
    usage = {"stream_options": {"include_usage": True}} if streamed and client == "chat" else {}
    return path, {"model": "sim", "stream": streamed} | usual | usage | fields


async def send(test, path, body):
    """Returns once the call has its record."""
    before = len(test.records)
    reply = await test.client.post(path, json=body)
    await until(lambda: len(test.records) > before)
    return reply


async def post(test, client, streamed=False, **fields):
    return await send(test, *request(client, streamed, **fields))


async def ask(test, client, streamed=False, **fields):
    reply = await post(test, client, streamed, **fields)
    assert reply.status_code == 200, reply.text
    return _CLIENTS[client][2](reply, streamed)


def complaint(reply):
    error = reply.json()["error"]
    return error if isinstance(error, str) else error["message"]


def tools(client, *names):
    if client == "messages":
        return [{"name": name, "description": "A tool.", "input_schema": SCHEMA} for name in names]
    functions = [{"name": name, "description": "A tool.", "parameters": SCHEMA} for name in names]
    return [{"type": "function"} | (f if client == "responses" else {"function": f}) for f in functions]


def history(client, items):
    return {"input" if client == "responses" else "messages": items}


def user(content):
    return {"role": "user", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def returned(client, heard):
    """The answer, as a client puts it in its next request."""
    if client == "responses":
        return heard.whole["output"]
    if client == "messages":
        return [{"role": "assistant", "content": heard.whole["content"]}]
    return [heard.whole["choices"][0]["message"] if client == "chat" else heard.whole["message"]]


def results(client, *pairs):
    """Each pair is a call's id and its result."""
    if client == "messages":
        return [user([{"type": "tool_result", "tool_use_id": call_id, "content": said} for call_id, said in pairs])]
    if client == "responses":
        return [{"type": "function_call_output", "call_id": call_id, "output": said} for call_id, said in pairs]
    return [{"role": "tool", "tool_call_id": call_id, "content": said} for call_id, said in pairs]


def called(client, *ids, name="look"):
    """An assistant's turn that makes one call for each id."""
    if client == "messages":
        blocks = [{"type": "tool_use", "id": call_id, "name": name, "input": {}} for call_id in ids]
        return [{"role": "assistant", "content": blocks}]
    if client == "responses":
        return [{"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"} for call_id in ids]
    function = {"name": name, "arguments": "{}" if client == "chat" else {}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}]


def with_schema(client, schema=SCHEMA):
    return {
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        "responses": {"text": {"format": {"type": "json_schema", "name": "place", "schema": schema}}},
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}},
    }.get(client, {"format": schema})


def with_effort(client, effort="high"):
    return {
        "messages": {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}},
        "responses": {"reasoning": {"effort": effort}},
        "chat": {"reasoning_effort": effort},
    }.get(client, {"think": effort})


def with_temperature(client, temperature):
    return {"options": {"temperature": temperature}} if client == "ollama" else {"temperature": temperature}
