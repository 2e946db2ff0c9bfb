"""The scheduler on an event loop: waiting, timers, and the store that grants each binding."""

import asyncio
import math
from collections import Counter
from functools import partial
from time import monotonic, time

from msgspec import Struct
from msgspec.structs import replace

from llmgate import Backend, Call, Candidates, GatewayError, Lease, Limits, SlotStore, Wait
from llmgate.builtin.slots.obstacles import describe_wait
from llmgate.builtin.slots.rates import RateHold
from llmgate.builtin.slots.scheduler import Scheduler
from llmgate.builtin.slots.tokens.cost import reason_for
from llmgate.builtin.slots.waiter import PREFILL, RATE, Policy, Waiter

ASK_AGAIN_SECONDS = 1.0  # In case a store's notice of a free slot gets lost.


class Driver:
    """Runs the scheduler's timers. It outlives a reload, so that no slot is counted twice."""

    def __init__(self) -> None:
        self.scheduler = Scheduler(Policy(), monotonic, self._set_timer)
        self.wakes: Counter[str] = Counter()
        self.policies: list[Policy] = []
        """Of each `slots` plugin that is running. Around a reload there are two, and the newest counts."""
        self.limits: Limits | None = None
        self.rates: set[RateHold] = set()
        self._store: SlotStore | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self._asking_again: dict[Backend, asyncio.TimerHandle] = {}

    def use_limits(self, limits: Limits) -> None:
        self.limits = limits
        self.scheduler.policy = replace(
            self.policies[-1] if self.policies else self.scheduler.policy,
            queue_calls=limits.queue_calls,
            queue_bytes=limits.queue_bytes,
            wait_seconds=limits.wait_seconds,
        )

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

    def cancel_timers(self) -> None:
        """Leaves no timer on a loop that may be about to close."""
        if not self.scheduler.waiting:
            for backend in list(self._asking_again):
                self.freed(backend)
            if self._timer is not None:
                self._timer.cancel()
            self._due = math.inf
        for rate in () if self.policies else list(self.rates):
            rate.free()

    def _set_timer(self, when: float) -> None:
        if when < self._due:
            if self._timer is not None:
                self._timer.cancel()
            self._due = when
            self._timer = asyncio.get_running_loop().call_later(max(when - monotonic(), 0), self._tick)

    def _tick(self) -> None:
        self._timer, self._due = None, math.inf
        self.scheduler.tick()


class Admission(Struct, eq=False):
    """Holds one dispatch's slots, from the binding until its context ends."""

    _driver: Driver
    _call: Call
    _backends: Candidates
    _waiter: Waiter
    _store: SlotStore
    _misrouted: bool
    _lease: Lease | None = None
    _rate: RateHold | None = None

    async def __aenter__(self) -> Lease:
        waiter, driver, waited = self._waiter, self._driver, False
        if self._misrouted:
            await self._backends.refresh()
            waiter.backends = list(self._backends)
        if forecast := driver.scheduler.forecast_for(waiter.claim):
            waiter.work = forecast.work
        self._read_routing()
        driver.scheduler.submit(waiter, forecast.choices if forecast else ())
        try:
            while True:
                if waiter.queue is None:
                    waited = True
                    await self._wait()
                assert waiter.queue is not None
                backend = waiter.queue.backend
                wakes = driver.wakes.get(backend.name)
                self._lease = lease = Lease(backend, waiter.slots, self._reason(backend, waited))
                granted = await self._store.acquire(lease, waiter.counted_as, backend.slots_for(waiter.model))
                enough = granted == waiter.slots or (granted and waiter.claim.divisible)
                if enough and (waiter.queue.slots.asking is not waiter or await self._within_rates(backend)):
                    break
                self._lease = None
                if granted:
                    self._store.release(lease)
                # A slot that was freed while we asked will not be reported again.
                driver.scheduler.refuse(waiter, until_woken=wakes == driver.wakes.get(backend.name))
                driver.ask_again_later(backend)
            if granted < waiter.slots:
                lease.slots = granted
                driver.scheduler.shrink(waiter, granted)
            if waiter.counted_as is not None:
                lease.loads_model = backend.must_load(waiter.model)
                self._call.gateway.pool.learn(backend, loaded=waiter.queue.models.loaded)
        except BaseException:
            self._release(failed=True)
            raise
        if waited:
            lease.waited, lease.waited_for = monotonic() - waiter.arrived, waiter.waited_for or PREFILL
        if waiter.run is not None:
            lease.rank, lease.tokens_in_use = waiter.run.rank.number, round(waiter.run.rank.memory)
            lease.on_first_token = partial(driver.scheduler.first_token, waiter)
        return lease

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._release(failed=isinstance(error, GatewayError))

    def _release(self, *, failed: bool) -> None:
        try:
            if self._lease is not None:
                self._store.release(self._lease)
        finally:
            attempt = self._lease.attempt if self._lease else None
            usage = attempt.usage if attempt and attempt.outcome == "ok" else None
            self._driver.scheduler.release(self._waiter, failed=failed, usage=usage)
            if self._rate is not None and usage is not None:
                self._rate.used(usage)

    async def _within_rates(self, backend: Backend) -> bool:
        rate = RateHold(self._call.gateway.stores.rates, backend, self._call, self._driver.rates)
        if await rate.reserve():
            self._rate = rate
            self._driver.scheduler.within_rates(self._waiter)
        else:
            self._waiter.waited_for = RATE
        return self._rate is not None

    def _read_routing(self) -> None:
        waiter, claim = self._waiter, self._waiter.claim
        if claim.predictions:
            if waiter.work is None:
                waiter.work = self._driver.scheduler.runs.work_of(self._call, waiter.priority)
            left = [b.name for b in self._backends if b.overflow_after is None and b.name in claim.predictions]
            kept = set(left)
            # The predictions are in the order that we gave, so any other order is a later router's.
            waiter.keep_order = claim.keep_order or left != [name for name in claim.predictions if name in kept]

    async def _wait(self) -> None:
        waiter, scheduler, changed = self._waiter, self._driver.scheduler, asyncio.Event()
        stale = False

        def pool_changed() -> None:
            nonlocal stale
            stale = True
            scheduler.suspend(waiter)
            changed.set()

        waiter.notify = changed.set
        unwatch = self._backends.watch(pool_changed)
        try:
            if not all(backend.live for backend in waiter.backends):
                pool_changed()
            if waiter.waiting:
                self._call.client.queued()
                self._note_wait()
            while waiter.waiting:
                if stale:
                    stale = False
                    await self._backends.refresh()
                    if not stale:
                        self._read_routing()
                        scheduler.reroute(waiter, list(self._backends))
                else:
                    await changed.wait()
                    changed.clear()
        finally:
            unwatch()
            waiter.notify = None
            if waiter.claim.wait is not None:
                self._note_wait()  # The reason may have changed.
        if waiter.error is not None:
            try:
                raise waiter.error
            finally:
                waiter.error = None  # Heaps may keep the waiter a while, and must not keep the call with it.

    def _note_wait(self) -> None:
        waiter, claim = self._waiter, self._waiter.claim
        wait = claim.wait or Wait(waiter.model, time(), wait_detail=describe_wait(waiter, self._driver.scheduler))
        claim.wait = replace(wait, waited_for=waiter.waited_for or PREFILL)

    def _reason(self, backend: Backend, waited: bool) -> str:
        claim, ranked = self._waiter.claim, self._backends
        if backend.overflow_after is not None and any(other.overflow_after is None for other in ranked):
            return f"overflow after {backend.overflow_after:g} s"
        best, run = ranked[0], self._waiter.run
        if run is not None and not self._waiter.keep_order and claim.group is None:
            return claim.reasons.get(backend.name) or reason_for(run.tokens - run.uncached, run.tokens)
        if backend is best or claim.savings.get(backend.name, 0) >= claim.savings.get(best.name, 0):
            if backend.name in claim.reasons:
                return claim.reasons[backend.name]
        elif claim.group is None:
            return f"{best.name} {claim.reasons.get(best.name, 'was better')}, but was busy"
        if claim.group is not None:
            return "spread over backends"
        return "first to free a slot" if waited else "ranked first" if backend is best else "best with a free slot"
