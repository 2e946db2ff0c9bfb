"""Where a request names something that a backend has stored, and where an answer names something new."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from llmgate import Call

_COLLECTION = re.compile(
    r"(?:/v1)?/(?:responses|conversations|files|uploads|vector_stores|containers|(?:messages/)?batches|videos"
    r"|threads|assistants|chat/completions)(?:/(?!(?:input_tokens|compact)$)([^/]+)(?:/.*)?)?",
    re.IGNORECASE,
)
_ID_FIELDS = frozenset({"file_id", "file_ids", "input_file_id", "vector_store_ids", "container", "container_id"})
# Only these lead to a reference. A tool's schema or arguments may have the same names for its own purposes.
_HOLDERS = frozenset(
    {"messages", "content", "output", "file", "source", "tools", "container", "input_image_mask", "attachments"}
    | {"items", "images", "mask", "prompt", "tool_resources", "file_search", "code_interpreter"}
)
_MADE = ("file_id", "container_id", "output_file_id", "error_file_id")
_ANSWERS = frozenset({"", "response", "output", "data", "item"})
# Not a tool call's arguments or the metadata, where a caller could have any id written.
_MAY_HAVE_MADE = _ANSWERS | {"message", "delta", "content", "content_block", "annotations", "container", "file"}
_MAY_NAME_A_FILE = re.compile(rb'file_id|vector_store_id|"container|\\u00[5-7]')


class Reference(NamedTuple):
    field: str
    id: object


class Path(NamedTuple):
    """Of a stored object, or of their list if `id` is None."""

    id: str | None


def stored_at(call: Call) -> Path | None:
    found = None if call.route.gated else _COLLECTION.fullmatch(call.path)
    return Path(found[1]) if found else None


def of_history(call: Call) -> Iterator[Reference]:
    """Earlier turns, which any server with a store may hold."""
    for field in ("previous_response_id", "conversation"):
        if (value := call.get(field)) is not None:
            yield Reference(field, value.get("id") if isinstance(value, dict) else value)
    for field in ("input", "items"):
        items = call.get(field) if (view := call.body.view(field)) is not None and view[0] == ord("[") else ()
        for item in items:
            if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}):
                yield Reference(field, item.get("id"))


def of_files(call: Call) -> Iterator[Reference]:
    """Files, vector stores and containers, which only hosted APIs have."""
    if call.body.raw.lstrip()[:1] == b"{" and _MAY_NAME_A_FILE.search(call.body.raw):
        for field in sorted({*_ID_FIELDS, *_HOLDERS, "input"}):
            if field in call.body:
                yield from (Reference(field, name) for name in _ids(field, call.get(field)))


def may_make(call: Call) -> bool:
    """Whether a hosted API may store something for a call that is not on Responses."""
    return call.get("store") is True or b"code_execution" in call.body.raw


def made_by(value: Any, *, stored: bool, under: str = "") -> Iterator[str]:
    """The ids in a plain answer or an event. Files and containers outlive an answer that is not `stored`."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            own = ("id",) if under in ("container", "file") or (stored and under in _ANSWERS) else ()
            yield from (name for field in (*own, *_MADE) if isinstance(name := item.get(field), str))
            for field in _MAY_HAVE_MADE.intersection(item):
                yield from made_by(item[field], stored=stored, under=field)


def _ids(field: str, value: Any) -> Iterator[str]:
    if isinstance(value, str) and field in _ID_FIELDS:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _ids(field, item)
    elif isinstance(value, dict):
        if field == "container" and isinstance(value.get("id"), str):
            yield value["id"]
        for key in (_ID_FIELDS | _HOLDERS).intersection(value):
            yield from _ids(key, value[key])
