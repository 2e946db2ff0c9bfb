"""One replica as every worker sees it: a backend in the pool, whose calls wait until its server runs."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from time import monotonic

from llmgate import (
    Backend,
    BackendError,
    Call,
    Failure,
    Gateway,
    NoBackendError,
    Retry,
    State,
    UpstreamRequest,
    UpstreamResponse,
)
from llmgate_launch.shared_state import SharedState
from llmgate_launch.spec import Spec
from llmgate_launch.status import Phase, Status

LINGER_SECONDS = 0.25
"""A worker says that it is busy for this long after its last call, so that one from the queue can follow."""
DOWN_GRACE_SECONDS = 1
"""How long a server that stops answering keeps its queue, in case it has died and will be restarted."""


class Replica:
    def __init__(self, spec: Spec, gateway: Gateway, shared: SharedState) -> None:
        self.spec, self.gateway, self.shared = spec, gateway, shared
        self.name, self.identity = spec.name, spec.identity
        self.wanted, self.in_use = f"{self.identity}.wanted", f"{self.identity}.in-use"
        """Locks that each worker shares while it has calls that wait for the server, or calls on it."""
        self.unload = f"{self.identity}.unload"
        """A flag that any worker sets to ask for a stop. The owner clears it once the server has stopped."""
        self.status = Status()
        self.backend = self._backend()
        self._wanted, self._in_use = shared.lock(self.wanted), shared.lock(self.in_use)
        self._waiting = self._calls = 0
        self._last_call = -math.inf
        self._found_down: tuple[float, str] | None = None
        """Set if the pool found the running server down: when its grace period ends, and the cause."""
        self._changed = asyncio.Event()
        gateway.pool.learn(self.backend, kind=spec.likely_kind(gateway.pool), slots=self.status.slots)

    @property
    def running(self) -> bool:
        return self.status.phase is Phase.RUNNING and self._found_down is None

    @property
    def finished(self) -> bool:
        """Whether it has left the pool, and its last call has ended."""
        return self.backend not in self.gateway.pool and not (self.backend.in_flight or self._waiting or self._calls)

    @contextlib.asynccontextmanager
    async def serving(self, call: Call) -> AsyncIterator[None]:
        """Waits until the server runs, and keeps it running."""
        if not self._try_acquire():
            await self._wait(call)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._last_call = monotonic()

    def update(self, spec: Spec) -> None:
        """Applies settings that need no new process."""
        if spec != self.spec:
            self.spec = spec
            self._reconfigure_backend()

    def poll(self) -> None:
        self.refresh()
        if not self._waiting:
            self._wanted.release()
        if self._calls:
            self._in_use.take(shared=True)  # It is held already, unless an error made us release it.
        elif not (self.running and monotonic() - self._last_call < LINGER_SECONDS):
            self._in_use.release()
        self._notify()

    def refresh(self) -> None:
        """Updates the backend from the shared status."""
        before, self.status = self.status, self.shared.read(self.identity)
        moved = (self.status.port, self.status.key) != (before.port, before.key)
        if moved:
            self._found_down = None
            self._reconfigure_backend()
        if self.status != before:
            self._notify()
        pool, backend = self.gateway.pool, self.backend
        if backend.state is State.DRAINING:
            return
        if self.status.port:
            self._update_running_state(just_started=moved)
        elif not self.status.given_up:
            pool.set_state(backend, State.COLD)
        elif backend.state is not State.DOWN:
            pool.set_state(backend, State.DOWN, f"it keeps failing, and last {self.status.error}")

    def release_locks(self) -> None:
        self._wanted.release()
        self._in_use.release()

    def _update_running_state(self, *, just_started: bool) -> None:
        """A failed server is `cold` for a grace period first, because `down` would give its queued calls 503s."""
        pool, backend = self.gateway.pool, self.backend
        if just_started or (backend.state is State.COLD and self._found_down is None):
            pool.set_state(backend, State.READY)
        elif backend.state is State.DOWN and self._found_down is None:
            self._found_down = monotonic() + DOWN_GRACE_SECONDS, backend.note
            pool.set_state(backend, State.COLD)
        elif backend.state is State.COLD and self._found_down and monotonic() > self._found_down[0]:
            pool.set_state(backend, State.DOWN, self._found_down[1])
        elif backend.state is State.READY:
            self._found_down = None

    def _try_acquire(self) -> bool:
        if not self._in_use.held:
            if not (self.running and self._in_use.take(shared=True)):
                return False
            self.refresh()  # It may have begun to stop just before we had the lock. From now on it cannot.
        return self.running

    async def _wait(self, call: Call) -> None:
        assert call.lease is not None
        began, timeout = monotonic(), self.gateway.limits.wait_seconds + self.spec.server.start_timeout
        call.client.queued()
        self._waiting += 1
        try:
            async with asyncio.timeout(None if call.claim.background or call.claim.started else timeout):
                while not self._try_acquire():
                    if self.status.given_up or self.status.failed_to_start_at > began:
                        raise self._unavailable(Failure.UNREACHABLE, "could not be started. The gateway's log says why")
                    if self.gateway.pool.get(self.name) not in (None, self.backend):
                        # It may never be ready, and its successor cannot start until it stops. `failover` goes there.
                        raise self._unavailable(Failure.BUSY, "was replaced while it was starting")
                    self._wanted.take(shared=True)
                    await self._changed.wait()
        except TimeoutError:
            message = f"Backend {self.name!r} was still {self.status.phase} after {timeout:g} s."
            raise NoBackendError(message, code="queue_timeout", retry=Retry.OTHER_MODEL | Retry.WAIT) from None
        finally:
            self._waiting -= 1
            call.lease.waited += monotonic() - began

    def _unavailable(self, failure: Failure, why: str) -> BackendError:
        message = f"Backend {self.name!r} {why}."
        return BackendError(failure, message, status=503, code="launch_failed", retry_after=1, backend=self.backend)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _backend(self) -> Backend:
        if self.status.port:
            return self.spec.with_key(self.status.key).backend(self.spec.url(self.status.port))
        return self.spec.backend("not-running", transport=_StoppedTransport())

    def _reconfigure_backend(self) -> None:
        pool, backend = self.gateway.pool, self.backend
        pool.reconfigure(backend, self._backend())
        # The same command will state the same slots when it next runs.
        slots = self.status.slots if self.status.port else backend.slots or 1
        pool.learn(backend, slots=slots, kind=backend.kind or self.spec.likely_kind(pool))


class _StoppedTransport:
    """The transport of a server that is not running. Another program may have its old port by now."""

    async def send(self, request: UpstreamRequest) -> UpstreamResponse:
        raise BackendError(Failure.UNREACHABLE, "it is not running")

    async def aclose(self) -> None:
        pass
