"""Limits the memory of waiting calls. They take no slots, and one with an Idempotency-Key needs no connection."""

from collections import Counter
from collections.abc import Callable

_LEAST_BYTES = 16 * 1024  # A waiting call has a task, a record and a socket, however small its body is.


class HeldBytes:
    def __init__(self, limit: int) -> None:
        self._free = limit
        self._held = Counter[str]()

    def reserve(self, caller: str, size: int) -> Callable[[], None] | None:
        """Returns what frees it, or None to refuse. A caller may hold as much as it leaves for the others."""
        size = max(size, _LEAST_BYTES)
        # A call that is alone always fits, or a small limit would refuse it for ever.
        if self._held and (self._held[caller] + size if caller in self._held else 0) > self._free - size:
            return None
        self._change(caller, size)
        return lambda: self._change(caller, -size)

    def _change(self, caller: str, size: int) -> None:
        self._free -= size
        self._held[caller] += size
        if not self._held[caller]:
            del self._held[caller]
