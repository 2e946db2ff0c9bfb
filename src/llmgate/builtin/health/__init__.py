"""Learns what each backend is and has, and keeps watching it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

from anyio.abc import TaskGroup

from llmgate import Backend, BackendError, Failure, Gateway, Pool, Seconds, State, checked, fan_out, hookimpl
from llmgate.builtin.health.probes import LoadingError, Prober, RefusedError

logger = logging.getLogger("llmgate")
_UNWATCHED = (State.COLD, State.DRAINING)


class Health:
    """Discovers each backend's kind, models, slots and context, and readmits it after a failure."""

    @checked
    def __init__(
        self, interval: Seconds = 5, retry_interval: Seconds = 1, discover_interval: Seconds = 30, timeout: Seconds = 5
    ) -> None:
        self.interval = interval
        self.retry_interval = retry_interval
        self.discover_interval = discover_interval
        self.timeout = timeout

    @hookimpl
    @contextlib.asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        watches: dict[Backend, _Watch] = {}

        def changed(backend: Backend, tasks: TaskGroup) -> None:
            if backend not in gateway.pool:
                if watch := watches.pop(backend, None):
                    watch.wake.set()
            elif backend in watches:
                watches[backend].notice()
            elif not (hasattr(backend.options["transport"], "send") and backend.known):
                # A plugin's own transport need not lead to a server that has these routes.
                watches[backend] = _Watch(self, gateway.pool, backend)
                if gateway.running and backend.known and not backend.probed:
                    watches[backend].guess_slots(1)
                gateway.pool.learn(backend, probed=True)
                tasks.start_soon(watches[backend].run)

        async with fan_out() as tasks:
            unwatch = gateway.pool.watch(lambda backend: changed(backend, tasks))
            try:
                for backend in gateway.pool:
                    changed(backend, tasks)
                # The first request must not race discovery, nor a silent backend hold up the start for long.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.timeout + 1):
                        for watch in list(watches.values()):
                            await watch.looked.wait()
                yield
            finally:
                unwatch()


class _Watch:
    def __init__(self, plugin: Health, pool: Pool, backend: Backend) -> None:
        self.looked = asyncio.Event()
        self.wake = asyncio.Event()
        self._plugin = plugin
        self._pool = pool
        self._backend = backend
        self._prober = Prober(pool, backend, plugin.timeout)
        self._discover_at = 0.0
        self._seen = (backend.state, backend.options, backend.models)

    def notice(self) -> None:
        """Someone else changed the backend, so the next look should come sooner."""
        state, options, models = self._seen
        self._seen = (self._backend.state, self._backend.options, self._backend.models)
        if reconfigured := options is not self._backend.options:
            self._keep_until_probed(options, models)
        if reconfigured or (state in _UNWATCHED and self._backend.state is not state):
            self._discover_at = 0
            self.wake.set()
        elif self._backend.state is State.DOWN and state is not State.DOWN:
            self.wake.set()

    def guess_slots(self, slots: int) -> None:
        """With no limit, it would get the whole queue before it had said how many it has."""
        if self._backend.slots is None and self._backend.state is not State.COLD:
            self._prober.guessed_slots = True
            self._pool.learn(self._backend, slots=slots)

    def _keep_until_probed(self, old: dict[str, Any], models: dict[str, str]) -> None:
        """What the operator has just stopped saying."""
        if old["slots"]:
            self.guess_slots(old["slots"])
        if old["models"] and not self._backend.models:
            self._pool.learn(self._backend, models=models)

    async def run(self) -> None:
        plugin, backend = self._plugin, self._backend
        try:
            while backend in self._pool:
                if backend.state not in _UNWATCHED:
                    self._pool.learn(backend, probed=True)
                    guessed = self._prober.guessed_slots
                    await self._look()
                    if guessed and self._prober.guessed_slots:  # It would not say.
                        self._prober.guessed_slots = False
                        self._pool.learn(backend, slots=None)
                self.looked.set()
                self.wake.clear()
                if (backend.live and backend.known) or backend.state is State.DRAINING:
                    with contextlib.suppress(TimeoutError):
                        # A hosted API has no cheap probe.
                        async with asyncio.timeout(
                            plugin.discover_interval if backend.kind == "openai" else plugin.interval
                        ):
                            await self.wake.wait()
                    if not self._discover_at:
                        continue
                if not (backend.live and backend.known):
                    await asyncio.sleep(plugin.retry_interval)
        finally:
            self._pool.learn(backend, probed=False)

    async def _look(self) -> None:
        backend, pool = self._backend, self._pool
        before, returning = (backend.state, backend.evictions), not backend.live
        state, note = State.READY, ""
        try:
            if returning or monotonic() >= self._discover_at:
                # What comes back may be another server, with other models or slots.
                await self._prober.discover(identify=returning)
                self._discover_at = monotonic() + self._plugin.discover_interval
            else:
                await self._prober.ping()
        except LoadingError:
            state, note = State.LOADING, "it says that it is not ready"
        except RefusedError as error:
            pool.note(backend, str(error))
        except BackendError as error:
            busy_or_our_path = error.failure is Failure.PATH or (backend.in_flight and error.failure is Failure.TIMEOUT)
            if busy_or_our_path and (backend.known or backend.in_flight):
                return None if backend.in_flight else pool.note(backend, error.message)
            state, note = State.DOWN, error.message
        except Exception:
            logger.exception("Backend %r gave a probe an answer that could not be read.", backend.name)
            return pool.note(backend, "its answer to a probe could not be read")
        # Only if nothing newer is known. A back-off ends by its own clock: a server can be well and too busy.
        if before == (backend.state, backend.evictions) and (returning or state is not State.READY):
            pool.set_state(backend, state, note)
            if state is State.LOADING:
                pool.note(backend, note)
