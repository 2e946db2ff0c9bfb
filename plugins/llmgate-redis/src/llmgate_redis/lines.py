"""Workers take turns at a full backend. Redis keeps the line, and tells the first in it when there is room."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from llmgate_redis.link import Link

# The scheduler does not say when its last waiter goes. While it has one, it asks every second, and at once if woken.
_SILENCE_SECONDS = 2.5
_SILENCE_ONCE_WOKEN_SECONDS = 0.01


class Lines:
    """This worker's places, by counter."""

    def __init__(self, link: Link, ask_again: Callable[[str], None]) -> None:
        self._link = link
        self._ask_again = ask_again
        self._asleep: set[str] = set()
        self._giving_up: dict[str, asyncio.TimerHandle] = {}
        link.listeners[f"wake:{link.worker}"] = lambda counter: self.wake(counter.decode())
        link.on_change = self._start_over

    def asking(self, counter: str) -> None:
        if timer := self._giving_up.pop(counter, None):
            timer.cancel()

    def refused(self, counter: str) -> None:
        self._asleep.add(counter)
        self._give_up_after(counter, _SILENCE_SECONDS)

    def served(self, counter: str) -> None:
        """The place is used up, so calls that are still waiting for it must ask for a new one."""
        self.asking(counter)
        if counter in self._asleep:
            self.wake(counter)

    def wake(self, counter: str) -> None:
        if counter in self._asleep and counter in self._giving_up:
            self._give_up_after(counter, _SILENCE_ONCE_WOKEN_SECONDS)
        self._asleep.discard(counter)
        self._ask_again(counter)

    def _give_up_after(self, counter: str, seconds: float) -> None:
        self.asking(counter)
        self._giving_up[counter] = asyncio.get_running_loop().call_later(seconds, self._give_up, counter)

    def _give_up(self, counter: str) -> None:
        del self._giving_up[counter]
        self._asleep.discard(counter)
        self._link.tell("give_up", counter)

    def _start_over(self) -> None:
        for counter in list(self._asleep):
            self.wake(counter)
