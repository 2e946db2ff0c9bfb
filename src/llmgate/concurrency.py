"""Small tools for tasks, waits and retries."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

logger = logging.getLogger("llmgate")
T = TypeVar("T")


@asynccontextmanager
async def fan_out() -> AsyncIterator[TaskGroup]:
    """An anyio task group that cancels what still runs when its block ends, and raises a failure as itself.

    An `ExceptionGroup` would turn a backend's 400 into a 500.
    """
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


def backoff(pauses: int, first: float, longest: float, factor: float = 2) -> float:
    """The seconds to pause for, after this many earlier pauses in a row."""
    return min(first * factor ** min(pauses, 100), longest)


class Once(Generic[T]):
    """Does something once for each key, such as reserving for each model that a call's parallel attempts use."""

    def __init__(self) -> None:
        self.results: dict[str, T] = {}
        self._lock = asyncio.Lock()

    async def __call__(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Work that raised is not remembered, and is done again for the next who asks."""
        async with self._lock:
            if key not in self.results:
                self.results[key] = await work()
        return self.results[key]


class InFlight:
    """Counts the `with` blocks that are running."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[asyncio.Event] = []

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *error: object) -> None:
        self.count -= 1
        while self._waiting and not self.count:
            self._waiting.pop().set()

    async def idle(self) -> None:
        if self.count:
            self._waiting.append(event := asyncio.Event())
            await event.wait()


class BackgroundTasks:
    """Work that no client waits for, but that a clean stop does."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Awaitable[object], failure: str) -> None:
        """`failure` is logged if it raises."""

        async def logged() -> None:
            try:
                await work
            except Exception:
                logger.exception(failure)

        task = asyncio.create_task(logged())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def finish(self, timeout: float | None) -> None:
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=timeout)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
