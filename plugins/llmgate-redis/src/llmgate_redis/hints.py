from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from llmgate import HintStore
from llmgate_redis.link import Link, Operation

_DEEPEST_KEYS = 64  # A long conversation's earlier keys went with its earlier turns.
_MOST_UNSENT = 1000
_KEPT_FOR_NEWCOMERS = 5000


class RedisHints:
    """A `HintStore`. Reads are from memory. Writes ride with the next batch, and reach every worker's memory."""

    def __init__(self, link: Link, mirror: HintStore) -> None:
        self._link = link
        self._mirror = mirror
        self._unsent: deque[tuple[Sequence[int], str, float]] = deque(maxlen=_MOST_UNSENT)
        self._caught_up = False
        link.sources.append(self)
        link.listeners["hints"] = self._hear

    def get(self, key: int) -> Mapping[str, float] | None:
        return self._mirror.get(key)

    def put(self, keys: Sequence[int], backend: str, stamp: float) -> None:
        self._mirror.put(keys, backend, stamp)
        self._unsent.append((keys[-_DEEPEST_KEYS:], backend, stamp))

    def changes(self, everything: bool) -> Iterable[Operation]:
        if not self._caught_up:
            yield Operation(("recent_hints",), self._catch_up)
        if self._unsent:
            # As text, because Lua would round a 64-bit key.
            hints = [json.dumps(hint) for hint in self._unsent]
            self._unsent.clear()
            yield Operation(("hints", hints, _KEPT_FOR_NEWCOMERS))

    def _catch_up(self, hints: list[bytes]) -> None:
        self._caught_up = True
        self._learn(hints)

    def _hear(self, message: bytes) -> None:
        sender, *hints = message.split(b"\n")
        if sender.decode() != self._link.worker:
            self._learn(hints)

    def _learn(self, hints: list[bytes]) -> None:
        for hint in hints:
            self._mirror.put(*json.loads(hint))
