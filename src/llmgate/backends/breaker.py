"""Takes a failing backend out of use, and lets it back in: the last column of the failure table."""

import asyncio
from collections.abc import Callable

from llmgate.backends.backend import Backend, State
from llmgate.concurrency import backoff
from llmgate.errors import BackendError, Failure

FIRST_BACK_OFF = 0.5
LONGEST_BACK_OFF = 30.0
PATH_BACK_OFF = 1.0
MOST_OWN_FAILURES = 3


class CircuitBreaker:
    def __init__(self, backend: Backend, set_state: Callable[[State, str], None], note: Callable[[str], None]) -> None:
        self.epoch = 0
        """Rises with each change of state, so that calls sent before it cannot cause the same change again."""
        self._backend = backend
        self._set_state = set_state
        self._note = note
        self._back_offs = 0
        self._own_failures = 0
        self._timer: asyncio.TimerHandle | None = None

    def succeeded(self) -> None:
        if self._backend.state is State.READY:
            self._back_offs = self._own_failures = 0
            self._backend.note = ""

    def failed(self, error: BackendError, cause: str, epoch: int) -> None:
        if epoch != self.epoch or self._backend.state not in (State.READY, State.BACKED_OFF):
            return
        if error.failure in (Failure.UNREACHABLE, Failure.DIED):
            self._open(State.DOWN, cause)
        elif error.failure is Failure.PATH:
            self._open(State.BACKED_OFF, cause, PATH_BACK_OFF)
        elif error.failure is Failure.BUSY:
            self._open(State.BACKED_OFF, cause, error.retry_after)
        elif error.failure is Failure.MISCONFIGURED:
            self._note(cause)

    def failed_where_another_succeeded(self) -> None:
        """Then the call itself was not the cause."""
        self._own_failures += 1
        if self._own_failures >= MOST_OWN_FAILURES and self._backend.state is State.READY:
            self._open(State.BACKED_OFF, "it fails calls that others serve")

    def state_changed(self) -> None:
        self.epoch += 1
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        """Ends a back-off now, as when its timer would not outlive the event loop."""
        if self._timer is not None:
            self._set_state(State.READY, "")

    def _open(self, state: State, cause: str, seconds: float | None = None) -> None:
        self._set_state(state, cause)
        if state is State.BACKED_OFF or not self._backend.probed:
            seconds = seconds or backoff(self._back_offs, FIRST_BACK_OFF, LONGEST_BACK_OFF)
            self._back_offs += 1
            self._timer = asyncio.get_running_loop().call_later(seconds, self.close)
