"""How callers share the queue: whose turn comes when, and who makes way when it is full."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from llmgate import GatewayError, Retry
from llmgate.builtin.slots.waiter import Policy, Waiter


@dataclass
class _Flow:
    last_turn: float
    waiters: int = 0


class FairOrder:
    """Fair queueing. A caller's calls take turns 1/weight apart, and a newcomer starts at the front."""

    def __init__(self) -> None:
        self._flows: dict[Hashable, _Flow] = {}

    def join(self, waiter: Waiter, front: float) -> None:
        flow = self._flows.setdefault((waiter.caller, waiter.model, waiter.priority), _Flow(front))
        flow.waiters += 1
        if waiter.turn is None:
            waiter.turn = flow.last_turn = max(flow.last_turn, front) + 1 / waiter.weight

    def leave(self, waiter: Waiter) -> None:
        key = (waiter.caller, waiter.model, waiter.priority)
        self._flows[key].waiters -= 1
        if not self._flows[key].waiters:
            del self._flows[key]


@dataclass
class _Backlog:
    waiters: dict[Waiter, None] = field(default_factory=dict)
    size: int = 0


class QueueLimits:
    """The queue's limits. When it is full, whoever holds the most loses their newest call."""

    def __init__(self) -> None:
        self.backlogs: dict[str, _Backlog] = {}
        self.calls = 0
        self.size = 0

    def enter(self, waiter: Waiter) -> None:
        if not waiter.claim.started:
            backlog = self.backlogs.get(waiter.caller) or self.backlogs.setdefault(waiter.caller, _Backlog())
            backlog.waiters[waiter] = None
            self._count(backlog, waiter, 1)

    def leave(self, waiter: Waiter) -> None:
        backlog = self.backlogs.get(waiter.caller)
        if backlog is not None and waiter in backlog.waiters:
            del backlog.waiters[waiter]
            self._count(backlog, waiter, -1)
            if not backlog.waiters:
                del self.backlogs[waiter.caller]

    def excess(self, newcomer: Waiter, policy: Policy) -> tuple[Waiter, GatewayError] | None:
        too_many = self.calls > policy.queue_calls
        if newcomer.caller not in self.backlogs or not (too_many or self.size > policy.queue_bytes):
            return None
        # The newcomer's own comes first, so that it loses a tie.
        backlogs = (self.backlogs[newcomer.caller], *self.backlogs.values())
        heaviest = max(backlogs, key=lambda backlog: len(backlog.waiters) if too_many else backlog.size)
        name, unit = ("queue_calls", "calls") if too_many else ("queue_bytes", "bytes")
        limit = f"{getattr(policy, name)} {unit}, limits.{name}"
        retry = Retry.OTHER_MODEL | Retry.WAIT
        error = GatewayError(429, f"The queue is full ({limit}).", code="queue_full", retry=retry, retry_after=1)
        return next(reversed(heaviest.waiters)), error

    def _count(self, backlog: _Backlog, waiter: Waiter, sign: int) -> None:
        backlog.size += sign * waiter.size
        self.size += sign * waiter.size
        self.calls += sign
