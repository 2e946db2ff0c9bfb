"""Whose call goes next. Callers share by the work that they cause, and a caller's short calls go first."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace

from msgspec import Struct

from llmgate import Backend
from llmgate.builtin.slots.waiter import Waiter

_Key = tuple[float, str, str]
"""A priority, a model and a caller."""


class _Flow(Struct, eq=False):
    key: _Key
    backends: frozenset[Backend]
    served: float
    """The tokens that it has been charged, over its weight."""
    entries: list[tuple[float, int, float, Waiter]] = []


class WorkOrder:
    def __init__(self) -> None:
        self._flows: dict[_Key, _Flow] = {}
        self._away: dict[_Key, _Flow] = {}
        """Those with nothing waiting now, whose next call may come while the others still wait."""
        self._entries: dict[Waiter, tuple[_Flow, float]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, waiter: Waiter, due: float, tokens: float) -> None:
        """A caller's calls go in order of `due`. A caller that had none waiting saves up no claim meanwhile."""
        key = waiter.priority, waiter.model, waiter.caller
        if (flow := self._flows.get(key)) is None:
            backends, before = frozenset(waiter.backends), self._away.pop(key, None)
            rivals = (f for f in self._flows.values() if f.key[0] == key[0] and not backends.isdisjoint(f.backends))
            front = min((rival.served for rival in rivals), default=0.0)
            flow = self._flows[key] = _Flow(key, backends, max(before.served if before else 0.0, front))
        insort(flow.entries, (due, waiter.number, tokens, waiter))
        self._entries[waiter] = flow, due

    def remove(self, waiter: Waiter) -> None:
        flow, due = self._entries.pop(waiter)
        del flow.entries[bisect_left(flow.entries, (due, waiter.number))]
        if not flow.entries:
            self._away[flow.key] = self._flows.pop(flow.key)
            if len(self._away) > 4096:
                del self._away[next(iter(self._away))]

    def count(self, priority: float, model: str, caller: str) -> int:
        flow = self._flows.get((priority, model, caller))
        return len(flow.entries) if flow else 0

    def charge(self, waiter: Waiter, tokens: float) -> None:
        key = waiter.priority, waiter.model, waiter.caller
        if flow := self._flows.get(key) or self._away.get(key):
            flow.served += tokens / waiter.weight

    def forgive(self) -> None:
        """Work that kept nobody waiting is not held against its caller."""
        self._away.clear()

    def __iter__(self) -> Iterator[Waiter]:
        """In the order that they would go. Nothing may be added or removed meanwhile."""
        heads = [_head(flow, 0, flow.served) for flow in self._flows.values()]
        heapify(heads)
        while heads:
            _, served, _, index, flow = heads[0]
            yield flow.entries[index][3]
            if index + 1 < len(flow.entries):
                heapreplace(heads, _head(flow, index + 1, served))
            else:
                heappop(heads)


def _head(flow: _Flow, index: int, served: float) -> tuple[float, float, int, int, _Flow]:
    _, number, tokens, waiter = flow.entries[index]
    return -waiter.priority, served + tokens / waiter.weight, number, index, flow
