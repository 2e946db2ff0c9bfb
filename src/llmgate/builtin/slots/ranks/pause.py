"""A step that reads a prompt is many times slower than one that only decodes, so a flood slows every answer beside it.

A short pause in the flood lets a short answer finish at full speed.
"""

import math

_LONGEST_SECONDS = 2.0
_SHARE_OF_TIME = 0.03


class Pause:
    """One rank's allowance of time for pauses."""

    def __init__(self) -> None:
        self.until = -math.inf
        self._saved = _LONGEST_SECONDS
        self._saved_at = 0.0

    def holds(self, now: float, backlog: float, *, wanted: bool) -> bool:
        """The rank has `backlog` seconds of prompts to read before a pause does any good."""
        self._saved = min(self._saved + (now - self._saved_at) * _SHARE_OF_TIME, _LONGEST_SECONDS)
        self._saved_at = now
        if not wanted and now < self.until:
            self._saved, self.until = min(self._saved + self.until - now, _LONGEST_SECONDS), now
        elif wanted and now >= self.until and self._saved >= _LONGEST_SECONDS / 2:
            self._saved, self.until = 0.0, now + backlog + self._saved
        return now < self.until
