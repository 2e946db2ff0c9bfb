"""How callers share the queue: whose turn comes when, and who makes way when it is full."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from llmgate import GatewayError
from llmgate.builtin.slots.ticket import Policy, Ticket


@dataclass
class _Flow:
    last_turn: float
    tickets: int = 0


class Turns:
    """Fair queueing. A caller's calls take turns 1/weight apart, and a newcomer starts at the front of the line."""

    def __init__(self) -> None:
        self._flows: dict[Hashable, _Flow] = {}

    def join(self, ticket: Ticket, front: float) -> None:
        flow = self._flows.setdefault((ticket.caller, ticket.model, ticket.level), _Flow(front))
        flow.tickets += 1
        if ticket.turn is None:
            ticket.turn = flow.last_turn = max(flow.last_turn, front) + 1 / ticket.weight

    def leave(self, ticket: Ticket) -> None:
        key = (ticket.caller, ticket.model, ticket.level)
        self._flows[key].tickets -= 1
        if not self._flows[key].tickets:
            del self._flows[key]


@dataclass
class _Holding:
    tickets: dict[Ticket, None] = field(default_factory=dict)
    size: int = 0


class Room:
    """The queue's limits. When it is full, whoever holds the most loses their newest call."""

    def __init__(self) -> None:
        self.holdings: dict[str, _Holding] = {}
        self.calls = 0
        self.size = 0

    def enter(self, ticket: Ticket) -> None:
        if not ticket.claim.started:
            holding = self.holdings.get(ticket.caller) or self.holdings.setdefault(ticket.caller, _Holding())
            holding.tickets[ticket] = None
            self._count(holding, ticket, 1)

    def leave(self, ticket: Ticket) -> None:
        holding = self.holdings.get(ticket.caller)
        if holding is not None and ticket in holding.tickets:
            del holding.tickets[ticket]
            self._count(holding, ticket, -1)
            if not holding.tickets:
                del self.holdings[ticket.caller]

    def excess(self, newcomer: Ticket, policy: Policy) -> tuple[Ticket, GatewayError] | None:
        too_many = self.calls > policy.queue_calls
        if newcomer.caller not in self.holdings or not (too_many or self.size > policy.queue_bytes):
            return None
        # The newcomer's own comes first, so that it loses a tie.
        holdings = (self.holdings[newcomer.caller], *self.holdings.values())
        heaviest = max(holdings, key=lambda holding: len(holding.tickets) if too_many else holding.size)
        limit = (
            f"{policy.queue_calls} calls, limits.queue_calls"
            if too_many
            else f"{policy.queue_bytes} bytes, limits.queue_bytes"
        )
        error = GatewayError(429, f"The queue is full ({limit}).", code="queue_full", retry_after=1)
        return next(reversed(heaviest.tickets)), error

    def _count(self, holding: _Holding, ticket: Ticket, sign: int) -> None:
        holding.size += sign * ticket.size
        self.size += sign * ticket.size
        self.calls += sign
