"""The last quarter of an hour, in periods of ten seconds."""

import time
from collections import deque
from typing import Any

from llmgate import Record

PERIOD_SECONDS = 10
PERIODS = 90
_SAMPLES = 500


class _Period:
    def __init__(self, start: float) -> None:
        self.start = start
        self.calls = self.failed = self.prompt_tokens = self.cached_tokens = 0
        self.first_events: deque[float] = deque(maxlen=_SAMPLES)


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
        elif record.first_event is not None:
            period.first_events.append(record.first_event)
        for attempt in record.attempts:
            if not (usage := attempt.usage).estimated:
                period.prompt_tokens += usage.prompt_tokens
                period.cached_tokens += usage.cached_tokens

    def periods(self) -> list[dict[str, Any]]:
        """Those that had calls, oldest first."""
        oldest = time.time() - PERIODS * PERIOD_SECONDS
        return [_shown(period) for period in self._periods if period.start > oldest]


def _shown(period: _Period) -> dict[str, Any]:
    seconds = sorted(period.first_events)
    counts = {name: getattr(period, name) for name in ("start", "calls", "failed", "prompt_tokens", "cached_tokens")}
    return counts | {f"first_token_p{p}": seconds[len(seconds) * p // 100] if seconds else None for p in (50, 95)}
