"""The scheduler's rules: plain and synchronous, with the clock and the alarm passed in."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence

from llmgate import Backend, GatewayError, Group, NoBackendError, State
from llmgate.builtin.slots.offers import names, offers
from llmgate.builtin.slots.shares import Room, Turns
from llmgate.builtin.slots.station import Station
from llmgate.builtin.slots.ticket import BACKGROUND, Policy, Ticket, TicketHeap


class _Stations(dict[Backend, Station]):
    def __missing__(self, backend: Backend) -> Station:
        self[backend] = station = Station(backend)
        return station


class Scheduler:
    """Binds tickets to backends as late as it can. `alarm(when)` asks for a `tick` no later than then."""

    def __init__(self, policy: Policy, clock: Callable[[], float], alarm: Callable[[float], None]) -> None:
        self.policy = policy
        self.stations = _Stations()
        self.room = Room()
        self.waiting = 0
        self._clock = clock
        self._alarm = alarm
        self._turns = Turns()
        self._timers = TicketHeap()
        self._siblings: dict[Group, dict[Ticket, None]] = {}
        self._unsettled: dict[Station, None] = {}
        self._reserving: dict[Station, None] = {}
        """Where tickets that leave slots free may be waiting. Room on any backend can let one start."""
        self._top_level = 0.0
        self._tickets = 0

    def submit(self, ticket: Ticket) -> None:
        ticket.arrived = ticket.promoted = now = self._clock()
        if ticket.level > self._top_level:
            self._top_level = ticket.level
        try:
            station = self._free_for(ticket)
        except NoBackendError as error:
            ticket.error = error
            return
        if station is not None:
            self._bind(ticket, station, now)
        else:
            self._enqueue(ticket, now)
        if self._unsettled:
            self._settle(now)
        while ticket.waiting and (excess := self.room.excess(ticket, self.policy)):
            self._fail(*excess)
            self._settle(now)

    def release(self, ticket: Ticket, *, failed: bool = False) -> None:
        """Ends a ticket, whether it is waiting, bound or done. A failed try does not count against its group."""
        now = self._clock()
        if ticket.waiting:
            self._dequeue(ticket)
        elif ticket.station is not None:
            self._unbind(ticket, now, undo=failed)
        if self._unsettled:
            self._settle(now)

    def shrink(self, ticket: Ticket, slots: int) -> None:
        """The store granted fewer slots than were proposed."""
        assert ticket.station is not None
        ticket.station.give_back(ticket, ticket.slots - slots, self._clock())
        self.wake(ticket.station.backend)

    def refuse(self, ticket: Ticket, *, until_woken: bool = True) -> None:
        """The store refused a binding. The ticket gets its place back."""
        assert ticket.station is not None
        now = self._clock()
        if until_woken:
            ticket.station.refused.add(ticket.resident)
        self._unbind(ticket, now, undo=True)
        self._enqueue(ticket, now)
        self._settle(now)

    def wake(self, backend: Backend) -> None:
        """A backend may have room that it did not have."""
        self.stations[backend].refused.clear()
        self._unsettled[self.stations[backend]] = None
        self._settle(self._clock())

    def suspend(self, ticket: Ticket) -> None:
        """Its list of backends is stale. It keeps its turn, and is bound to nothing until `reroute`."""
        if ticket.waiting:
            self._withdraw(ticket)
            ticket.backends = ()

    def reroute(self, ticket: Ticket, backends: Sequence[Backend]) -> None:
        """Binds on the next tick, so that tickets that were suspended together compete in their proper order."""
        ticket.backends = backends
        if ticket.waiting:
            self._place(ticket, now := self._clock())
            self._alarm(now)

    def tick(self) -> None:
        now, policy = self._clock(), self.policy
        while (ticket := self._timers.first()) and self._timers.first_key() <= now:
            if now >= self._deadline(ticket):
                message = f"No slot came free within {policy.wait_seconds:g} s (limits.wait_seconds)."
                self._fail(ticket, NoBackendError(message, code="queue_timeout", retry_after=5))
                continue
            if now >= ticket.promoted + policy.ageing:
                self._promote(ticket, now)
            self._place(ticket, now)
        self._settle(now)
        if self._timers.first():
            self._alarm(self._timers.first_key())

    def forget_all_but(self, backends: Container[Backend]) -> None:
        for backend in [b for b, station in self.stations.items() if b not in backends and not station.used]:
            del self.stations[backend]

    def _free_for(self, ticket: Ticket) -> Station | None:
        """Its best backend with room, if nobody is waiting there. With waiters, the station's own rule decides."""
        best = ticket.backends[0]
        if best.overflow_after is None and ticket.claim.group is None and (station := self.stations[best]).fits(ticket):
            return station if not station.lanes and self._may_start(ticket) else None  # As for most calls.
        for backend, delay in offers(ticket, self.policy):
            if not delay and (station := self.stations[backend]).fits(ticket):
                return station if not station.lanes and self._may_start(ticket) else None
        return None

    def _may_start(self, ticket: Ticket) -> bool:
        return not ticket.claim.leave_free or self._spare_for(ticket) > 0

    def _spare_for(self, ticket: Ticket) -> int:
        own = [backend for backend in ticket.backends if backend.overflow_after is None] or ticket.backends
        if all(backend.state is State.COLD and not self.stations[backend].used for backend in own):
            return 1  # Until a call has started a server, nobody knows how many slots it has.
        return sum(max(self.stations[backend].room(ticket.model), 0) for backend in own) - ticket.claim.leave_free

    def _settle(self, now: float) -> None:
        while self._unsettled:
            station = next(iter(self._unsettled))
            del self._unsettled[station]
            while station.lanes and (ticket := station.choose(now, self.policy, self._may_start)):
                self._dequeue(ticket)
                self._bind(ticket, station, now)

    def _bind(self, ticket: Ticket, station: Station, now: float) -> None:
        claim = ticket.claim
        most = min(claim.slots, self._spare_for(ticket)) if claim.leave_free and claim.divisible else claim.slots
        station.take(ticket, most, now)
        if ticket.claim.group is not None:
            self._regroup(ticket.claim.group, station, 1, now)
        if ticket.notify is not None:
            ticket.notify()

    def _unbind(self, ticket: Ticket, now: float, *, undo: bool) -> None:
        station, ticket.station = ticket.station, None
        assert station is not None
        station.give_back(ticket, ticket.slots, now)
        if station.refused and not undo:
            station.refused.clear()
        if station.lanes:
            self._unsettled[station] = None
        if self._reserving:
            self._reserving = {other: None for other in self._reserving if other.lanes}
            self._unsettled |= self._reserving
        if undo and ticket.claim.group is not None:
            self._regroup(ticket.claim.group, station, -1, now)

    def _regroup(self, group: Group, station: Station, change: int, now: float) -> None:
        for name in names(station.backend):
            group.taken[name] += change
        for sibling in list(self._siblings.get(group, ())):
            self._place(sibling, now)

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        ticket.waiting = True
        self.waiting += 1
        self._tickets += 1
        ticket.number = ticket.number or self._tickets
        self._turns.join(ticket, self._front(ticket))
        self.room.enter(ticket)
        if ticket.claim.group is not None:
            self._siblings.setdefault(ticket.claim.group, {})[ticket] = None
        self._place(ticket, now)

    def _dequeue(self, ticket: Ticket) -> None:
        self._withdraw(ticket)
        ticket.waiting = False
        self.waiting -= 1
        self._turns.leave(ticket)
        self.room.leave(ticket)
        if (group := ticket.claim.group) is not None:
            del self._siblings[group][ticket]
            if not self._siblings[group]:
                del self._siblings[group]

    def _withdraw(self, ticket: Ticket) -> None:
        ticket.version += 1
        if ticket.passed_over is not None:  # Backends may have been draining for it.
            self._unsettled.update(dict.fromkeys(self.stations[backend] for backend in ticket.backends))

    def _fail(self, ticket: Ticket, error: GatewayError) -> None:
        self._dequeue(ticket)
        ticket.error = error
        if ticket.notify is not None:
            ticket.notify()

    def _place(self, ticket: Ticket, now: float) -> None:
        """Puts a ticket in the lanes that it would take now, and sets a timer for when that next changes."""
        if not ticket.backends:
            return
        self._withdraw(ticket)
        try:
            offered = list(offers(ticket, self.policy))
        except NoBackendError as error:
            return self._fail(ticket, error)
        due = min(
            self._deadline(ticket), math.inf if ticket.level == BACKGROUND else ticket.promoted + self.policy.ageing
        )
        savings = ticket.claim.savings
        ticket.least_saving = least = (
            min(savings.get(backend.name, 0) for backend, _ in offered) if len(offered) > 1 else 0
        )
        for backend, delay in offered:
            if ticket.arrived + delay > now:
                due = min(due, ticket.arrived + delay)
            else:
                station = self.stations[backend]
                station.offer(ticket, warm=not delay and savings.get(backend.name, 0) > least)
                if ticket.claim.leave_free:
                    self._reserving[station] = None
                if station.room(ticket.model) > 0:
                    self._unsettled[station] = None
        if due < math.inf:
            self._timers.push(due, ticket)
            self._alarm(due)

    def _front(self, ticket: Ticket) -> float:
        """The turn now being served where this ticket will wait."""
        fronts = [t for b in ticket.backends for t, _ in self.stations[b].fronts() if t.level == ticket.level]
        alike = [other for other in fronts if other.model == ticket.model]
        return min((other.turn or 0.0 for other in alike or fronts), default=0.0)

    def _promote(self, ticket: Ticket, now: float) -> None:
        ticket.promoted = now
        if BACKGROUND < ticket.level < self._top_level:
            self._withdraw(ticket)
            self._turns.leave(ticket)
            ticket.level, ticket.turn = ticket.level + 1, None
            self._turns.join(ticket, self._front(ticket))

    def _deadline(self, ticket: Ticket) -> float:
        claim = ticket.claim
        started = claim.started or (claim.group is not None and any(claim.group.taken.values()))
        return math.inf if started or ticket.level == BACKGROUND else ticket.arrived + self.policy.wait_seconds
