"""Keeps blocking work off the event loop."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGEST_BATCH = 500


class DaemonThreads:
    """Runs work in daemon threads of its own, and abandons it if cancelled.

    A database that hangs would use up a shared pool's threads, and any pool would wait for them at exit.
    """

    def __init__(self, limit: int = 1) -> None:
        self._semaphore = asyncio.Semaphore(limit)

    async def run(self, work: Callable[..., Result], *arguments: object) -> Result:
        outcome: Future[Result] = Future()

        def perform() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work(*arguments))
                except Exception as error:
                    outcome.set_exception(error)

        async with self._semaphore:
            threading.Thread(target=perform, name="llmgate-ledger", daemon=True).start()
            return await asyncio.wrap_future(outcome)


class Batcher(Generic[Item, Result]):
    """Gives a thread the items that came while it was busy, for one transaction. Results are optional."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Result] | None]) -> None:
        self._work = work
        self._threads = DaemonThreads()
        self._wakeup = asyncio.Event()
        self.unfinished: dict[asyncio.Future[Result], Item] = {}

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self.unfinished[future] = item
        self._wakeup.set()
        return future

    async def submit_and_wait(self, item: Item) -> Result:
        """If this is cancelled before the thread has the item, it never gets it."""
        future = self.submit(item)
        try:
            return await future
        finally:
            self.unfinished.pop(future, None)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            while batch := dict(islice(self.unfinished.items(), _LARGEST_BATCH)):
                await self._finish(batch)

    async def _finish(self, batch: dict[asyncio.Future[Any], Item]) -> None:
        results: Sequence[Any] | None = None
        failure = None
        try:
            results = await self._threads.run(self._work, list(batch.values()))
        except Exception as error:
            failure = error
        for index, future in enumerate(batch):
            self.unfinished.pop(future, None)
            if future.done():
                continue
            if failure is None:
                future.set_result(results[index] if results else None)
            else:
                future.set_exception(failure)
