"""Which of its backends a waiter will take, and from when."""

from collections.abc import Iterator

from llmgate import Backend, without_overflow
from llmgate.builtin.slots.waiter import BACKGROUND, Policy, Waiter


def eligible_backends(waiter: Waiter, policy: Policy) -> Iterator[tuple[Backend, float]]:
    """Each acceptable backend in the order to try them, with how long the waiter must have waited to take it.

    It holds out only for backends that are ranked higher, which is how a router's order outranks a saving.
    """
    backends, group = waiter.backends, waiter.claim.group
    own = without_overflow(backends)
    overflow = [] if len(own) == len(backends) else [backend for backend in backends if backend not in own]
    if group is not None:
        allowed = group.eligible(backends, retry=bool(waiter.claim.avoid))
        own, overflow = [b for b in own if b in allowed], [b for b in overflow if b in allowed]
    savings, best, best_by_slots = waiter.claim.savings, 0.0, 0.0
    longest = policy.longest_patience
    for backend in overflow:
        longest = min(longest, backend.overflow_after or 0)
    for backend in own:
        saving = savings.get(backend.name, 0.0)
        best = max(best, saving)
        if waiter.by_tokens(backend):  # Among these, a saving is weighed against the predicted wait instead.
            yield backend, min(policy.patience * max(best_by_slots - saving, 0), longest)
        else:
            best_by_slots = max(best_by_slots, saving)
            yield backend, min(policy.patience * (best - saving), longest)
    if waiter.priority != BACKGROUND or not own:
        for backend in overflow:
            yield backend, backend.overflow_after or 0
