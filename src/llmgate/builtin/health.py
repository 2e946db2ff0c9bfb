"""Learns what each backend is and has, and keeps watching it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from time import monotonic

from anyio import move_on_after
from anyio.abc import TaskGroup

from llmgate import Backend, BackendError, Failure, Gateway, Pool, Probe, Seconds, State, checked, fan_out, hookimpl

logger = logging.getLogger("llmgate")
_UNWATCHED = (State.COLD, State.DRAINING)


class Health:
    """Discovers each backend's kind, models, slots and context, and readmits it after a failure."""

    @checked
    def __init__(
        self,
        interval: Seconds = 2,
        retry_interval: Seconds = 1,
        discover_interval: Seconds = 30,
        timeout: Seconds = 5,
        silent_after: Seconds = 2,
    ) -> None:
        self.interval = interval
        self.retry_interval = retry_interval
        self.discover_interval = discover_interval
        self.timeout = timeout
        self.silent_after = silent_after

    @hookimpl
    @contextlib.asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        watches: dict[Backend, _Watch] = {}

        def changed(backend: Backend, tasks: TaskGroup) -> None:
            if backend not in gateway.pool:
                if watch := watches.pop(backend, None):
                    watch.wake.set()
            elif backend in watches:
                watches[backend].on_change()
            elif not (backend.transport is not None and backend.models_known):
                # A plugin's own transport need not lead to a server that has these routes.
                watches[backend] = _Watch(self, gateway.pool, backend)
                if gateway.running and backend.models_known and not backend.probed:
                    watches[backend].guess_slots(1)
                gateway.pool.learn(backend, probed=True)
                tasks.start_soon(watches[backend].run)

        async with fan_out() as tasks:
            unwatch = gateway.pool.watch(lambda backend: changed(backend, tasks))
            try:
                for backend in gateway.pool:
                    changed(backend, tasks)
                # The first request must not race discovery, nor a silent backend hold up the start for long.
                with move_on_after(self.timeout + 1):
                    for watch in list(watches.values()):
                        await watch.probed_once.wait()
                yield
            finally:
                unwatch()


class _Watch:
    def __init__(self, plugin: Health, pool: Pool, backend: Backend) -> None:
        self.probed_once = asyncio.Event()
        self.wake = asyncio.Event()
        self._plugin = plugin
        self._pool = pool
        self._backend = backend
        self._probe = Probe(pool, backend, plugin.timeout)
        self._slots_guessed = False
        self._discover_at = 0.0
        self._before = backend.state, backend.evictions
        self._seen = (backend.state, backend.revision, backend.slots, backend.models)

    def on_change(self) -> None:
        """Someone else changed the backend, so the next probe should come sooner."""
        backend, (state, revision, slots, models) = self._backend, self._seen
        self._seen = (backend.state, backend.revision, backend.slots, backend.models)
        if reconfigured := revision != backend.revision:
            # What the operator has just stopped stating holds until the next probe.
            if slots:
                self.guess_slots(slots)
            if models and not backend.models:
                self._pool.learn(backend, models=models)
        if reconfigured or (state in _UNWATCHED and self._backend.state is not state):
            self._discover_at = 0
            self.wake.set()
        elif self._backend.state is State.DOWN and state is not State.DOWN:
            self.wake.set()

    def guess_slots(self, slots: int) -> None:
        """With no limit, it would get the whole queue before it had said how many it has."""
        if self._backend.slots is None and self._backend.state is not State.COLD:
            self._slots_guessed = True
            self._pool.learn(self._backend, slots=slots)

    async def run(self) -> None:
        plugin, backend = self._plugin, self._backend
        try:
            while backend in self._pool:
                if backend.state not in _UNWATCHED:
                    self._pool.learn(backend, probed=True)
                    guessed = self._slots_guessed
                    await self._check()
                    if guessed and self._slots_guessed:  # The probe failed, so the guess must not stay.
                        self._slots_guessed = False
                        self._pool.learn(backend, slots=None)
                self.probed_once.set()
                self.wake.clear()
                if (backend.live and backend.models_known) or backend.state is State.DRAINING:
                    with move_on_after(plugin.discover_interval if self._hosted_api() else plugin.interval):
                        await self.wake.wait()
                    if not self._discover_at:
                        continue
                if not (backend.live and backend.models_known):
                    await asyncio.sleep(plugin.retry_interval)
        finally:
            self._pool.learn(backend, probed=False)

    def _hosted_api(self) -> bool:
        """It has no cheap probe. Unless it has gone silent, it is asked only now and then."""
        backend = self._backend
        return bool(backend.kind) and backend.server_kind.hosted and backend.state is not State.SILENT

    async def _check(self) -> None:
        backend, pool = self._backend, self._pool
        self._before, returning = (backend.state, backend.evictions), not backend.live
        state, note, backend.heard = State.READY, "", False
        patience = self._plugin.timeout if self._hosted_api() else self._plugin.silent_after
        timer = asyncio.get_running_loop().call_later(patience, self._mark_silent)
        try:
            await self._ask(returning)
        except BackendError as error:
            if error.failure is Failure.TIMEOUT and backend.live and backend.models_known:
                return self._mark_silent()  # Busy is not dead.
            if error.failure is Failure.PATH and (backend.models_known or backend.in_flight):
                return None if backend.in_flight else pool.note(backend, error.message)
            if error.failure is Failure.MISCONFIGURED:
                pool.note(backend, error.message)
            else:
                state, note = State.LOADING if error.failure is Failure.BUSY else State.DOWN, error.message
        except Exception:
            logger.exception("Probing %r failed: its answer is malformed, or a server kind has a bug.", backend.name)
            return pool.note(backend, "its answer to a probe could not be read")
        finally:
            timer.cancel()
        # Only if nothing newer is known. A back-off ends by its own clock: a server can be well and too busy.
        news = returning or state is not State.READY or backend.state is State.SILENT
        if news and self._before == (backend.state, backend.evictions):
            pool.set_state(backend, state, note)
            if state is State.LOADING:
                pool.note(backend, note)

    def _mark_silent(self) -> None:
        backend = self._backend
        if backend.state is State.READY and backend.models_known and not backend.heard:
            self._pool.set_state(backend, State.SILENT, "it does not answer probes")
            self._before = backend.state, backend.evictions

    async def _ask(self, returning: bool) -> None:
        backend = self._backend
        # What is loaded on demand changes from minute to minute. A server that takes any name would hide a new model.
        changeable = backend.on_demand or not backend.server_kind.echoes_model
        if returning or changeable or monotonic() >= self._discover_at:
            facts = await self._probe.discover(identify=returning)  # What comes back may be another server.
            if self._slots_guessed:
                facts.setdefault("slots", None)
                self._slots_guessed = False
            self._pool.learn(backend, **facts)
            self._discover_at = monotonic() + self._plugin.discover_interval
            if backend.server_kind.hosted:
                return
        await self._probe.ping()  # A server may list its models while it can serve none.
