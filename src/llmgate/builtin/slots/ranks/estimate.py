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

    def rescale(self, factor: float) -> None:
        """Changes the unit of the bottom sum, to one that there are `factor` times as many of."""
        if self.measured:
            self._bottom, self.value = self._bottom * factor, self.value / factor

    def expire(self, now: float) -> None:
        """Forgets samples that are all old, so that a server which was once slow is tried again."""
        if now - self._at > _STALE_SECONDS:
            self._top, self._bottom, self.measured = 0.0, 0.0, False


def share(ratios: list[Ratio]) -> None:
    """Those that have not been measured take the lowest value of those that have."""
    if 0 < len(known := [ratio.value for ratio in ratios if ratio.measured]) < len(ratios):
        for ratio in ratios:
            if not ratio.measured:
                ratio.value = min(known)
