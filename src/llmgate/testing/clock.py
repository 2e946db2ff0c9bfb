"""Virtual time, in which an hour of traffic takes seconds and every run comes out the same."""

import asyncio
import selectors
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_TICK = 1e-9


class _Clock(selectors.SelectSelector):
    """Moves on where a real selector would wait. Threads take no virtual time."""

    now = 1000.0
    threads = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or (self.threads and timeout):
            return super().select(0.05)
        self.now += timeout and timeout + _TICK
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock: _Clock) -> None:
        super().__init__(clock)
        self._virtual = clock

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        def ended(future: object) -> None:
            self._virtual.threads -= 1

        self._virtual.threads += 1
        future = super().run_in_executor(executor, func, *args)
        future.add_done_callback(ended)
        return future


def run_in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`. Sockets do not work in it, so give each backend an `app`."""
    clock, monotonic, unix = _Clock(), time.monotonic, time.time

    def virtual() -> float:
        return clock.now

    _replace_monotonic(monotonic, virtual)
    time.time = lambda: 1.8e9 + clock.now
    try:
        with asyncio.Runner(loop_factory=lambda: _Loop(clock)) as runner:
            return runner.run(main)
    finally:
        time.time = unix
        _replace_monotonic(virtual, monotonic)


def _replace_monotonic(old: Callable[[], float], new: Callable[[], float]) -> None:
    for name, module in list(sys.modules.items()):
        if (name == "time" or name.startswith("llmgate")) and vars(module).get("monotonic") is old:
            vars(module)["monotonic"] = new
