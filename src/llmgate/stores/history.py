"""The history store of a gateway that has one worker."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from time import monotonic

from llmgate.stores import History

_PAGE = 500


class _Series:
    def __init__(self) -> None:
        self.entries: dict[int, bytes] = {}
        self.groups: defaultdict[str, deque[tuple[int, float]]] = defaultdict(deque)
        """The number of each entry, and when it was added."""
        self.sizes: defaultdict[str, int] = defaultdict(int)
        self.size = self.added = 0

    def drop_oldest(self, group: str) -> None:
        size = len(self.entries.pop(self.groups[group].popleft()[0]))
        self.sizes[group] -= size
        self.size -= size

    def drop_expired(self, seconds: float) -> None:
        before = monotonic() - seconds
        for group, members in self.groups.items():
            while members and members[0][1] < before:
                self.drop_oldest(group)


class LocalHistory:
    def __init__(self) -> None:
        self._series: defaultdict[str, _Series] = defaultdict(_Series)

    def add(self, history: History, group: str, entry: bytes) -> None:
        if len(entry) > history.most_bytes:
            return
        series = self._series[history.name]
        series.added += 1
        series.entries[series.added] = entry
        series.groups[group].append((series.added, monotonic()))
        series.sizes[group] += len(entry)
        series.size += len(entry)
        while series.size > history.most_bytes:
            series.drop_oldest(max(series.sizes, key=series.sizes.__getitem__))

    async def read(self, history: History, containing: bytes = b"") -> AsyncGenerator[bytes]:
        (series := self._series[history.name]).drop_expired(history.seconds)
        for count, entry in enumerate(reversed(list(series.entries.values())), 1):
            if containing in entry:
                yield entry
            if count % _PAGE == 0:
                await asyncio.sleep(0)

    async def clear(self, history: History) -> None:
        self._series.pop(history.name, None)
