"""Counts the bytes that clients make the gateway hold: their bodies, and the replies that they have yet to read."""

import asyncio
from collections import Counter

from llmgate.config.settings import Limits
from llmgate.errors import GatewayError, Retry

_SPARE = 8
"""This fraction of the total is kept for callers that hold little, so that a few cannot lock the rest out."""


class Memory:
    def __init__(self) -> None:
        self.total = 0
        self.parsing = asyncio.Lock()
        """Threads that parse take the interpreter's lock in long turns, so only one runs at a time."""
        self.finishing: dict[str, object] = {}
        """For each caller, the one call whose reply may pass `caller_bytes`, so that half-read ones cannot deadlock."""
        self._by_caller: Counter[str] = Counter()

    def take(self, caller: str, size: int, own: int, limits: Limits, *, finishing: bool = False) -> None:
        """`own` is what the same call holds already. A call that is alone is held only to the limits on one call."""
        theirs, total = self._by_caller[caller], limits.memory_bytes
        if theirs > own and theirs + size > limits.caller_bytes and not finishing:
            raise _full("This caller's other calls hold", limits.caller_bytes, "caller_bytes")
        allowed = total if theirs + size <= total // _SPARE**2 else total - total // _SPARE
        if self.total > own and self.total + size > allowed:
            raise _full("Other calls hold", total, "memory_bytes")
        self._by_caller[caller] += size
        self.total += size

    def give_back(self, caller: str, size: int) -> None:
        self.total -= size
        self._by_caller[caller] -= size
        if not self._by_caller[caller]:
            del self._by_caller[caller]


def _full(who: str, limit: int, name: str) -> GatewayError:
    message = f"{who} too much memory in bodies and unread replies ({limit} bytes, limits.{name})."
    error = GatewayError(429, message, code="memory_full", retry=Retry.WAIT, retry_after=1)
    error.by_caller = name == "caller_bytes"
    return error
