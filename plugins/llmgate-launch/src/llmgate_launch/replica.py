"""One replica as every worker sees it: a backend in the pool, and a gate that calls wait at."""

from __future__ import annotations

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
    State,
    UpstreamRequest,
    UpstreamResponse,
)
from llmgate_launch.board import Board
from llmgate_launch.recipe import Recipe
from llmgate_launch.status import Phase, Status

LINGER_SECONDS = 0.25
"""A worker says that it is busy for this long after its last call, so that one from the queue can follow."""
DOUBT_SECONDS = 1
"""How long calls wait to hear that a server that stopped answering has died, and so will be restarted."""


class Replica:
    def __init__(self, recipe: Recipe, gateway: Gateway, board: Board) -> None:
        self.recipe, self.gateway, self.board = recipe, gateway, board
        self.name, self.identity = recipe.name, recipe.identity
        self.wanted, self.in_use = f"{self.identity}.wanted", f"{self.identity}.in-use"
        """Locks that each worker shares while it has calls that wait for the server, or calls on it."""
        self.status = Status()
        self.backend = self._backend()
        self._wanted, self._in_use = board.lock(self.wanted), board.lock(self.in_use)
        self._waiting = self._calls = 0
        self._last_call = -math.inf
        self._doubt: tuple[float, str] | None = None
        """When the pool found the running server down, and why."""
        self._news = asyncio.Event()
        gateway.pool.learn(self.backend, kind=recipe.likely_kind, slots=self.status.slots)

    @property
    def running(self) -> bool:
        return self.status.phase is Phase.RUNNING and self._doubt is None

    @property
    def finished(self) -> bool:
        """Whether it has left the pool, and its last call has ended."""
        return self.backend not in self.gateway.pool and not (self.backend.in_flight or self._waiting or self._calls)

    @contextlib.asynccontextmanager
    async def using(self, call: Call) -> AsyncIterator[None]:
        """Waits until the server runs, and keeps it running."""
        if not self._may_enter():
            await self._wait(call)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._last_call = monotonic()

    def revise(self, recipe: Recipe) -> None:
        """Takes settings that need no new process."""
        if recipe != self.recipe:
            self.recipe = recipe
            self._readdress()

    def tick(self) -> None:
        self.refresh()
        if not self._waiting:
            self._wanted.release()
        if self._calls:
            self._in_use.take(shared=True)  # It is held already, unless trouble made us let go.
        elif not (self.running and monotonic() - self._last_call < LINGER_SECONDS):
            self._in_use.release()
        self._wake()

    def refresh(self) -> None:
        """Brings the backend in line with the board."""
        before, self.status = self.status, self.board.read(self.identity)
        moved = self.status.port != before.port
        if moved:
            self._doubt = None
            self._readdress()
        if self.status != before:
            self._wake()
        pool, backend = self.gateway.pool, self.backend
        if backend.state is State.DRAINING:
            return
        if self.status.port:
            self._follow_the_pool(just_started=moved)
        elif not self.status.given_up:
            pool.set_state(backend, State.COLD)
        elif backend.state is not State.DOWN:
            pool.set_state(backend, State.DOWN, f"it keeps failing, and last {self.status.error}")

    def let_go(self) -> None:
        self._wanted.release()
        self._in_use.release()

    def _follow_the_pool(self, *, just_started: bool) -> None:
        """The failure table applies to a running server. But were it `down` at once, its queue would get 503s."""
        pool, backend = self.gateway.pool, self.backend
        if just_started or (backend.state is State.COLD and self._doubt is None):
            pool.set_state(backend, State.READY)
        elif backend.state is State.DOWN and self._doubt is None:
            self._doubt = monotonic(), backend.note
            pool.set_state(backend, State.COLD)
        elif backend.state is State.COLD and self._doubt and monotonic() > self._doubt[0] + DOUBT_SECONDS:
            pool.set_state(backend, State.DOWN, self._doubt[1])
        elif backend.state is State.READY:
            self._doubt = None

    def _may_enter(self) -> bool:
        if not self._in_use.held:
            if not (self.running and self._in_use.take(shared=True)):
                return False
            self.refresh()  # It may have begun to stop just before we had the lock. From now on it cannot.
        return self.running

    async def _wait(self, call: Call) -> None:
        assert call.lease is not None
        began, patience = monotonic(), self.gateway.limits.wait_seconds + self.recipe.server.start_timeout
        call.client.queued()
        self._waiting += 1
        try:
            async with asyncio.timeout(None if call.claim.background or call.claim.started else patience):
                while not self._may_enter():
                    if self.status.given_up or self.status.failed_to_start_at > began:
                        raise self._unavailable(Failure.UNREACHABLE, "could not be started. The gateway's log says why")
                    if self.gateway.pool.get(self.name) not in (None, self.backend):
                        # It may never be ready, and its successor cannot start until it stops. `failover` goes there.
                        raise self._unavailable(Failure.BUSY, "was replaced while it was starting")
                    self._wanted.take(shared=True)
                    await self._news.wait()
        except TimeoutError:
            message = f"Backend {self.name!r} was still {self.status.phase} after {patience:g} s."
            raise NoBackendError(message, code="queue_timeout") from None
        finally:
            self._waiting -= 1
            call.lease.waited += monotonic() - began

    def _unavailable(self, failure: Failure, why: str) -> BackendError:
        message = f"Backend {self.name!r} {why}."
        error = BackendError(failure, message, status=503, code="launch_failed", retry_after=1)
        error.backend = self.backend
        return error

    def _wake(self) -> None:
        self._news.set()
        self._news.clear()

    def _backend(self) -> Backend:
        if self.status.port:
            return self.recipe.backend(f"127.0.0.1:{self.status.port}")
        return self.recipe.backend("not-running", transport=_Nowhere())

    def _readdress(self) -> None:
        pool, backend = self.gateway.pool, self.backend
        if backend in pool:
            pool.reconfigure(backend, self._backend())
        else:
            backend.adopt(self._backend())
        # The same command will state the same slots when it next runs.
        slots = self.status.slots if self.status.port else backend.slots or 1
        pool.learn(backend, slots=slots, kind=backend.kind or self.recipe.likely_kind)


class _Nowhere:
    """The transport of a server that is not running. Another program may have its old port by now."""

    async def send(self, request: UpstreamRequest) -> UpstreamResponse:
        raise BackendError(Failure.UNREACHABLE, "it is not running")

    async def aclose(self) -> None:
        pass
