"""Which of its backends a ticket will take, and from when."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from llmgate import Backend, Group, NoBackendError
from llmgate.builtin.slots.ticket import BACKGROUND, Policy, Ticket


def offers(ticket: Ticket, policy: Policy) -> Iterator[tuple[Backend, float]]:
    """Each acceptable backend in the order to try them, with how long the ticket must have waited to take it.

    It holds out only for backends that are ranked higher, which is how a router's order outranks a saving.
    """
    own = [backend for backend in ticket.backends if backend.overflow_after is None] or ticket.backends
    overflow = [] if len(own) == len(ticket.backends) else [b for b in ticket.backends if b not in own]
    if (group := ticket.claim.group) is not None:
        spread = _least_taken(group, [*own, *overflow] if group.strict else own, retry=bool(ticket.claim.avoid))
        overflow = [backend for backend in overflow if backend in spread or not group.strict]
        own = [backend for backend in own if backend in spread]
    savings, best = ticket.claim.savings, 0.0
    longest = policy.longest_patience
    for backend in overflow:
        longest = min(longest, backend.overflow_after or 0)
    for backend in own:
        saving = savings.get(backend.name, 0.0)
        best = max(best, saving)
        yield backend, min(policy.patience * (best - saving), longest)
    if ticket.level != BACKGROUND or not own:
        for backend in overflow:
            yield backend, backend.overflow_after or 0


def names(backend: Backend) -> set[str]:
    return {backend.name, *backend.members}


def _least_taken(group: Group, backends: Sequence[Backend], *, retry: bool) -> list[Backend]:
    if not group.among:
        if group.strict and len(backends) < group.size:
            message = f"The call needs {group.size} different backends, and {len(backends)} can take it."
            raise NoBackendError(message, code="too_few_backends")
        group.among = backends
    # Shares grow as backends leave, as they would for a new call. One that only failed a try has not left.
    left = max(len(backends), sum(backend.live for backend in group.among) if retry else 0)
    most = math.ceil(group.size / min(left, len(group.among)))
    overlap = {b: max(group.taken[name] for name in names(b)) for b in backends if group.taken[b.name] < most}
    least = min(overlap.values(), default=None)
    if least is None or (group.strict and least):
        raise NoBackendError("Every backend that could take the call has had its share of it.")
    return [backend for backend, shared in overlap.items() if shared == least]
