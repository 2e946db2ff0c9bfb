"""Puts the earlier turns that a request names into its `input`, and lists a response's input."""

import hashlib
from urllib.parse import parse_qsl

from msgspec import Struct

from llmgate import Call, GatewayError, invalid
from llmgate.builtin.responses.store import Store
from llmgate.protocol import Body, Json, encode

PREVIOUS = "previous_response_id"
UNFINISHED = ("queued", "in_progress")
_MOST_REFERENCES = 10_000


class Turn(Struct, frozen=True):
    """A request as it was before other plugins rewrote it. They rewrite the history again on each turn."""

    sent: Body
    whole: Body | None
    """With the history in its `input`. None if a backend holds part of that."""

    def items(self) -> list[Json] | None:
        listed = None if self.whole is None else _listed(self.whole.get("input"))
        return listed and [item for item in listed if item.get("type") != "compaction_trigger"]


async def with_history(call: Call, store: Store) -> tuple[Call, Turn]:
    sent, previous, items = call.body, call.get(PREVIOUS), _listed(call.get("input"))
    if items is None:  # Whoever reads it next can say what is malformed.
        return call, Turn(sent, None)
    references = [str(item.get("id")) for item in items if _is_reference(item)]
    found = await store.items(references[:_MOST_REFERENCES]) if references else {}
    sizes, limit = {name: len(encode(item)) for name, item in found.items()}, call.gateway.limits.body_bytes
    if sum(sizes.get(name, 0) for name in references) > limit:
        raise _too_large(limit)
    items = [found.get(str(item.get("id")), item) if _is_reference(item) else item for item in items]
    if earlier := isinstance(previous, str) and await _earlier_turns(previous, store):
        call, items = call.without(PREVIOUS), earlier + items
    if earlier or found:
        call = call.with_fields(input=items)
        if len(call.body.raw) > limit:
            raise _too_large(limit)
        call.client.hold(len(call.body.raw))
    known = found.keys() >= set(references) and not (call.get(PREVIOUS) or call.get("conversation"))
    return call, Turn(sent, call.body if known else None)


def input_page(response_id: str, items: list[Json], query: bytes) -> Json:
    asked = dict(parse_qsl(query.decode("latin-1")))
    limit, order = asked.get("limit", "20"), asked.get("order", "desc")
    if not (limit.isascii() and limit.isdecimal() and len(limit) < 4 and 1 <= int(limit) <= 100):
        raise invalid("`limit` must be from 1 to 100.", "limit")
    if order not in ("asc", "desc"):
        raise invalid("`order` must be `asc` or `desc`.", "order")
    seed = hashlib.sha256(response_id.encode()).hexdigest()[:24]
    # A client asks for the next page by an id, so one that repeats gets another.
    first = {str(item.get("id")): number for number, item in reversed(list(enumerate(items)))}
    unique = [
        item if first[str(item.get("id"))] == number else item | {"id": None} for number, item in enumerate(items)
    ]
    listed = [_shown(item, f"{seed}{number:x}") for number, item in enumerate(unique)][:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in listed]
    if "after" in asked and asked["after"] not in ids:
        raise invalid("`after` is not the id of an item of this response.", "after")
    start = ids.index(asked["after"]) + 1 if "after" in asked else 0
    page = listed[start : start + int(limit)]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return {"object": "list", "data": page, "has_more": start + len(page) < len(listed)} | ends


async def _earlier_turns(previous: str, store: Store) -> list[Json] | None:
    """None if it is not held here. A backend may have it."""
    if (stored := await store.get(previous)) is None:
        return None
    if stored.response is None or stored.input is None or stored.response.get("status") in ("failed", "cancelled"):
        message = f"Previous response with id {previous!r} not found. Send the whole conversation in `input`."
        raise invalid(message, PREVIOUS, code="previous_response_not_found")
    if stored.response.get("status") in UNFINISHED:
        raise invalid(f"The response {previous!r} has not finished.", PREVIOUS)
    output: list[Json] = stored.response["output"]
    return output if any(item.get("type") == "compaction" for item in output) else [*stored.input, *output]


def _too_large(limit: int) -> GatewayError:
    message = f"With its earlier turns, the body is larger than {limit} bytes (limits.body_bytes)."
    return GatewayError(413, message, code="limit_exceeded")


def _listed(value: object) -> list[Json] | None:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    items = [] if value is None else value
    return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else None


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}


def _shown(item: Json, number: str) -> Json:
    """A request may leave out what a listed item must have."""
    if "role" not in item or "content" not in item:
        return {"status": "completed"} | item | {"id": item.get("id") or f"item_{number}"}
    said = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
    parts = [said | {"text": item["content"]}] if isinstance(item["content"], str) else item["content"] or []
    usual = {"output_text": said, "input_image": {"detail": "auto"}}
    content = [usual.get(str(part.get("type")), {}) | part if isinstance(part, dict) else part for part in parts]
    return (
        {"type": "message", "status": "completed"}
        | item
        | {"id": item.get("id") or f"msg_{number}", "content": content}
    )
