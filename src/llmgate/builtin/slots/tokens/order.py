"""Whose call goes next. Callers share by the work that they cause, and a caller's short calls go first."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace

from msgspec import Struct

from llmgate import Backend
from llmgate.builtin.slots.waiter import Waiter

_MOST_AWAY = 4096


class _Flow(Struct, eq=False):
    """One caller's waiters in a line."""

    backends: frozenset[Backend]
    served: float
    """The tokens that it has been charged, over its weight."""
    entries: list[tuple[float, int, float, Waiter]] = []


class _Line(Struct):
    """The callers of one model at one priority."""

    flows: dict[str, _Flow] = {}
    away: dict[str, _Flow] = {}
    """Those with nothing waiting now, whose next call may come while the others still wait."""


class WorkOrder:
    def __init__(self) -> None:
        self._lines: dict[tuple[float, str], _Line] = {}
        self._entries: dict[Waiter, tuple[_Line, float]] = {}

    def add(self, waiter: Waiter, due: float, tokens: float) -> None:
        """A caller's calls go in order of `due`. A caller that had none waiting saves up no claim meanwhile."""
        key, again = (waiter.priority, waiter.model), waiter.ordered_at == waiter.priority
        line, waiter.ordered_at = self._lines.get(key) or self._lines.setdefault(key, _Line()), waiter.priority
        if (flow := line.flows.get(waiter.caller)) is None:
            if not line.flows and not again:
                line.away.clear()  # Work that keeps nobody waiting now is no longer held against its caller.
            before, backends = line.away.pop(waiter.caller, None), frozenset(waiter.backends)
            served = before.served if before else 0.0
            if not (again and before):
                served = max(served, self._front(waiter.priority, backends))
            flow = line.flows[waiter.caller] = _Flow(backends, served)
        insort(flow.entries, (due, waiter.number, tokens, waiter))
        self._entries[waiter] = line, due

    def remove(self, waiter: Waiter) -> None:
        line, due = self._entries.pop(waiter)
        flow = line.flows[waiter.caller]
        del flow.entries[bisect_left(flow.entries, (due, waiter.number))]
        if not flow.entries:
            line.away[waiter.caller] = line.flows.pop(waiter.caller)
            if len(line.away) > _MOST_AWAY:
                del line.away[next(iter(line.away))]

    def count(self, priority: float, model: str, caller: str) -> int:
        flow = line.flows.get(caller) if (line := self._lines.get((priority, model))) else None
        return len(flow.entries) if flow else 0

    def charge(self, waiter: Waiter, tokens: float) -> None:
        line = self._lines.get((waiter.priority, waiter.model))
        if line and (flow := line.flows.get(waiter.caller) or line.away.get(waiter.caller)):
            flow.served += tokens / waiter.weight

    def forget_empty_lines(self) -> None:
        self._lines = {key: line for key, line in self._lines.items() if line.flows}

    def _front(self, priority: float, backends: frozenset[Backend]) -> float:
        flows = (flow for key, line in self._lines.items() if key[0] == priority for flow in line.flows.values())
        return min((flow.served for flow in flows if not backends.isdisjoint(flow.backends)), default=0.0)

    def __iter__(self) -> Iterator[Waiter]:
        """In the order that they would go. Nothing may be added or removed meanwhile."""
        heads = [_head(flow, 0, flow.served) for line in self._lines.values() for flow in line.flows.values()]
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
