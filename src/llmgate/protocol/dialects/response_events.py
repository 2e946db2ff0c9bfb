"""A whole answer of the Responses API, as the stream that would have built it."""

from collections.abc import Iterator
from typing import Any

from llmgate.protocol.events import Event

Fields = dict[str, Any]
Steps = Iterator[tuple[str, Fields]]

# For each type of item or part that has deltas: the name of its events, and the field that they fill.
_STREAMED = {
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def response_events(response: Fields) -> Iterator[Event]:
    for number, (step, fields) in enumerate(_steps(response)):
        yield Event.sse({"type": f"response.{step}", "sequence_number": number, **fields}, f"response.{step}")


def _steps(response: Fields) -> Steps:
    opening: Fields = {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    yield "created", opening
    yield "in_progress", opening
    for index, item in enumerate(response.get("output") or ()):
        yield from _item(item, index)
    yield "incomplete" if response.get("status") == "incomplete" else "completed", {"response": response}


def _item(item: Fields, index: int) -> Steps:
    place, is_message = {"item_id": item.get("id", ""), "output_index": index}, item.get("type") == "message"
    begun = item | {"content": [], "status": "in_progress"} if is_message else _empty(item)
    yield "output_item.added", {"output_index": index, "item": begun}
    for position, part in enumerate(item.get("content") or () if is_message else ()):
        within = place | {"content_index": position}
        yield "content_part.added", within | {"part": _empty(part)}
        yield from _deltas(part, within | {"logprobs": part.get("logprobs") or []})
        yield "content_part.done", within | {"part": part}
    yield from _deltas(item, place | {"name": item.get("name")})
    yield "output_item.done", {"output_index": index, "item": item}


def _empty(whole: Fields) -> Fields:
    return whole | {_STREAMED[whole["type"]][1]: ""} if whole.get("type") in _STREAMED else whole


def _deltas(whole: Fields, place: Fields) -> Steps:
    if whole.get("type") in _STREAMED:
        name, field = _STREAMED[whole["type"]]
        yield f"{name}.delta", place | {"delta": whole.get(field, "")}
        yield f"{name}.done", place | {field: whole.get(field, "")}
