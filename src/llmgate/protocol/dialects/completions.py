"""Turns an OpenAI completion into a stream, and a stream back into a completion."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from llmgate.protocol.events import DONE, Event
from llmgate.record import Usage

_SAID_ONCE = frozenset({"role", "id", "type"})


def choices_of(answer: dict[str, Any]) -> list[dict[str, Any]]:
    """A completion's or a chunk's choices, less any that are malformed."""
    listed = answer.get("choices")
    return [
        choice
        for choice in (listed if isinstance(listed, list) else ())
        if isinstance(choice, dict)
        and type(choice.get("index", 0)) is int
        and isinstance(choice.get("message", {}), dict)
        and isinstance(choice.get("delta") or {}, dict)
    ]


def completion_events(completion: dict[str, Any], *, include_usage: bool = False) -> Iterator[Event]:
    """A well-formed stream that says what a plain chat or text completion says."""
    head = {key: value for key, value in completion.items() if key not in ("choices", "usage")}
    for position, choice in enumerate(choices_of(completion)):
        choice = {"index": position} | choice
        if "message" in choice:
            head["object"] = "chat.completion.chunk"
            delta = {"role": "assistant"} | choice.pop("message")
            if delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(delta["tool_calls"])]
            first = {"index": choice["index"], "delta": delta, "logprobs": choice.pop("logprobs", None)}
            yield Event.sse(head | {"choices": [first | {"finish_reason": None}]})
            choice["delta"] = {}
        yield Event.sse(head | {"choices": [choice]})
    if include_usage and completion.get("usage"):
        yield Event.sse(head | {"choices": [], "usage": completion["usage"]})
    yield DONE


def assemble_completion(events: Iterable[Event]) -> dict[str, Any]:
    """The plain completion that a stream of chat or text chunks adds up to."""
    completion: dict[str, Any] = {}
    choices: dict[int, dict[str, Any]] = {}
    for chunk in filter(None, (event.json() for event in events)):
        completion |= {key: value for key, value in chunk.items() if value is not None}
        for piece in choices_of(chunk):
            index = piece.get("index", 0)
            _add_to_choice(choices.setdefault(index, {"index": index, "logprobs": None, "finish_reason": None}), piece)
    if completion.get("object") == "chat.completion.chunk":
        completion["object"] = "chat.completion"
    for choice in choices.values():
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["index"]
    return completion | {"choices": [choices[index] for index in sorted(choices)]}


def usage_object(usage: Usage, reported: Iterable[object] = ()) -> dict[str, Any]:
    """Token counts as OpenAI's completions spell them. Whatever else the `reported` usages count is added up."""
    total: dict[str, Any] = {}
    for one in reported:
        _add_up(total, one if isinstance(one, dict) else {})
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    total |= {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    total["prompt_tokens_details"] = _details(total, "prompt") | {"cached_tokens": usage.cached_tokens}
    if reasoning := usage.reasoning_tokens:
        total["completion_tokens_details"] = _details(total, "completion") | {"reasoning_tokens": reasoning}
    return total | {"estimated": True} if usage.estimated else total


def _details(usage: dict[str, Any], side: str) -> dict[str, Any]:
    return details if isinstance(details := usage.get(f"{side}_tokens_details"), dict) else {}


def _add_up(total: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if total.get(key) is None:
            total[key] = copy.deepcopy(value)
        elif isinstance(value, dict) and isinstance(total[key], dict):
            _add_up(total[key], value)
        elif type(value) in (int, float) and type(total[key]) in (int, float):
            total[key] += value


def _add_to_choice(choice: dict[str, Any], piece: dict[str, Any]) -> None:
    choice |= {key: value for key, value in piece.items() if value and key not in ("text", "logprobs", "delta")}
    _append(choice, {key: piece[key] for key in ("text", "logprobs") if key in piece})
    if isinstance(piece.get("delta"), dict):
        delta = dict(piece["delta"])
        message = choice.setdefault("message", {"role": "assistant", "content": None})
        for call in delta.pop("tool_calls", None) or ():
            add_tool_call(message.setdefault("tool_calls", []), {"index": 0} | call)
        _append(message, delta)


def add_tool_call(calls: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    # Some servers put every call at index 0, so a new id starts a new call.
    for call in reversed(calls):
        if call["index"] == piece["index"] and (piece.get("id") or call.get("id")) == call.get("id", piece.get("id")):
            _append(call, piece)
            return
    calls.append({})
    _append(calls[-1], piece)


def _append(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for key, value in piece.items():
        if isinstance(value, dict) and isinstance(whole.get(key), dict | None):
            whole[key] = whole.get(key) or {}
            _append(whole[key], value)
        elif whole.get(key) is None:
            if value is not None:
                whole[key] = value
        elif key not in _SAID_ONCE and isinstance(value, str | list) and isinstance(whole[key], type(value)):
            whole[key] += value
