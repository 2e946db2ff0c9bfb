"""Tells from prompts alone which conversations will soon be back, and for how long to expect each."""

import math
from collections import deque

from msgspec import Struct

from llmgate import Prefixes

HORIZON = 60.0
"""A conversation that is away for longer than this many seconds counts as gone."""
MOST_TURNS = 50_000
"""So does one that this many later calls have followed, or memory would grow with the rate of calls."""

_LAST_KEYS = 3  # A client may rewrite the end of a prompt for the next turn.
_STREAKS = 3
_SAMPLES = 400
_SAMPLES_BETWEEN_UPDATES = 20


class Turn(Struct, eq=False, gc=False):
    """A call that has ended."""

    keys: tuple[int, ...]
    ended: float
    kept_until: float
    priority: float
    streak: int
    """How many times in a row its conversation had come back."""
    size: int
    gap: float = math.inf


class Conversations:
    """Learns the gaps between turns, apart for conversations that have come back never, once and more often."""

    def __init__(self) -> None:
        self._by_key: dict[int, Turn] = {}
        self._recent: deque[Turn] = deque()
        self._gaps: list[deque[float]] = [deque(maxlen=_SAMPLES) for _ in range(_STREAKS)]
        self._unread = [0] * _STREAKS
        self._keep = [0.0, HORIZON / 2, HORIZON / 2]

    def previous(self, prompt: Prefixes) -> Turn | None:
        """The recent turn that this prompt goes on from."""
        found = map(self._by_key.get, reversed(prompt.keys))
        return next(filter(None, found), None)

    def arrive(self, turn: Turn, now: float) -> None:
        """Its next call has come. Its memory stays kept while that call waits."""
        turn.gap = min(turn.gap, now - turn.ended)
        if turn.kept_until > now:
            turn.kept_until = max(turn.kept_until, now + HORIZON / 2)

    def end(self, prompt: Prefixes, previous: Turn | None, priority: float, now: float) -> Turn:
        self._forget(now - HORIZON)
        streak = 0 if previous is None else min(previous.streak + 1, _STREAKS - 1)
        keys = tuple(prompt.keys[max(prompt.preamble, len(prompt.keys) - _LAST_KEYS) :])
        turn = Turn(keys, now, now + self._keep[streak], priority, streak, prompt.size)
        if keys:
            self._recent.append(turn)
            self._by_key.update(dict.fromkeys(keys, turn))
        return turn

    def _forget(self, before: float) -> None:
        """Only now is a turn learned from. Sooner, the quick returns would be all that was known."""
        while self._recent and (self._recent[0].ended < before or len(self._recent) >= MOST_TURNS):
            turn = self._recent.popleft()
            for key in turn.keys:
                if self._by_key.get(key) is turn:
                    del self._by_key[key]
            self._gaps[turn.streak].append(turn.gap if turn.gap <= HORIZON else math.inf)
            self._unread[turn.streak] += 1
            if self._unread[turn.streak] >= _SAMPLES_BETWEEN_UPDATES:
                self._unread[turn.streak] = 0
                self._keep[turn.streak] = _likely_for(sorted(self._gaps[turn.streak]))


def _likely_for(gaps: list[float]) -> float:
    """The age up to which a conversation that is still away is more likely to return than not."""
    gone = gaps.count(math.inf)
    last = len(gaps) - 2 * gone - 1
    return gaps[last] + 1 if last >= 0 else 0.0
