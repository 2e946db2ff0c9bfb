"""Where a request names something that a backend has stored, and where an answer names something new."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from llmgate import Call
from llmgate.protocol import Json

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


def made_by(data: Json) -> Iterator[str]:
    """The ids in a plain answer or an event: its own, its items', and those of files and containers that it made."""
    whole = data["response"] if isinstance(data.get("response"), dict) else data
    parts = (whole.get("output"), whole.get("data"), [data.get("item"), whole])
    for item in (item for part in parts if isinstance(part, list) for item in part if isinstance(item, dict)):
        named = (item.get(name) for name in ("id", "container_id", "output_file_id", "error_file_id"))
        yield from (name for name in named if isinstance(name, str))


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
