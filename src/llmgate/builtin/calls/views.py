"""A call as the API shows it."""

import re
from operator import attrgetter
from typing import Any

from llmgate.builtin.calls.entries import Entry
from llmgate.builtin.calls.summary import summary_of
from llmgate.builtin.calls.timeline import timeline_of
from llmgate.builtin.calls.words import code_of, cost_of

# With no authenticator, the id of a stored response is all that it takes to read it.
_NOT_A_WORD = re.compile(r"/(?!(?:[a-z_]{1,20}|v\d)(?:/|$))[^/]+")


def in_brief(entry: Entry) -> dict[str, Any]:
    """For the caller who made it."""
    record = entry.record
    return {
        "id": record.id,
        "client_request_id": entry.client_request_id,
        "started": record.started,
        "duration": record.duration,
        "requested_model": record.requested_model,
        "outcome": entry.outcome,
        "status": None if entry.running else record.status,
        "usage": record.usage,
        "cost": cost_of(record),
        "summary": summary_of(entry),
    }


def listed(entry: Entry, *, for_admin: bool) -> dict[str, Any]:
    record = entry.record
    wait = max([record, *entry.waiting], key=attrgetter("waited"))
    return in_brief(entry) | {
        **{name: getattr(record, name) for name in ("stream", "caller", "team", "model", "backend")},
        **{name: getattr(wait, name) for name in ("waited", "waited_for")},
        "path": record.path if for_admin else _NOT_A_WORD.sub("/...", record.path),
        "code": code_of(record),
        "first_event": record.first_event,
        "trace_id": record.notes.get("trace_id"),
        "captured": "captured" in record.notes,
        "reason": record.attempts[-1].reason if record.attempts else "",
    }


def in_full(entry: Entry, *, for_admin: bool) -> dict[str, Any]:
    return listed(entry, for_admin=for_admin) | {"timeline": timeline_of(entry, for_admin=for_admin)}
