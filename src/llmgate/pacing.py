"""Calls that arrive together take each step together.

One call runs more code than the processor's caches hold. A step that runs for many calls in a row stays in them.
Routing, admission and the `attempt` hooks are one step, so that each call is routed knowing where the last one went.
"""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Generator

_TOGETHER_SECONDS = 0.002
KeepStep = Callable[[], Awaitable[None]]


class Pacer:
    def __init__(self) -> None:
        self._last_arrival = 0.0

    def arrive(self, now: float) -> KeepStep:
        """What the call awaits between its steps. A call that comes alone waits for nobody."""
        together, self._last_arrival = now - self._last_arrival < _TOGETHER_SECONDS, now
        return _let_the_others_catch_up if together else go_on


@types.coroutine
def _let_the_others_catch_up() -> Generator[None, None, None]:
    yield  # As `asyncio.sleep(0)` does.


async def go_on() -> None:
    pass
