"""One server's ranks."""

from collections.abc import Callable, Sequence
from typing import Any

from llmgate import Load
from llmgate.builtin.slots.ranks.rank import Rank
from llmgate.builtin.slots.ranks.work import Work


class TokenCapacity:
    def __init__(self) -> None:
        self.ranks = [Rank()]
        self._former: list[Rank] = []
        """Kept for when a server that stopped reporting its ranks reports them again."""
        self.on_waiter: Callable[[], None] = lambda: None
        """Called when a call begins to wait for this server."""

    def report(self, loads: Sequence[Load], asked: float, now: float) -> None:
        """With no loads it is taken as one rank, since a server refuses a call for a rank that it lacks."""
        if max(len(loads), 1) != len(self.ranks):
            fresh = [Rank(number) for number in range(len(loads))] if len(loads) > 1 else [Rank()]
            self.ranks, self._former = self._former if len(self._former) == len(fresh) else fresh, self.ranks
        for index, rank in enumerate(self.ranks):
            rank.report(loads[index] if loads else None, asked, now)

    def forget_caches(self) -> None:
        for rank in (*self.ranks, *self._former):
            rank.forget_cache()

    def calls_that_fit(self, work: Work, most: int) -> int:
        """How many more calls its memory has room for, each as large as this one or as those running."""
        count = 0.0
        for rank in self.ranks:
            if not rank.calls or not rank.kv_tokens:
                return most
            own = work.prompt.size * rank.tokens_per_byte.value + work.output * work.answers
            count += max(rank.room, 0) // max(own, rank.memory / rank.calls, 1)
        return min(int(count), most)

    def describe(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "rank": rank.number or 0,
                "kv_tokens": rank.kv_tokens,
                "in_use": round(rank.memory),
                "cached": round(rank.cache.size * rank.tokens_per_byte.value),
                "unread": round(rank.backlog(now)),
                "calls": rank.calls,
                "prefill_tokens_a_second": round(1 / rank.prefill.value) if rank.prefill.measured else None,
                "decode_tokens_a_second": round(1 / rank.decode.value, 1) if rank.decode.measured else None,
            }
            for rank in self.ranks
        ]
