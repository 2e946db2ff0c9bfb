"""How callers share the queue: whose turn comes when, and who makes way when it is full."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from llmgate import GatewayError, Retry
from llmgate.builtin.slots.waiter import Policy, TeamTurn, Waiter


@dataclass
class _Flow:
    last_turn: float
    waiters: int = 0


class FairOrder:
    """Fair queueing. A caller's calls take turns 1/weight apart, and a newcomer starts at the front.

    A team takes turns as one caller does, and its members share those turns in the same way.
    """

    def __init__(self) -> None:
        self._flows: dict[Hashable, _Flow] = {}
        self._teams: dict[Hashable, TeamTurn] = {}

    def join(self, waiter: Waiter, front: float) -> None:
        if waiter.team is not None:
            kept = waiter.team_turn if waiter.turn is not None else None
            first = kept or TeamTurn(front + 1 / waiter.team_weight)
            waiter.team_turn = team = self._teams.setdefault(_key(waiter)[1:], first)
            team.waiters, front = team.waiters + 1, team.served
        flow = self._flows.setdefault(_key(waiter), _Flow(front))
        flow.waiters += 1
        if waiter.turn is None:
            waiter.turn = flow.last_turn = max(flow.last_turn, front) + 1 / waiter.weight

    def leave(self, waiter: Waiter) -> None:
        key = _key(waiter)
        self._flows[key].waiters -= 1
        if not self._flows[key].waiters:
            del self._flows[key]
        if (team := waiter.team_turn) is not None:
            team.waiters -= 1
            if not team.waiters:
                del self._teams[key[1:]]

    def count_turn(self, waiter: Waiter, turns: int = 1) -> None:
        """It has been given a slot. With -1, the store has refused it that slot."""
        if (team := waiter.team_turn) is not None:
            team.turn += turns / waiter.team_weight
            team.served = max(team.served, waiter.turn or 0.0)


def _key(waiter: Waiter) -> tuple[str, str | None, str, float]:
    return waiter.caller, waiter.team, waiter.model, waiter.priority


@dataclass(eq=False)
class _Backlog:
    team: str | None
    waiters: dict[Waiter, None] = field(default_factory=dict)
    size: int = 0


class QueueLimits:
    """The queue's limits. When it is full, the team or caller that holds the most loses a call."""

    def __init__(self) -> None:
        self.backlogs: dict[str, _Backlog] = {}
        self.calls = 0
        self.size = 0

    def enter(self, waiter: Waiter) -> None:
        if not waiter.claim.started:
            backlog = self.backlogs.get(waiter.caller) or self.backlogs.setdefault(waiter.caller, _Backlog(waiter.team))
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
        held = {backlog: len(backlog.waiters) if too_many else backlog.size for backlog in backlogs}
        teams: Counter[str | None] = Counter()
        for backlog, amount in held.items():
            teams[backlog.team] += amount
        heaviest = max(
            held, key=lambda backlog: (held[backlog] if backlog.team is None else teams[backlog.team], held[backlog])
        )
        name, unit = ("queue_calls", "calls") if too_many else ("queue_bytes", "bytes")
        limit = f"{getattr(policy, name)} {unit}, limits.{name}"
        retry = Retry.OTHER_MODEL | Retry.WAIT
        error = GatewayError(429, f"The queue is full ({limit}).", code="queue_full", retry=retry, retry_after=1)
        return next(reversed(heaviest.waiters)), error

    def _count(self, backlog: _Backlog, waiter: Waiter, sign: int) -> None:
        backlog.size += sign * waiter.size
        self.size += sign * waiter.size
        self.calls += sign
