"""One backend's slots, the tickets that would take one now, and the rule for who gets the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import attrgetter

from llmgate import Backend
from llmgate.builtin.slots.residency import Residency
from llmgate.builtin.slots.ticket import Policy, Ticket, TicketHeap

UNLIMITED = 1 << 30
_ORDER = attrgetter("order")


class Lane:
    """The waiters of one model and priority. Those that this backend would save time stand in `warm` as well."""

    __slots__ = ("everyone", "warm")

    def __init__(self) -> None:
        self.everyone = TicketHeap()
        self.warm = TicketHeap()


class Station:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.used = 0
        self.busy: dict[str, int] = {}
        """Slots in use for each model, on a server that loads models on demand."""
        self.refused: set[str | None] = set()
        """What the store says is full, though our own count does not."""
        self.lanes: dict[Hashable, Lane] = {}
        self.residency = Residency(backend)

    def counted_as(self, model: str) -> str | None:
        return self.backend.resident(model) if self.backend.on_demand else None

    def room(self, model: str) -> int:
        backend = self.backend
        if not backend.live or (self.refused and self.counted_as(model) in self.refused):
            return 0
        if backend.on_demand:
            return (backend.capacity(model) or UNLIMITED) - self.busy.get(backend.resident(model), 0)
        return (backend.slots or UNLIMITED) - self.used

    def fits(self, ticket: Ticket) -> bool:
        claim = ticket.claim
        needed = 1 if claim.slots <= 1 or claim.divisible else self._most_for(ticket)
        if self.room(ticket.model) < needed:
            return False
        return not (self.backend.on_demand and self._must_swap(ticket) and not self.residency.may_swap(self.busy))

    def take(self, ticket: Ticket, most: int, now: float) -> None:
        ticket.station, ticket.bound_at = self, now
        ticket.slots = 1 if most <= 1 else min(most, self.room(ticket.model))
        self.used += ticket.slots
        ticket.resident = model = self.counted_as(ticket.model)
        if model is not None:
            self.residency.begin(model, now, self.busy)
            self.busy[model] = self.busy.get(model, 0) + ticket.slots

    def give_back(self, ticket: Ticket, slots: int, now: float) -> None:
        ticket.slots -= slots
        self.used -= slots
        if (model := ticket.resident) is not None:
            self.residency.end(model, now)
            self.busy[model] -= slots
            if not self.busy[model]:
                del self.busy[model]

    def offer(self, ticket: Ticket, *, warm: bool) -> None:
        # Background tickets that leave slots free share a lane only if the same count decides for them all.
        reserve = (ticket.claim.leave_free, frozenset(ticket.backends)) if ticket.claim.leave_free else None
        lane = self.lanes.get(key := (ticket.model, ticket.level, reserve)) or self.lanes.setdefault(key, Lane())
        lane.everyone.push(ticket.turn, ticket)
        if warm:
            lane.warm.push(ticket.turn, ticket)

    def fronts(self) -> list[tuple[Ticket, Lane]]:
        found = []
        for key, lane in list(self.lanes.items()):
            if ticket := lane.everyone.first():
                found.append((ticket, lane))
            else:
                del self.lanes[key]
        return found

    def choose(self, now: float, policy: Policy, may_start: Callable[[Ticket], bool]) -> Ticket | None:
        """The first in line, unless it can still be asked to let a cheaper call by.

        If it does not fit yet, nobody is chosen: the backend drains for it.
        """
        fronts = [(ticket, lane) for ticket, lane in self.fronts() if self.room(ticket.model) > 0 and may_start(ticket)]
        if not fronts:
            return None
        chosen = first = min((ticket for ticket, _ in fronts), key=_ORDER)
        peers = [(t, lane) for t, lane in fronts if t.level == first.level and not self._must_swap(t)]
        swaps = self._must_swap(first)
        cheaper = (ticket if swaps else lane.warm.first() for ticket, lane in peers)
        rival = min(filter(None, cheaper), key=_ORDER, default=None)
        if rival is not None:
            held_up = 0 if first.passed_over is None else now - first.passed_over
            if swaps:
                bound = policy.swap_wait
            else:
                saving = rival.claim.savings.get(self.backend.name, 0) - rival.least_saving
                bound = min(policy.patience * saving, policy.longest_patience)
                held_up = max(held_up, rival.arrived - first.arrived)  # A small saving does not jump a long queue.
            if held_up < bound:
                chosen = rival
        fits = self.fits(chosen)
        for ticket in (first, chosen):
            if ticket.passed_over is None and not (fits and ticket is chosen):
                ticket.passed_over = now
        return chosen if fits else None

    def _must_swap(self, ticket: Ticket) -> bool:
        return self.backend.on_demand and self.residency.must_swap(self.backend.resident(ticket.model), self.busy)

    def _most_for(self, ticket: Ticket) -> int:
        return min(ticket.claim.slots, self.backend.capacity(ticket.model) or UNLIMITED)
