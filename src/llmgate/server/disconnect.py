"""Cancels a call when its client hangs up, or when the gateway stops."""

import asyncio
from collections.abc import Callable
from time import monotonic

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from llmgate.errors import GatewayError
from llmgate.server.outbox import Outbox

# Only calls older than this get a listener task. One for every call costs 8% more CPU (see docs/benchmarks.md).
YOUNG_SECONDS = 0.05


class DisconnectWatches:
    """The watches of one gateway's running calls."""

    def __init__(self) -> None:
        self.young: dict[DisconnectWatch, float] = {}
        self.listening: set[DisconnectWatch] = set()
        self.flushing: set[Outbox] = set()
        """Of the calls that have only to wait until their client has read the rest."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, watch: "DisconnectWatch") -> None:
        self.young[watch] = monotonic()
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(YOUNG_SECONDS, self._sweep)

    def cancel_all(self, error: Callable[[], GatewayError]) -> None:
        for watch in (*self.young, *self.listening):
            watch.cancel(error())
        for outbox in self.flushing:
            outbox.close()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _sweep(self) -> None:
        added_before = monotonic() - YOUNG_SECONDS
        for watch in [watch for watch, added in self.young.items() if added < added_before]:
            watch.listen()
        self._timer = asyncio.get_running_loop().call_later(YOUNG_SECONDS, self._sweep) if self.young else None


class DisconnectWatch:
    """A context manager that cancels its task, as `asyncio.timeout` does. It raises `ClientDisconnect` instead."""

    _task: asyncio.Task[object] | None = None
    _listener: asyncio.Task[None] | None = None
    _cause: Exception | None = None

    def __init__(self, watches: DisconnectWatches, receive: Receive) -> None:
        self._watches = watches
        self._receive = receive

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self._watches.add(self)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._task and self.stop_watching() and kind is asyncio.CancelledError and self._cause is not None:
            raise self._cause from None

    def listen(self) -> None:
        if self._task is not None and self._listener is None:
            del self._watches.young[self]
            self._watches.listening.add(self)
            self._listener = asyncio.create_task(self._wait_for_disconnect())

    def cancel(self, error: GatewayError | None = None) -> None:
        """`error` is for a client that is still there to be told."""
        if self._task is not None and self._cause is None:
            self._cause = error or ClientDisconnect()
            self._task.cancel()

    def stop_watching(self) -> bool:
        """Returns whether the task had been cancelled from here, and by nobody else."""
        task, self._task = self._task, None
        if task is None:
            return False
        if self._listener is None:
            del self._watches.young[self]
        else:
            self._watches.listening.discard(self)
            self._listener.cancel()
            self._listener = None
        return self._cause is not None and task.uncancel() == 0

    async def _wait_for_disconnect(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self.cancel()
