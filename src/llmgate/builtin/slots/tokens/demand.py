"""How much is being asked of a rank, over more time than one call takes."""

import math

from llmgate.builtin.slots.tokens.conversations import Turn

_SECONDS = 30.0


class Demand:
    def __init__(self) -> None:
        self.kept = 0.0
        """The tokens of the conversations that are between turns there, and likely to return."""
        self.excess = 0.0
        """Its share of the tokens by which all conversations outgrow all caches."""
        self._turns: list[Turn] = []
        self._reading = self._reading_at = 0.0

    def reading(self, now: float) -> float:
        """The share of its recent time that went on prompts."""
        return self._reading * math.exp((self._reading_at - now) / _SECONDS)

    def falls_to(self, share: float, now: float) -> float:
        """The seconds until `reading` is that low, if no more prompts come."""
        return _SECONDS * math.log(max(self.reading(now) / share, 1))

    def add_prefill(self, seconds: float, now: float) -> None:
        self._reading, self._reading_at = self.reading(now) + seconds / _SECONDS, now

    def add_turn(self, turn: Turn, now: float) -> None:
        if turn.kept_until > now:
            self._turns.append(turn)

    def count_kept(self, tokens_per_byte: float, now: float) -> None:
        self._turns = [turn for turn in self._turns if turn.kept_until > now]
        self.kept = tokens_per_byte * sum(turn.size for turn in self._turns if turn.gap == math.inf)

    def note_excess(self, tokens: float, seconds: float) -> None:
        self.excess += (max(tokens, 0) - self.excess) * min(seconds / _SECONDS, 1)
