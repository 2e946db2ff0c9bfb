"""When a backend failed and when it came back, which its state no longer shows."""

from collections import deque
from time import time
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

_KEPT = 10


class _Outage(Struct):
    state: str
    note: str
    began: float
    ended: float | None = None


class Outages:
    def __init__(self) -> None:
        self._latest: deque[_Outage] = deque(maxlen=_KEPT)

    def begin(self, state: str, note: str) -> None:
        """An outage that has not ended goes on, with the newer state and cause."""
        if self._latest and (last := self._latest[-1]).ended is None:
            last.state, last.note = state, note
        else:
            self._latest.append(_Outage(state, note, time()))

    def end(self) -> None:
        if self._latest and self._latest[-1].ended is None:
            self._latest[-1].ended = time()

    def describe(self) -> list[dict[str, Any]]:
        """Newest first."""
        return [asdict(outage) for outage in reversed(self._latest)]
