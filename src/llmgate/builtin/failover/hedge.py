"""A call whose backend has gone down or silent is also tried on another. The first to answer serves it.

The first try is not cut short, since a server that is shutting down or only busy may yet finish it.
"""

import asyncio
from typing import Any

from msgspec import Struct

from llmgate import Backend, Call, CallNext, Failure, Reply, State, Usage

_UNRESPONSIVE = (State.DOWN, State.SILENT, State.LOADING)


class Try(Struct, eq=False):
    """A try whose answer has not begun."""

    call: Call
    call_next: CallNext
    backend: Backend | None = None
    hedge: "Hedge | None" = None


class Hedges:
    def __init__(self, grace: float) -> None:
        self.unbegun: dict[Any, Try] = {}
        """By the task that waits for each."""
        self._running: dict[Any, Hedge] = {}
        self._grace = grace
        self._timers: dict[Backend, asyncio.TimerHandle] = {}

    def began(self, backend: Backend) -> None:
        """The current task has a slot on `backend`."""
        task = asyncio.current_task()
        if (current := self.unbegun.get(task) or self._running.get(task)) is not None:
            current.backend = backend

    def changed(self, backend: Backend) -> None:
        if backend.state not in _UNRESPONSIVE:
            if timer := self._timers.pop(backend, None):
                timer.cancel()
        elif backend not in self._timers:
            self._timers[backend] = asyncio.get_running_loop().call_later(self._grace, self._hedge_all, backend)

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _hedge_all(self, backend: Backend) -> None:
        del self._timers[backend]
        for task, stuck in self.unbegun.items():
            if (old := stuck.hedge) is not None and old.backend is backend and not old.answered:
                old.give_up()
            elif stuck.backend is not backend or (old is not None and not old.failed):
                continue
            stuck.hedge = hedge = Hedge(task, stuck.call, stuck.call_next, stuck.backend or backend)
            self._running[hedge.task] = hedge
            hedge.task.add_done_callback(self._running.pop)
        self.changed(backend)  # Again later, for those that find no other backend now.


class Hedge:
    """The second try. Its context is entered and left in a task of its own."""

    def __init__(self, waiting: asyncio.Task[Any], call: Call, call_next: CallNext, stuck_on: Backend) -> None:
        self._waiting: asyncio.Task[Any] | None = waiting
        self._call, self._stuck_on = call, stuck_on
        self.backend: Backend | None = None
        self._interrupted = self._served = False
        loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Reply] = loop.create_future()
        self._left: asyncio.Future[BaseException | None] = loop.create_future()
        elsewhere = {b.name for b in call.gateway.pool if b.state in _UNRESPONSIVE} | call.claim.avoid | {stuck_on.name}
        self.task = asyncio.create_task(self._run(call.with_claim(avoid=frozenset(elsewhere)), call_next))
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    @property
    def answered(self) -> bool:
        return self._reply.done()

    @property
    def failed(self) -> bool:
        return self.task.done() and not self._reply.done()

    async def outcome(self, error: BaseException) -> Reply | None:
        """Its reply, once the first try has ended with `error`. None if that error is to stand."""
        waiting, self._waiting = self._waiting, None
        assert waiting is not None
        if isinstance(error, asyncio.CancelledError) and self._interrupted:
            if waiting.uncancel() == 0:
                self._write_off(first=True)
                self._served = True
                return self._reply.result()
        elif isinstance(error, Exception):
            try:
                either: list[asyncio.Future[Any]] = [self._reply, self.task]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            except BaseException:
                self.give_up()
                raise
            self._served = self._reply.done()
            return self._reply.result() if self._served else None
        self.give_up()
        return None

    def give_up(self) -> None:
        self._waiting = None
        self.task.cancel()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._left.set_result(error)
        await asyncio.wait([self.task])
        if not self.task.cancelled() and (raised := self.task.exception()) is not None:
            raise raised
        return isinstance(error, Exception) and not self.task.cancelled()  # An `attempt` hook suppressed it.

    async def _run(self, call: Call, call_next: CallNext) -> None:
        try:
            async with call_next(call) as reply:
                self._reply.set_result(reply)
                if self._waiting is not None:
                    self._interrupted = True
                    self._waiting.cancel()
                if (error := await self._left) is not None:
                    raise error if isinstance(error, Exception) else asyncio.CancelledError
        finally:
            if not self._served:
                self._write_off(first=False)

    def _write_off(self, *, first: bool) -> None:
        """The try that lost is not the caller's to pay for."""
        for attempt in self._call.record.attempts:
            lost = attempt.outcome == "cancelled" and attempt.duration and attempt.first_event is None
            if lost and (attempt.backend == self._stuck_on.name) == first:
                attempt.outcome, attempt.usage, attempt.error = "failed", Usage(), "another backend answered first"
                attempt.failure = Failure.TIMEOUT if first else None
