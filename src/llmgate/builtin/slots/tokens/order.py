"""Whose call goes next. Teams and callers share by the work that they cause, and a caller's short calls go first."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace

from msgspec import Struct

from llmgate import Backend
from llmgate.builtin.slots.waiter import Waiter

_MOST_AWAY = 4096
Entry = tuple[float, int, float, Waiter]
"""When a waiter is due, its number, its tokens, and the waiter."""


class _Team(Struct, eq=False):
    served: float = 0.0
    """The tokens that its members have been charged, over its weight."""


class _Flow(Struct, eq=False):
    """One caller's waiters in a line."""

    backends: frozenset[Backend]
    served: float
    """The tokens that it has been charged, over its weight. In a team, that counts only against the other members."""
    team: _Team | None
    entries: list[Entry] = []


class _Line(Struct):
    """The callers of one model at one priority."""

    flows: dict[str, _Flow] = {}
    away: dict[str, _Flow] = {}
    """Those with nothing waiting now, whose next call may come while the others still wait."""
    teams: dict[str, _Team] = {}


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
                line.teams.clear()
            before, backends = line.away.pop(waiter.caller, None), frozenset(waiter.backends)
            team = None if waiter.team is None else line.teams.setdefault(waiter.team, _Team())
            served = before.served if before else 0.0
            if not (again and before):
                front = self._front(waiter.priority, backends)
                if team is not None:
                    members = [other.served for other in line.flows.values() if other.team is team]
                    team.served, front = team.served if members else max(team.served, front), min(members, default=0.0)
                served = max(served, front)
            flow = line.flows[waiter.caller] = _Flow(backends, served, team)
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
            if flow.team is not None:
                flow.team.served += tokens / waiter.team_weight

    def forget_empty_lines(self) -> None:
        self._lines = {key: line for key, line in self._lines.items() if line.flows}

    def _front(self, priority: float, backends: frozenset[Backend]) -> float:
        flows = (flow for key, line in self._lines.items() if key[0] == priority for flow in line.flows.values())
        return min(
            ((flow.team or flow).served for flow in flows if not backends.isdisjoint(flow.backends)), default=0.0
        )

    def __iter__(self) -> Iterator[Waiter]:
        """In the order that they would go. Nothing may be added or removed meanwhile."""
        shares: list[tuple[float, Iterator[Entry]]] = []
        teams: dict[_Team, list[tuple[float, Iterator[Entry]]]] = {}
        for line in self._lines.values():
            for flow in line.flows.values():
                (teams.setdefault(flow.team, []) if flow.team else shares).append((flow.served, iter(flow.entries)))
        shares += [(team.served, _in_turn(members, among_teams=False)) for team, members in teams.items()]
        return (entry[3] for entry in _in_turn(shares, among_teams=True))


def _in_turn(shares: list[tuple[float, Iterator[Entry]]], *, among_teams: bool) -> Iterator[Entry]:
    """Merges the entries of those that share, each given with what it has been served."""

    def head(served: float, entry: Entry, rest: Iterator[Entry]) -> tuple[float, float, int, Entry, Iterator[Entry]]:
        _, number, tokens, waiter = entry
        weight = waiter.team_weight if among_teams and waiter.team is not None else waiter.weight
        return -waiter.priority, served + tokens / weight, number, entry, rest

    heads = [head(served, next(entries), entries) for served, entries in shares]
    heapify(heads)
    while heads:
        _, served, _, entry, rest = heads[0]
        yield entry
        if following := next(rest, None):
            heapreplace(heads, head(served, following, rest))
        else:
            heappop(heads)
