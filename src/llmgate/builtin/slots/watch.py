"""Asks each server that batches for its load: every second or two, and more often while calls wait on the answer."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from time import monotonic

from anyio import move_on_after

from llmgate import Backend, BackendError, Gateway, Load, Probe, State, fan_out
from llmgate.builtin.slots.ranks.rank import Rank
from llmgate.builtin.slots.scheduler import Scheduler
from llmgate.builtin.slots.tokens.review import review

logger = logging.getLogger("llmgate")

IDLE_INTERVAL, INTERVAL, SHORT_INTERVAL = 2.0, 1.0, 0.1
_TRUSTED_SECONDS = 10.0
"""How long a report stands while the server gives no newer one."""


@asynccontextmanager
async def watching(gateway: Gateway, scheduler: Scheduler, *, enabled: bool) -> AsyncIterator[None]:
    """Around a reload two of these run, and only the newer one acts."""
    pool, watcher = gateway.pool, _Watcher(gateway, scheduler, enabled)
    running: list[_Watcher] = gateway.stores.kept.setdefault("slots.watchers", [])

    def changed(backend: Backend) -> None:
        if watcher is running[-1] and (watch := watcher.follow(backend)):
            tasks.start_soon(watch.run)

    async with fan_out() as tasks:
        running.append(watcher)
        watcher.changed, unwatch = changed, pool.watch(changed)
        try:
            for backend in pool:
                changed(backend)
            with move_on_after(INTERVAL):
                for watch in list(watcher.watches.values()):
                    await watch.asked_once.wait()
            tasks.start_soon(watcher.run)
            yield
        finally:
            unwatch()
            running.remove(watcher)
            for backend in pool:
                if running:
                    running[-1].changed(backend)
                else:
                    pool.learn(backend, token_scheduled=False)


class _Watcher:
    def __init__(self, gateway: Gateway, scheduler: Scheduler, enabled: bool) -> None:
        self.watches: dict[Backend, _Watch] = {}
        self.changed: Callable[[Backend], None] = lambda backend: None
        self._gateway, self._scheduler, self._enabled = gateway, scheduler, enabled
        scheduler.peers.find = self._find

    def follow(self, backend: Backend) -> "_Watch | None":
        """Returns a watch that has yet to be run, if the backend needs one."""
        pool = self._gateway.pool
        wanted = self._enabled and backend in pool and backend.server_kind.batches and not backend.on_demand
        if backend.token_scheduled != wanted:
            pool.learn(backend, token_scheduled=wanted)
        if not wanted:
            backend.loads = ()
            if watch := self.watches.pop(backend, None):
                watch.stopped = True
        elif backend not in self.watches:
            return self.watches.setdefault(backend, _Watch(self._gateway, self._scheduler, backend))
        return None

    async def run(self) -> None:
        scheduler = self._scheduler
        while True:
            if self.watches:
                scheduler.peers.use(self._gateway.stores.broadcast)
                scheduler.peers.confirm()
                scheduler.placement.reorder(scheduler.policy)
                queues = [scheduler.queues[backend] for backend in self.watches]
                review(queues, scheduler.placement.returning(), INTERVAL, monotonic())
            await asyncio.sleep(INTERVAL)

    def _find(self, name: str, number: int | None) -> Rank | None:
        backend = self._gateway.pool.get(name)
        ranks = self._scheduler.queues[backend].tokens.ranks if backend and backend.token_scheduled else ()
        return next((rank for rank in ranks if rank.number == number), None)


class _Watch:
    def __init__(self, gateway: Gateway, scheduler: Scheduler, backend: Backend) -> None:
        self.asked_once = asyncio.Event()
        self.stopped = False
        self._scheduler, self._backend, self._queue = scheduler, backend, scheduler.queues[backend]
        self._probe = Probe(gateway.pool, backend)
        self._evictions = backend.evictions
        self._answered = monotonic()
        self._waiter_came = asyncio.Event()

    async def run(self) -> None:
        while not self.stopped:
            self._queue.tokens.on_waiter = self._waiter_came.set
            asked = monotonic()
            await self._ask(asked)
            self.asked_once.set()
            await self._pause(asked)

    async def _pause(self, asked: float) -> None:
        ranks, listed = self._queue.tokens.ranks, self._scheduler.placement.listed
        if self._queue not in listed:
            self._waiter_came.clear()
            with move_on_after(INTERVAL if any(rank.calls for rank in ranks) else IDLE_INTERVAL):
                await self._waiter_came.wait()
        while self._queue in listed or monotonic() < asked + INTERVAL:
            await asyncio.sleep(SHORT_INTERVAL)
            now = monotonic()
            if now >= asked + INTERVAL or (self._queue in listed and any(rank.needs_report(now) for rank in ranks)):
                return

    async def _ask(self, asked: float) -> None:
        backend, tokens = self._backend, self._queue.tokens
        loads: Sequence[Load] = ()
        if self._evictions != backend.evictions:
            self._evictions, self._answered = backend.evictions, asked - _TRUSTED_SECONDS
            tokens.forget_caches()
        if backend.probed and backend.live and backend.state is not State.COLD:
            try:
                loads = await backend.server_kind.load(self._probe)
            except (BackendError, ValueError) as error:
                logger.debug("Backend %r did not give its load: %s.", backend.name, type(error).__name__)
            except Exception:
                logger.exception("Asking %r for its load failed: a server kind has a bug.", backend.name)
            if loads:
                self._answered = monotonic()
            elif asked - self._answered < _TRUSTED_SECONDS:
                return
        if not self.stopped:
            backend.loads = loads
            tokens.report(loads, asked, monotonic())
            self._scheduler.reconsider()
