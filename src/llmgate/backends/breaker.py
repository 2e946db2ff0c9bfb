"""Takes a failing backend out of use, and lets it back in: the last column of the failure table."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import TYPE_CHECKING

from llmgate.backends.backend import Backend, State
from llmgate.concurrency import backoff
from llmgate.errors import BackendError, Failure

if TYPE_CHECKING:
    from llmgate.backends.pool import Pool

FIRST_BACK_OFF = 0.5
LONGEST_BACK_OFF = 30.0
PATH_BACK_OFF = 1.0
MOST_OWN_FAILURES = 3


class CircuitBreaker:
    def __init__(self, backend: Backend, pool: Pool) -> None:
        self.epoch = 0
        """Rises with each change of state, so that calls sent before it cannot cause the same change again."""
        self._backend = backend
        self._pool = pool
        self._back_offs = 0
        self._own_failures = 0
        self._timer: asyncio.TimerHandle | None = None
        self._model_pauses: Counter[str] = Counter()
        self._model_timers: dict[str, asyncio.TimerHandle] = {}

    def succeeded(self, model: str) -> None:
        if self._model_pauses and model not in self._model_timers:
            del self._model_pauses[model]
        if self._backend.state is State.READY:
            self._back_offs = self._own_failures = 0
            self._backend.note = ""
        elif self._backend.state is State.SILENT:
            self._pool.set_state(self._backend, State.READY)

    def failed(self, error: BackendError, cause: str, epoch: int, model: str, path: str) -> None:
        backend, failure = self._backend, error.failure
        if epoch != self.epoch or backend.state not in (State.READY, State.BACKED_OFF, State.SILENT):
            return
        if failure in (Failure.UNREACHABLE, Failure.DIED):
            self._open(State.DOWN, cause)
        elif failure is Failure.PATH:
            self._open(State.BACKED_OFF, cause, PATH_BACK_OFF)
        elif failure is Failure.BUSY and model and len(backend.models) > 1 and self._limits_each_model(model):
            self._pause_model(model, cause, error.retry_after)
        elif failure is Failure.BUSY:
            self._open(State.BACKED_OFF, cause, error.retry_after)
        elif failure is Failure.NO_ROUTE:
            self._pool.found_missing(backend, path)
        elif failure is Failure.MISCONFIGURED:
            self._pool.note(backend, cause)
            self._pool.restarts.suspect(backend)

    def failed_where_another_succeeded(self) -> None:
        """Then the call itself was not the cause."""
        self._own_failures += 1
        if self._own_failures >= MOST_OWN_FAILURES and self._backend.state is State.READY:
            self._open(State.BACKED_OFF, "it fails calls that others serve")

    def state_changed(self, state: State) -> None:
        # Silence settles nothing, so the failures of the calls that it holds must still count.
        self.epoch += State.SILENT not in (state, self._backend.state) or state is State.DOWN
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        """Ends every back-off now, as when its timer would not outlive the event loop."""
        self._end_back_off()
        for model in list(self._model_timers):
            self._end_pause(model)

    def _limits_each_model(self, model: str) -> bool:
        backend = self._backend
        return backend.server_kind.hosted or backend.listed_name(model) in backend.remote_models

    def _open(self, state: State, cause: str, seconds: float | None = None) -> None:
        self._pool.set_state(self._backend, state, cause)
        if state is State.BACKED_OFF or not self._backend.probed:
            seconds = seconds or backoff(self._back_offs, FIRST_BACK_OFF, LONGEST_BACK_OFF)
            self._back_offs += 1
            self._timer = asyncio.get_running_loop().call_later(seconds, self._end_back_off)

    def _end_back_off(self) -> None:
        if self._timer is not None:
            self._pool.set_state(self._backend, State.READY)

    def _pause_model(self, model: str, cause: str, seconds: float | None) -> None:
        if model not in self._model_timers:
            seconds = seconds or backoff(self._model_pauses[model], FIRST_BACK_OFF, LONGEST_BACK_OFF)
            self._model_pauses[model] += 1
            self._model_timers[model] = asyncio.get_running_loop().call_later(seconds, self._end_pause, model)
            self._pool.learn(self._backend, paused_models=frozenset(self._model_timers))
            self._pool.note(self._backend, f"{cause} for the model {model!r}")

    def _end_pause(self, model: str) -> None:
        self._model_timers.pop(model).cancel()
        self._pool.learn(self._backend, paused_models=frozenset(self._model_timers))
