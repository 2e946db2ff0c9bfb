"""Submits one model's jobs no faster than the provider's queue has room for them."""

import asyncio
from typing import NamedTuple

from llmgate import backoff


class Backoff(NamedTuple):
    first: float
    longest: float

    def delay(self, step: int) -> float:
        return backoff(step, self.first, self.longest, 1.5)


class Pace:
    """A provider does not say how much room it has, and a job may be larger than its whole queue.

    So after a refusal, jobs go one at a time. A refusal halves their size, and an accepted job doubles it.
    """

    def __init__(self, pauses: Backoff, full_size: int) -> None:
        self.most_calls = full_size
        self._full_size = full_size
        self._pauses = pauses
        self._refusals = 0
        self._turn = asyncio.Lock()
        self._job_on_turn: str | None = None

    @property
    def limited(self) -> bool:
        return self.most_calls < self._full_size or self._refusals > 0

    async def take_turn(self, job_id: str) -> None:
        """`end_turn` must follow, even if this is cancelled."""
        if self.limited:
            await self._turn.acquire()
            self._job_on_turn = job_id
            if self._refusals:
                await asyncio.sleep(self._pauses.delay(self._refusals))

    def accepted(self, job_id: str) -> None:
        if job_id == self._job_on_turn:
            self._refusals, self.most_calls = 0, min(2 * self.most_calls, self._full_size)
            self.end_turn(job_id)

    def refused(self, job_id: str, calls: int) -> None:
        self._refusals, self.most_calls = self._refusals + 1, max(calls // 2, 1)
        self.end_turn(job_id)

    def end_turn(self, job_id: str) -> None:
        if job_id == self._job_on_turn:
            self._job_on_turn = None
            self._turn.release()
