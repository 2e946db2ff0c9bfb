"""Bans and quarantines. Each is a memo with no expiry, so it reaches every worker."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from cachetools import LRUCache

from llmgate import Call, Record
from llmgate_mesh.topology import Node, origin

Kind = Literal["nodes", "wallets", "quarantine"]
PREFIX = "mesh/1/"
"""Of memo keys. The 1 is the format's version; a kind and a name follow."""

_MAX_COUNTED_BACKENDS = 10_000


def memo_key(kind: Kind, name: str) -> str:
    return f"{PREFIX}{kind}/{node_key(name) if kind == 'nodes' else name}"


def node_key(name: str) -> str:
    """A node is banned by its id or by its host and port, however those are spelt."""
    with contextlib.suppress(ValueError):
        return origin(name).partition("://")[2] if ":" in name else name
    return name


class Bans:
    def __init__(self, nodes: Iterable[str], wallets: Iterable[str]) -> None:
        self.configured = {memo_key("nodes", name) for name in nodes} | {memo_key("wallets", name) for name in wallets}
        self.memos: set[str] = set()
        """The keys of those that were made while a gateway ran."""

    def update(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.memos.discard(key)
        else:
            self.memos.add(key)

    def banned(self, node: Node) -> bool:
        keys = [f"{PREFIX}nodes/{node.name}", f"{PREFIX}nodes/{node.endpoint.partition('://')[2]}"]
        if node.wallet_address:
            keys.append(memo_key("wallets", node.wallet_address))
        return any(key in self.configured or key in self.memos for key in keys)

    def quarantined(self, backend: str) -> bool:
        return memo_key("quarantine", backend) in self.memos

    def listed(self, kind: Kind) -> list[str]:
        start = f"{PREFIX}{kind}/"
        return sorted(key.removeprefix(start) for key in self.configured | self.memos if key.startswith(start))


class VoteLosses:
    """Counts the deterministic votes that each backend has lost in a row."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._counts: LRUCache[str, int] = LRUCache(_MAX_COUNTED_BACKENDS)

    def count(self, record: Record, is_mesh_backend: Callable[[str], bool]) -> Iterator[str]:
        """Yields each backend that this vote takes to the limit."""
        vote: dict[str, Any] = record.notes["vote"]
        winners, dissenters = set(vote["winners"]), set(vote["dissenters"])
        if 2 * vote["agreed"] <= vote["asked"] or len(winners) < 2:
            return
        members = {attempt.backend: {name for name, _, _ in attempt.shares} for attempt in record.attempts}
        shared = set.intersection(*(members.get(winner, set()) for winner in winners))
        for winner in winners - dissenters:
            self._counts.pop(winner, None)
        for loser in filter(is_mesh_backend, dissenters & members.keys()):
            # If the winners all have a node that the loser lacks, that one node may be what is wrong.
            if shared <= members[loser]:
                self._counts[loser] = self._counts.get(loser, 0) + 1
                if self._counts[loser] >= self._limit:
                    del self._counts[loser]
                    yield loser


def deterministic(call: Call) -> bool:
    """Whether honest nodes would all give one answer. llama.cpp takes a seed of -1 as random."""
    seed = call.get("seed")
    return call.get("temperature") == 0 or (type(seed) is int and seed != -1)
