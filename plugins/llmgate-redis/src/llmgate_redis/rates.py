import functools
import math
import time
from collections.abc import Iterable, Mapping

from msgspec import Struct

from llmgate import Hold, Quota
from llmgate_redis.client import Client, Operation, escaped, unavailable
from llmgate_redis.counters import Counters

_MAX_COUNT = 2**50  # Lua counts in doubles.
_MAX_WINDOWS_PER_BATCH = 2000  # Or rebuilding many callers' counts could outlast the timeout, every time.


class _Window(Struct, eq=False):
    count: int
    """The total of all workers, as Redis last reported it."""
    own: int
    ends: int
    """In milliseconds, by Redis's clock."""


class RedisRates:
    """A `RateStore`. Each worker remembers its own part of a window, so that together they can rebuild it."""

    def __init__(self, client: Client, counters: Counters) -> None:
        self._client = client
        self._counters = counters
        self._windows: dict[str, _Window] = {}
        self._changed: set[str] = set()
        self._holds: dict[Hold, dict[Quota, _Window] | None] = {}
        """The windows that each was counted in, once it is granted."""
        self._sweep_at = 1024
        client.sources.append(self.changes)

    async def reserve(self, hold: Hold) -> bool:
        self._holds[hold] = None
        quotas = [
            (_name(quota), min(amount, _MAX_COUNT), min(quota.limit, _MAX_COUNT), _milliseconds(quota))
            for quota, amount in hold.amounts.items()
        ]
        granted = await self._client.request(("reserve", quotas), functools.partial(self._on_reply, hold))
        if granted is None:
            raise unavailable()
        return granted

    def settle(self, hold: Hold, used: Mapping[Quota, int]) -> None:
        if (windows := self._holds.pop(hold, None)) is None:
            return
        for quota, amount in hold.amounts.items():
            if not quota.seconds:
                self._counters.free(_name(quota), amount)
            elif change := used.get(quota, amount) - amount:
                window = self._window(quota)
                if change > 0 or window is windows[quota]:
                    self._count(quota, window, change)
                    self._changed.add(_name(quota))
                    self._client.flush_soon()

    def changes(self, resync: bool) -> Iterable[Operation]:
        if resync or len(self._windows) > self._sweep_at:
            self._sweep()
        if resync:
            # Redis may have counted a reservation whose answer was lost, and is about to be asked for it again.
            unanswered = [hold for hold, windows in self._holds.items() if windows is None]
            for quota in [quota for hold in unanswered for quota in hold.amounts if quota.seconds]:
                self._windows[_name(quota)] = self._window(quota)
            self._changed = set(self._windows)
        for _ in range(min(len(self._changed), _MAX_WINDOWS_PER_BATCH)):
            if window := self._windows.get(name := self._changed.pop()):
                yield Operation(("count", name, min(window.own, _MAX_COUNT), window.ends))
        if self._changed:
            self._client.flush_soon()

    def _on_reply(self, hold: Hold, reply: list[list[int]] | None) -> bool | None:
        """None if the call must be turned away."""
        if reply is None and self._client.refuses_calls:
            return None
        counts, windows = {}, {}
        for index, quota in enumerate(hold.amounts):
            if quota.seconds:
                windows[quota] = self._merge_window(quota, _Window(*reply[index])) if reply else self._window(quota)
                counts[quota] = windows[quota].count
            else:
                counts[quota] = reply[index][0] if reply else self._counters[_name(quota)] * self._client.workers
        granted = all(counts[quota] + amount <= quota.limit for quota, amount in hold.amounts.items())
        epoch = time.time() - self._client.now() / 1000
        for quota, amount in hold.amounts.items():
            resets = epoch + windows[quota].ends / 1000 if quota.seconds else math.inf
            hold.counts[quota] = counts[quota] + amount * granted, resets
        if granted:
            self._grant(hold, windows)
        return granted

    def _grant(self, hold: Hold, windows: dict[Quota, _Window]) -> None:
        cancelled, self._holds[hold] = hold not in self._holds, windows
        for quota, amount in hold.amounts.items():
            if quota.seconds:
                self._count(quota, windows[quota], amount)
            else:
                self._counters.take(_name(quota), amount)
        if cancelled:
            self.settle(hold, dict.fromkeys(hold.amounts, 0))

    def _window(self, quota: Quota) -> _Window:
        """The current window, or a new one that is stored only once something is counted in it."""
        window, now = self._windows.get(_name(quota)), self._client.now()
        return window if window is not None and window.ends > now else _Window(0, 0, int(now) + _milliseconds(quota))

    def _merge_window(self, quota: Quota, theirs: _Window) -> _Window:
        ours = self._windows.get(_name(quota))
        if ours is not None and theirs.own and ours.ends > self._client.now():
            ours.ends = theirs.ends  # One that we opened in an outage has been merged with another worker's.
        if ours is None or ours.ends != theirs.ends:
            ours = self._windows[_name(quota)] = theirs
        ours.count = theirs.count  # Our own part may have been settled since Redis answered.
        return ours

    def _count(self, quota: Quota, window: _Window, change: int) -> None:
        self._windows[_name(quota)] = window
        window.own += change
        if self._client.down:
            self._changed.add(_name(quota))
            change *= self._client.workers  # Every other worker is taken to use as much as this one.
        window.count = max(window.count + change, 0)

    def _sweep(self) -> None:
        now = self._client.now()
        self._windows = {name: window for name, window in self._windows.items() if window.ends > now}
        self._sweep_at = 2 * len(self._windows) + 1024


def _name(quota: Quota) -> str:
    return f"quota:{escaped(quota.key)}"


def _milliseconds(quota: Quota) -> int:
    return math.ceil((quota.seconds or 0) * 1000)
