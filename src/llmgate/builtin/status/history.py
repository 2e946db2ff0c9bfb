"""The last quarter of an hour, in periods of ten seconds."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from llmgate import Record

PERIOD_SECONDS = 10
PERIODS = 90
_COUNTS = ("calls", "failed", "failed_by_caller", "cancelled", "prompt_tokens", "cached_tokens")
_BUCKETS_PER_E = 50
"""Times are counted in buckets that are 2% wide, so periods add up and a percentile is within 1%."""
_SHORTEST = 1e-4


class _Period:
    def __init__(self, start: float) -> None:
        self.start = start
        self.calls = self.failed = self.failed_by_caller = self.cancelled = 0
        self.prompt_tokens = self.cached_tokens = 0
        self.first_events: dict[int, int] = {}


class History:
    def __init__(self) -> None:
        self._periods = deque([_Period(0)], maxlen=PERIODS)

    def add(self, record: Record) -> None:
        period, ended = self._periods[-1], record.started + record.duration
        if ended >= period.start + PERIOD_SECONDS:
            self._periods.append(period := _Period(ended - ended % PERIOD_SECONDS))
        period.calls += 1
        if record.outcome == "failed":
            period.failed += 1
            period.failed_by_caller += record.by_caller
        else:
            period.cancelled += record.outcome == "cancelled"
            if record.first_event is not None:
                bucket = round(math.log(record.first_event or _SHORTEST) * _BUCKETS_PER_E)
                period.first_events[bucket] = period.first_events.get(bucket, 0) + 1
        for attempt in record.attempts:
            if not (usage := attempt.usage).estimated:
                period.prompt_tokens += usage.prompt_tokens
                period.cached_tokens += usage.cached_tokens

    def describe(self, now: float) -> dict[str, Any]:
        """Each period that had calls, oldest first, and the totals of two windows."""
        kept = [period for period in self._periods if period.start > now - PERIODS * PERIOD_SECONDS]
        return {
            "history": [{"start": period.start} | _summary([period]) for period in kept],
            "last_minute": _summary([period for period in kept if period.start > now - 60]),
            "last_15_minutes": _summary(kept),
        }


def _summary(periods: Sequence[_Period]) -> dict[str, Any]:
    first_events: Counter[int] = Counter()
    for period in periods:
        first_events.update(period.first_events)
    counts = {name: sum(getattr(period, name) for period in periods) for name in _COUNTS}
    return counts | {f"first_token_p{percent}": _percentile(first_events, percent) for percent in (50, 95)}


def _percentile(buckets: Counter[int], percent: int) -> float | None:
    below = buckets.total() * percent // 100
    for bucket in sorted(buckets):
        if (below := below - buckets[bucket]) < 0:
            return round(math.exp(bucket / _BUCKETS_PER_E), 6)
    return None
