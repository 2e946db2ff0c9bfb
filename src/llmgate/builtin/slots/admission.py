"""The scheduler on an event loop: waiting, timers, and the store that has the last word."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from time import monotonic
from types import TracebackType

from msgspec import Struct

from llmgate import Backend, Call, Candidates, GatewayError, Lease, SlotStore
from llmgate.builtin.slots.scheduler import Scheduler
from llmgate.builtin.slots.ticket import Policy, Ticket

ASK_AGAIN_SECONDS = 1.0  # In case a store's word that a slot is free gets lost.


class Queue:
    """Outlives a reload, so that no slot is counted twice."""

    def __init__(self) -> None:
        self.scheduler = Scheduler(Policy(), monotonic, self._set_alarm)
        self.wakes: Counter[str] = Counter()
        self._store: SlotStore | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self._asking_again: dict[Backend, asyncio.TimerHandle] = {}

    def use(self, store: SlotStore) -> SlotStore:
        if store is not self._store:
            self._store = store
            store.watch(self.freed)
        return store

    def freed(self, backend: Backend) -> None:
        self.wakes[backend.name] += 1
        if timer := self._asking_again.pop(backend, None):
            timer.cancel()
        self.scheduler.wake(backend)

    def ask_again_later(self, backend: Backend) -> None:
        if backend not in self._asking_again:
            self._asking_again[backend] = asyncio.get_running_loop().call_later(ASK_AGAIN_SECONDS, self.freed, backend)

    def rest(self) -> None:
        """Leaves no timer on a loop that may be about to close."""
        if not self.scheduler.waiting:
            for backend in list(self._asking_again):
                self.freed(backend)
            if self._timer is not None:
                self._timer.cancel()
            self._due = math.inf

    def _set_alarm(self, when: float) -> None:
        if when < self._due:
            if self._timer is not None:
                self._timer.cancel()
            self._due = when
            self._timer = asyncio.get_running_loop().call_later(max(when - monotonic(), 0), self._ring)

    def _ring(self) -> None:
        self._timer, self._due = None, math.inf
        self.scheduler.tick()


class Admission(Struct, eq=False):
    """Holds one dispatch's slots, from the binding until its context ends."""

    _queue: Queue
    _call: Call
    _backends: Candidates
    _ticket: Ticket
    _store: SlotStore
    _misrouted: bool
    _lease: Lease | None = None

    async def __aenter__(self) -> Lease:
        ticket, queue, waited = self._ticket, self._queue, False
        if self._misrouted:
            await self._backends.refresh()
            ticket.backends = self._backends.ranked
        queue.scheduler.submit(ticket)
        try:
            while True:
                if ticket.station is None:
                    waited = True
                    await self._wait()
                assert ticket.station is not None
                backend = ticket.station.backend
                wakes = queue.wakes.get(backend.name)
                self._lease = lease = Lease(backend, ticket.slots, self._reason(backend, waited))
                granted = await self._store.acquire(lease, ticket.resident, backend.capacity(ticket.model))
                if granted == ticket.slots or (granted and ticket.claim.divisible):
                    break
                self._lease = None
                if granted:
                    self._store.release(lease)
                # A slot that was freed while we asked has already sent its only word.
                queue.scheduler.refuse(ticket, until_woken=wakes == queue.wakes.get(backend.name))
                queue.ask_again_later(backend)
            if granted < ticket.slots:
                lease.slots = granted
                queue.scheduler.shrink(ticket, granted)
            if ticket.resident is not None:
                self._call.gateway.pool.learn(backend, loaded=ticket.station.residency.loaded)
        except BaseException:
            self._release(failed=True)
            raise
        if waited:
            lease.waited = monotonic() - ticket.arrived
        return lease

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._release(failed=isinstance(error, GatewayError))

    def _release(self, *, failed: bool) -> None:
        try:
            if self._lease is not None:
                self._store.release(self._lease)
        finally:
            self._queue.scheduler.release(self._ticket, failed=failed)

    async def _wait(self) -> None:
        ticket, scheduler, news = self._ticket, self._queue.scheduler, asyncio.Event()
        stale = False

        def pool_changed() -> None:
            nonlocal stale
            stale = True
            scheduler.suspend(ticket)
            news.set()

        ticket.notify = news.set
        unwatch = self._backends.watch(pool_changed)
        try:
            if not all(backend.live for backend in ticket.backends):
                pool_changed()
            if ticket.waiting:
                self._call.client.queued()
            while ticket.waiting:
                if stale:
                    stale = False
                    await self._backends.refresh()
                    if not stale:
                        scheduler.reroute(ticket, self._backends.ranked)
                else:
                    await news.wait()
                    news.clear()
        finally:
            unwatch()
            ticket.notify = None
        if ticket.error is not None:
            try:
                raise ticket.error
            finally:
                ticket.error = None  # Heaps may keep the ticket a while, and must not keep the call with it.

    def _reason(self, backend: Backend, waited: bool) -> str:
        claim, ranked = self._ticket.claim, self._backends.ranked
        if backend.overflow_after is not None and any(other.overflow_after is None for other in ranked):
            return f"overflow after {backend.overflow_after:g} s"
        best = ranked[0]
        if backend is best or claim.savings.get(backend.name, 0) >= claim.savings.get(best.name, 0):
            if backend.name in claim.reasons:
                return claim.reasons[backend.name]
        elif claim.group is None:
            return f"{best.name} {claim.reasons.get(best.name, 'was better')}, but was busy"
        if claim.group is not None:
            return "spread over backends"
        return "first to free a slot" if waited else "ranked first" if backend is best else "best with a free slot"
