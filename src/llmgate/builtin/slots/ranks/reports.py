"""What a rank's reports show over time, beyond what each one says."""

from collections import deque

from llmgate import Load
from llmgate.builtin.slots.ranks.work import Run

_CHANGES_TO_SHOW_A_CALL, _SECONDS_TO_SHOW_A_CALL = 3, 10.0
_MEMORY = 0.8
_MOST_SERVERS = 64


class Reports:
    def __init__(self) -> None:
        self.last: Load | None = None
        self.changes = 0
        self.latency = 0.0
        """The least of late, since a busy server is slow to answer for other reasons too."""
        self.servers = 1.0
        """More than 1 if the reports leave out most of our calls, as when the address is a load balancer's."""
        self._latencies: deque[float] = deque(maxlen=16)
        self._expected = self._shown = 0.0

    def add(self, load: Load | None, seconds: float) -> None:
        self.changes += load != self.last
        self.last = load
        self._latencies.append(seconds)
        self.latency = min(self._latencies)

    def should_show(self, run: Run, now: float) -> bool:
        """A server renews its counts after each step, so for a while a call that it has is in none of them."""
        return self.changes - run.changes >= _CHANGES_TO_SHOW_A_CALL or now - run.sent >= _SECONDS_TO_SHOW_A_CALL

    def compare(self, expected: int, shown: int) -> None:
        if expected:
            self._expected, self._shown = self._expected * _MEMORY + expected, self._shown * _MEMORY + shown
            ratio = self._expected / (self._shown + 1)
            self.servers = min(ratio, _MOST_SERVERS) if ratio >= 1.5 else 1.0
