"""Writes the hub's request for one chat backend."""

from collections.abc import Mapping

from llmgate import ServerKind
from llmgate.builtin.translate.hub import REASONING, SIGNED, Hub
from llmgate.builtin.translate.terms import Terms
from llmgate.protocol import Json

_HINTS = ("parallel_tool_calls", "verbosity", "user", "safety_identifier", "prompt_cache_key", "service_tier")
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def write(hub: Hub, kind: ServerKind, terms: Terms, *, stream: bool) -> Json:
    request: Json = {}
    for name, value in hub.fields.items():
        if name not in (*_HINTS, *_SAMPLING) or terms.keeps(name, value=value):
            request[kind.renamed_fields.get(name, name)] = value
    effort = request.pop("reasoning_effort", None)
    if effort and terms.keeps("reasoning_effort", r"reasoning.effort|not support thinking|think value", effort):
        for name, value in kind.reasoning_fields(effort).items():
            request[name] = value | request[name] if isinstance(request.get(name), dict) else value
    if any(REASONING in message or SIGNED in message for message in request["messages"]):
        field = kind.reasoning_field if terms.keeps("messages.reasoning", rf"\b{kind.reasoning_field}\b") else None
        request["messages"] = [_with_reasoning(message, field) for message in request["messages"]]
    if kind.unsigned_call and any("tool_calls" in message for message in request["messages"]):
        request["messages"] = [_with_signature(message, kind.unsigned_call) for message in request["messages"]]
    if hub.continues:
        request |= kind.continuation_fields or {}
    if stream:
        asks = terms.allows("stream_options", "stream_options|include_usage")
        request |= {"stream": True} | ({"stream_options": {"include_usage": True}} if asks else {})
    return request


def _with_reasoning(message: Json, field: str | None) -> Json:
    own = {name: value for name, value in message.items() if name not in (REASONING, SIGNED)}
    return own | {field: message[REASONING]} if field and REASONING in message else own


def _with_signature(message: Json, stand_in: Mapping[str, object]) -> Json:
    first, *others = message.get("tool_calls") or [None]
    return message | {"tool_calls": [{**stand_in, **first}, *others]} if first else message
