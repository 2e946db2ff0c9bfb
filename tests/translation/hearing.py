"""Reads an answer in each dialect. Every object must fit the SDK's own type strictly, and events must be in order."""

import json
import re
from dataclasses import dataclass, field
from typing import get_args

import anthropic.types
import ollama
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import events_of


@dataclass
class Heard:
    """Two are equal if they say the same, whatever their ids and chunks."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """The name and the arguments of each call that the client may run."""
    finish: str | None = None
    tokens: tuple | None = None
    error: str | None = None
    ids: list = field(default_factory=list, compare=False)
    whole: dict | None = field(default=None, compare=False, repr=False)
    """The answer, or what its events add up to."""
    events: list = field(default_factory=list, compare=False, repr=False)

    @property
    def steps(self):
        return [event["type"] for event in self.events]


def valid(model, data):
    """The SDKs build their objects without checking them, so a client of theirs would not notice."""
    model.model_validate_json(json.dumps(data), strict=True)
    return data


def _by_type(union):
    return {get_args(model.model_fields["type"].annotation)[0]: model for model in get_args(get_args(union)[0])}


_MESSAGE_EVENTS = _by_type(anthropic.types.RawMessageStreamEvent) | {"error": anthropic.types.ErrorResponse}
_RESPONSE_EVENTS = _by_type(ResponseStreamEvent)
_FINISHES = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "refusal": "content_filter"}
_FINISHES |= {"max_tokens": "length", "max_output_tokens": "length", "content_filter": "content_filter"}


def _named_events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    events = [event for event in events_of(reply.content) if event.json()]
    assert [event.name for event in events] == [event.json()["type"] for event in events]
    return [event.json() for event in events]


def _object(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def _add_call(heard, call_id, name, arguments):
    if arguments is None:
        assert heard.finish in ("length", "content_filter"), "only a cut answer may have half a call"
    else:
        assert call_id and call_id not in heard.ids
        heard.calls.append((name, arguments))
        heard.ids.append(call_id)


def of_messages(reply, streamed):
    events = [valid(_MESSAGE_EVENTS[event["type"]], event) for event in _named_events(reply)] if streamed else []
    if events and events[-1]["type"] == "error":
        assert not {"message_delta", "message_stop"} & {event["type"] for event in events}
        return Heard(error=events[-1]["error"]["message"], events=events)
    message = _built_message(events) if streamed else valid(anthropic.types.Message, reply.json())
    usage = message["usage"]
    prompt = sum(usage.get(f"{kind}input_tokens") or 0 for kind in ("", "cache_read_", "cache_creation_"))
    heard = Heard(finish=_FINISHES[message["stop_reason"]], tokens=(prompt, usage["output_tokens"]))
    for block in message["content"]:
        heard.text += block.get("text", "")
        heard.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            assert re.fullmatch(r"[A-Za-z0-9_-]+", block["id"])
            _add_call(heard, block["id"], block["name"], block["input"])
    heard.whole, heard.events = message, events
    return heard


def _built_message(events):
    first, *middle, ending, last = events
    assert [first["type"], ending["type"], last["type"]] == ["message_start", "message_delta", "message_stop"]
    blocks, block = [], None
    for event in middle:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, arguments = dict(event["content_block"]), ""
            assert not any(block.get(name) for name in ("text", "thinking", "input"))
        elif event["type"] == "content_block_stop":
            blocks.append(block | {"input": _object(arguments)} if "input" in block else block)
            block = None
        elif block["type"] == "tool_use":
            arguments += event["delta"]["partial_json"]
        else:
            name = event["delta"]["type"].removesuffix("_delta")
            block[name] += event["delta"][name]
    assert block is None
    usage = first["message"]["usage"] | ending["usage"]
    return first["message"] | ending["delta"] | {"content": blocks, "usage": usage}


def of_responses(reply, streamed):
    events = _named_events(reply) if streamed else []
    for event in events:
        # Codex needs this code, and the SDK's list of codes lacks it.
        checked = json.dumps(event).replace('"context_length_exceeded"', '"invalid_prompt"')
        valid(_RESPONSE_EVENTS[event["type"]], json.loads(checked) if event["type"] == "response.failed" else event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == streamed
    response = events[-1]["response"] if streamed else valid(Response, reply.json())
    if response["status"] == "failed":
        assert not {"response.completed", "response.incomplete"} & {event["type"] for event in events}
        return Heard(error=response["error"]["message"], whole=response, events=events)
    if streamed:
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}")
        done = _built_items([event for event in events if "response" not in event])
        assert [item for item in done if item.get("status") != "incomplete"] == response["output"]
    tokens = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
    heard = Heard(tokens=tokens, whole=response, events=events)
    for item in response["output"]:
        heard.text += "".join(part["text"] for part in item["content"]) if item["type"] == "message" else ""
        heard.reasoning += "".join(part["text"] for part in item.get("summary", ()))
        if "call_id" in item:
            given = item.get("arguments", item.get("input"))
            arguments = json.loads(given) if item["type"] == "function_call" else given
            _add_call(heard, item["call_id"], item.get("name", item["type"]), arguments)
    cut = response["status"] == "incomplete" and _FINISHES[response["incomplete_details"]["reason"]]
    heard.finish = cut or ("tool_calls" if heard.calls else "stop")
    return heard


_ITEM_STEPS = {
    "message": "content_part.added (output_text.delta )*output_text.done content_part.done ",
    "reasoning": "(reasoning_summary_part.added (reasoning_summary_text.delta )*"
    "reasoning_summary_text.done reasoning_summary_part.done )?",
    "function_call": "(function_call_arguments.delta )*function_call_arguments.done ",
    "custom_tool_call": "(custom_tool_call_input.delta )*custom_tool_call_input.done ",
}


def _built_items(events):
    items = []
    while events:
        end = next(n for n, event in enumerate(events) if event["type"] == "response.output_item.done")
        (added, *inner, done), events = events[: end + 1], events[end + 1 :]
        item = done["item"]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert {event["output_index"] for event in (added, *inner, done)} == {len(items)}
        assert {event["item_id"] for event in inner} <= {item["id"]}
        steps = "".join(event["type"].removeprefix("response.") + " " for event in inner)
        cut = item["type"] == "function_call" and item["status"] == "incomplete"
        assert re.fullmatch("(function_call_arguments.delta )*" if cut else _ITEM_STEPS.get(item["type"], ""), steps)
        if inner:
            parts = item.get("content") or item.get("summary") or [item]
            wholes = [holder[name] for holder in (*parts, *inner) for name in _STREAMED if name in holder]
            assert set(wholes) == {"".join(event.get("delta", "") for event in inner)}
        items.append(item)
    return items


_STREAMED = ("text", "arguments", "input")


def of_chat(reply, streamed):
    if not streamed:
        whole, chunks = valid(ChatCompletion, reply.json()), []
    else:
        chunks = [event.json() for event in events_of(reply.content) if event.json()]
        if "error" in chunks[-1]:
            assert not any(valid(ChatCompletionChunk, chunk)["choices"][0]["finish_reason"] for chunk in chunks[:-1])
            return Heard(error=valid(ErrorObject, chunks[-1]["error"])["message"], events=chunks)
        assert reply.content.endswith(b"data: [DONE]\n\n")
        whole = _built_completion([valid(ChatCompletionChunk, chunk) for chunk in chunks])
    [choice], usage = whole["choices"], whole["usage"]
    message, tokens = choice["message"], (usage["prompt_tokens"], usage["completion_tokens"])
    heard = Heard(message["content"] or "", message.get("reasoning_content", ""), [], choice["finish_reason"], tokens)
    for call in message.get("tool_calls", ()):
        _add_call(heard, call["id"], call["function"]["name"], _object(call["function"]["arguments"]))
    heard.whole, heard.events = whole, chunks
    return heard


def _built_completion(chunks):
    assert len({chunk["id"] for chunk in chunks}) == 1 and chunks[-1]["choices"] == []
    choices = [chunk["choices"][0] for chunk in chunks[:-1]]
    assert choices[0]["delta"]["role"] == "assistant"
    assert [bool(choice["finish_reason"]) for choice in choices] == [False] * (len(choices) - 1) + [True]
    deltas, calls = [choice["delta"] for choice in choices], []
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        if piece["index"] == len(calls):
            calls.append({"id": piece["id"], "type": piece["type"], "function": dict(piece["function"])})
        else:
            assert "id" not in piece and "name" not in piece["function"]  # The SDK would join them.
            calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
    texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("content", "reasoning_content")}
    message = {"role": "assistant"} | texts | ({"tool_calls": calls} if calls else {})
    choice = {"message": message, "finish_reason": choices[-1]["finish_reason"]}
    return {"choices": [choice], "usage": chunks[-1]["usage"]}


def of_ollama(reply, streamed):
    assert reply.headers["content-type"].startswith("application/x-ndjson" if streamed else "application/json")
    lines = [json.loads(line) for line in reply.content.splitlines()]
    model = ollama.ChatResponse if reply.url.path == "/api/chat" else ollama.GenerateResponse
    assert not any(valid(model, line)["done"] for line in lines[:-1])
    if "error" in (last := lines[-1]):
        return Heard(error=last["error"], events=lines)
    assert valid(model, last)["done"] and (streamed or len(lines) == 1)
    heard, calls = Heard(tokens=(last["prompt_eval_count"], last["eval_count"]), events=lines), []
    for said in (line.get("message", line) for line in lines):
        heard.text += said["content" if model is ollama.ChatResponse else "response"]
        heard.reasoning += said.get("thinking", "")
        calls += said.get("tool_calls", ())
    for call in calls:
        _add_call(heard, call["id"], call["function"]["name"], call["function"]["arguments"])
    assert last["done_reason"] != "tool_calls"
    heard.finish = "tool_calls" if calls and last["done_reason"] == "stop" else last["done_reason"]
    message = {"role": "assistant", "content": heard.text, "thinking": heard.reasoning, "tool_calls": calls}
    heard.whole = last | {"message": message}
    return heard
