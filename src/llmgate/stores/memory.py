"""The stores of a gateway that has one worker."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping

from llmgate.backends.backend import Backend
from llmgate.claim import Lease
from llmgate.config.settings import MIB
from llmgate.stores import Hold, MemoWatcher, Quota, Stores
from llmgate.stores.history import LocalHistory


def local_stores() -> Stores:
    return Stores(LocalSlots(), LocalHints(), LocalRates(), LocalMemos(), LocalHistory())


class LocalSlots:
    """With one worker, the scheduler's own count is the whole truth."""

    async def acquire(self, lease: Lease, model: str | None, limit: int | None) -> int:
        return lease.slots

    def release(self, lease: Lease) -> None:
        pass

    def watch(self, freed: Callable[[Backend], None]) -> None:
        pass


class LocalHints:
    """Two generations: when the young one is full, the old one goes.

    A `cachetools` cache in its place costs a 400 KB request 13% more CPU (see docs/benchmarks.md).
    """

    def __init__(self, size: int = 100_000) -> None:
        self._half = size // 2
        self._young: dict[int, Mapping[str, float]] = {}
        self._old: dict[int, Mapping[str, float]] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: int) -> Mapping[str, float] | None:
        return self._young.get(key) or self._old.get(key)

    def put(self, keys: Iterable[int], backend: str, stamp: float) -> None:
        young, old, alone = self._young, self._old, {backend: stamp}
        for key in keys:
            others = young.get(key) or old.get(key)
            # Keys that only this backend holds share one dict, which is never changed.
            young[key] = alone if others is None or others.keys() == alone.keys() else {**others, backend: stamp}
        if len(young) >= self._half:
            self._young, self._old = {}, young


class LocalRates:
    def __init__(self) -> None:
        self._counts: dict[str, tuple[int, float]] = {}
        self._granted: set[Hold] = set()
        self._sweep_at = 1024

    async def reserve(self, hold: Hold) -> bool:
        now = time.time()
        hold.counts = {quota: self._count(quota, now) for quota in hold.amounts}
        if any(hold.counts[quota][0] + amount > quota.limit for quota, amount in hold.amounts.items()):
            return False
        for quota, amount in hold.amounts.items():
            count, resets = hold.counts[quota]
            self._counts[quota.key] = hold.counts[quota] = count + amount, resets
        self._granted.add(hold)
        if len(self._counts) > self._sweep_at:
            self._counts = {key: entry for key, entry in self._counts.items() if entry[0] and entry[1] > now}
            self._sweep_at = 2 * len(self._counts) + 1024
        return True

    def settle(self, hold: Hold, used: Mapping[Quota, int]) -> None:
        if hold not in self._granted:
            return
        self._granted.remove(hold)
        now = time.time()
        for quota, amount in hold.amounts.items():
            count, resets = self._count(quota, now)
            change = (used.get(quota, amount) if quota.seconds else 0) - amount
            if change > 0 or resets == hold.counts[quota][1]:
                self._counts[quota.key] = count + change, resets

    def _count(self, quota: Quota, now: float) -> tuple[int, float]:
        entry = self._counts.get(quota.key)
        return entry if entry is not None and entry[1] > now else (0, now + (quota.seconds or math.inf))


class LocalMemos:
    """Keys that match up to their first comma are a group, such as one caller's. The largest loses its oldest."""

    def __init__(self, size: int = 100_000, most_bytes: int = 256 * MIB) -> None:
        self._room, self._spare_bytes = size, most_bytes
        self._bytes: Counter[str] = Counter()
        self._permanent: dict[str, bytes] = {}
        self._groups: dict[str, OrderedDict[str, tuple[bytes, float]]] = {}
        self._changed: MemoWatcher = lambda key, value: None

    async def get(self, key: str) -> bytes | None:
        memo = group.get(key) if (group := self._groups.get(_group(key))) else None
        return memo[0] if memo and memo[1] > time.monotonic() else self._permanent.get(key)

    async def put(self, key: str, value: bytes | None, seconds: float | None = None) -> None:
        self._forget(key)
        if value is None:
            if self._permanent.pop(key, None) is not None:
                self._changed(key, None)
        elif seconds is None:
            self._permanent[key] = value
            self._changed(key, value)
        else:
            if not self._room:
                largest = max(self._groups.values(), key=len)
                self._forget(next(iter(largest)))
            self._groups.setdefault(_group(key), OrderedDict())[key] = value, time.monotonic() + seconds
            self._count(key, value, 1)
            while self._spare_bytes < 0:
                self._forget(next(iter(self._groups[self._bytes.most_common(1)[0][0]])))

    def watch(self, changed: MemoWatcher) -> None:
        self._changed = changed
        for key, value in self._permanent.items():
            changed(key, value)

    def _forget(self, key: str) -> None:
        if (group := self._groups.get(name := _group(key))) and (memo := group.pop(key, None)):
            self._count(key, memo[0], -1)
            if not group:
                del self._groups[name], self._bytes[name]

    def _count(self, key: str, value: bytes, sign: int) -> None:
        size = sign * (len(key) + len(value))
        self._bytes[_group(key)] += size
        self._room, self._spare_bytes = self._room - sign, self._spare_bytes - size


def _group(key: str) -> str:
    return key[: max(key.find(","), 0)]
