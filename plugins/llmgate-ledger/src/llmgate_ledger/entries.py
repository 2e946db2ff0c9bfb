"""The ledger's record of a call. It holds no prompt, answer or key."""

import time
from collections.abc import Callable

from msgspec import Struct

from llmgate import Attempt, Call, Failure, Record, Usage
from llmgate_ledger import money
from llmgate_ledger.media import Media
from llmgate_ledger.names import storable
from llmgate_ledger.pricing import Policy, Pricing, only_model

Billable = Callable[[str, str | None], int | None]
"""The most tokens to pay for in each answer, given its model and task."""


class AttemptCost(Struct, frozen=True, array_like=True):
    """What one attempt used and cost."""

    backend: str
    model: str
    outcome: str
    shares: list[tuple[str, str, float]]
    """Each member, with its owner and its weight."""
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated: bool
    cost: int
    task: str | None = None
    unit: str = ""
    quantity: int = 0
    unpriced: bool = False


class Entry(Struct, frozen=True, array_like=True):
    """One call, as the spool holds it.

    A change here, in `AttemptCost` or in `Policy` needs a new `spool.FORMAT`, unless it adds an optional last field.
    """

    id: str
    caller: str
    policy: Policy
    started: float
    path: str
    model: str
    outcome: str
    attempts: list[AttemptCost]
    forgiven: int = 0
    """The cost of work that was lost to a fault, or reported beyond the cap."""
    user: str = ""
    tags: dict[str, str] = {}


def entry_of(
    call: Call, outcome: str, pricing: Pricing, policy: Policy, media: Media, billable: Billable | None
) -> Entry:
    record, caller = call.record, call.caller.name
    costs = [
        _attempt_cost(call, attempt, pricing, media, billable, _is_free(record, outcome, attempt))
        for attempt in record.attempts
    ]
    return Entry(
        record.id,
        storable(caller),
        policy,
        record.started,
        storable(record.path),
        storable(call.gateway.pool.names(record.model)[0]),
        outcome,
        [cost for cost, _ in costs],
        min(sum(forgiven for _, forgiven in costs), money.LARGEST),
        storable(call.user),
        {storable(str(name)): storable(str(value)) for name, value in call.caller.tags.items()},
    )


def _is_free(record: Record, outcome: str, attempt: Attempt) -> bool:
    """The caller pays for what it received or caused. Only work that was lost to a fault is free."""
    if attempt.outcome == "failed":
        return not (record.by_caller and attempt.failure in (Failure.REJECTED, Failure.OVERFLOW))
    received = record.stream and record.first_event is not None and attempt.outcome == "ok"
    return outcome == "failed" and not (record.by_caller or received)


def _attempt_cost(
    call: Call, attempt: Attempt, pricing: Pricing, media: Media, billable: Billable | None, free: bool
) -> tuple[AttemptCost, int]:
    """With the part of its cost that is forgiven."""
    pool = call.gateway.pool
    served = attempt.model or only_model(b for b in pool if b.name == attempt.backend)
    names = pool.names(served)
    prompt, estimated = attempt.usage.prompt_tokens, attempt.usage.estimated
    cached = min(attempt.usage.cached_tokens, prompt)
    output, quantity = attempt.usage.completion_tokens, media.used_by(attempt)
    rate = pricing.rate(*names, backend=attempt.backend, unit=media.unit)
    # The backend reports the usage, and its owner may profit from a higher count.
    answers = call.most_answers
    cap = billable(served, attempt.task) if billable else None
    allowed = cap * answers if cap and answers is not None else output
    cost = rate.cost(Usage(prompt, min(output, allowed), cached), quantity) if rate and not free else 0
    forgiven = rate.cost(Usage(prompt, output, cached), quantity) - cost if rate else 0
    shares = [
        (storable(member), storable(owner or ""), min(weight, 1e300))  # JSON has no infinity.
        for member, owner, weight in attempt.shares or [(attempt.backend, None, 1)]
    ]
    backend, model, task = storable(attempt.backend), storable(names[0]), attempt.task and storable(attempt.task)
    tokens, units = (prompt, cached, output, estimated), (media.unit, quantity)
    return AttemptCost(backend, model, attempt.outcome, shares, *tokens, cost, task, *units, rate is None), forgiven


def moment_of(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def day_of(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))


def month_of(seconds: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(seconds))
