"""A client may lower a call's priority, here and at the server, but never raise it above its caller's."""

import re

from llmgate import Backend, Call, invalid
from llmgate.builtin.slots.waiter import BACKGROUND

HEADER = "x-llmgate-priority"
FIELD = "priority"
_FURTHEST_DOWN = 20  # Each priority that is waiting costs a list at every backend.
_NOTE = "slots.priority"


def priority_of(call: Call) -> float:
    claim = call.claim
    priority = BACKGROUND if claim.background else call.caller.priority if claim.priority is None else claim.priority
    if (asked := call.headers.get(HEADER)) is None:
        return priority
    if asked.strip().lower() == "background":
        return BACKGROUND
    if not re.fullmatch(r"\s*[-+]?\d{1,9}\s*", asked, re.ASCII):
        raise invalid(f"{HEADER} must be a whole number, or `background`.")
    return max(min(priority, int(asked)), priority - _FURTHEST_DOWN)


def note_clients_field(call: Call) -> None:
    """So that a value which a plugin sets later can be told from the client's, and left alone."""
    call.shared[_NOTE] = call.get(FIELD)


def with_allowed_field(call: Call, backend: Backend) -> Call:
    if (asked := call.shared.get(_NOTE)) is None or call.get(FIELD) != asked:
        return call
    allowed = backend.server_kind.allowed_priority(asked, call.caller.priority)
    if allowed is None:
        return call.without(FIELD)
    return call if allowed == asked else call.with_fields(**{FIELD: allowed})
