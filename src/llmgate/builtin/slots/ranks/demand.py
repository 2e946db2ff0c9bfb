"""How much is being asked of a rank, over more time than one call takes."""

import math

from llmgate.builtin.slots.ranks.conversations import Turn

_SECONDS = 30.0


class Demand:
    def __init__(self) -> None:
        self.kept = 0.0
        """The tokens of the conversations that are between turns there, and likely to return."""
        self.excess = 0.0
        """Its share of the tokens by which all conversations outgrow all caches."""
        self.pool_reading = 0.0
        """The mean of `reading` over all ranks with its models."""
        self._turns: list[Turn] = []
        self._reading = self._reading_at = 0.0

    def reading(self, now: float, unread: float = 0) -> float:
        """The share of its recent time that went on prompts, counting `unread` seconds that are about to."""
        return self._reading * math.exp((self._reading_at - now) / _SECONDS) + unread / _SECONDS

    def falls_to(self, share: float, now: float, unread: float) -> float:
        """The seconds until `reading` is that low, if no more prompts come."""
        return _SECONDS * math.log(max(self.reading(now, unread) / share, 1))

    def add_prefill(self, seconds: float, now: float) -> None:
        self._reading, self._reading_at = self.reading(now) + seconds / _SECONDS, now

    def add_turn(self, turn: Turn, now: float) -> None:
        if turn.kept_until > now:
            self._turns.append(turn)

    def count_kept(self, tokens_per_byte: float, now: float) -> None:
        self._turns = [turn for turn in self._turns if turn.kept_until > now]
        self.kept = tokens_per_byte * sum(turn.size for turn in self._turns if turn.gap == math.inf)

    def note_pool(self, excess: float, reading: float, seconds: float) -> None:
        self.excess += (max(excess, 0) - self.excess) * min(seconds / _SECONDS, 1)
        self.pool_reading += (min(reading, 1) - self.pool_reading) * min(seconds / _SECONDS, 1)
