"""A rate that is learned from samples."""

_MEMORY = 0.95
_STALE_SECONDS = 600.0
_MOST_CHANGE = 4


class Ratio:
    """A ratio of two sums, such as seconds to tokens, in which recent samples count the most."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self.measured = False
        self._top = self._bottom = self._at = 0.0

    def add(self, top: float, bottom: float, now: float) -> None:
        if self.measured:  # A stall says little about the next call.
            top = min(top, _MOST_CHANGE * (self.value * bottom + self._top * (1 - _MEMORY)))
        self._top, self._bottom, self._at = self._top * _MEMORY + top, self._bottom * _MEMORY + bottom, now
        if self._top > 0:
            self.value, self.measured = self._top / self._bottom, True

    def guess(self, value: float, now: float) -> None:
        """Stands in while there is no recent sample. So a server that was once slow is tried again."""
        if now - self._at > _STALE_SECONDS:
            self._top, self._bottom, self.measured = 0.0, 0.0, False
        if not self.measured:
            self.value = value
