"""Workers take turns at a full backend. Redis keeps their queue, and wakes the first when there is room."""

import asyncio
from collections.abc import Callable

from llmgate_redis.client import Client

# The scheduler does not say when its last waiter goes. While it has one, it asks every second, and at once if woken.
_IDLE_SECONDS = 2.5
_IDLE_AFTER_WAKE_SECONDS = 0.01


class WaitQueues:
    """This worker's places in the queues. There is one queue for each counter."""

    def __init__(self, client: Client, retry: Callable[[str], None]) -> None:
        self._client = client
        self._retry = retry
        self._waiting: set[str] = set()
        self._timeouts: dict[str, asyncio.TimerHandle] = {}
        client.listeners[f"wake:{client.worker}"] = lambda counter: self.wake(counter.decode())
        client.on_change = self._wake_all

    def cancel_timeout(self, counter: str) -> None:
        if timer := self._timeouts.pop(counter, None):
            timer.cancel()

    def refused(self, counter: str) -> None:
        self._waiting.add(counter)
        self._leave_after(counter, _IDLE_SECONDS)

    def granted(self, counter: str) -> None:
        """The place is used up, so calls that are still waiting for it must ask for a new one."""
        self.cancel_timeout(counter)
        if counter in self._waiting:
            self.wake(counter)

    def wake(self, counter: str) -> None:
        if counter in self._waiting and counter in self._timeouts:
            self._leave_after(counter, _IDLE_AFTER_WAKE_SECONDS)
        self._waiting.discard(counter)
        self._retry(counter)

    def _leave_after(self, counter: str, seconds: float) -> None:
        self.cancel_timeout(counter)
        self._timeouts[counter] = asyncio.get_running_loop().call_later(seconds, self._leave, counter)

    def _leave(self, counter: str) -> None:
        del self._timeouts[counter]
        self._waiting.discard(counter)
        self._client.send("give_up", counter)

    def _wake_all(self) -> None:
        for counter in list(self._waiting):
            self.wake(counter)
