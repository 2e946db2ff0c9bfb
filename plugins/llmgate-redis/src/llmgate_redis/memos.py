from __future__ import annotations

import functools
import logging
import math
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llmgate import MemoStore
from llmgate_redis.link import Link, Operation, escaped, unavailable, unescaped

logger = logging.getLogger("llmgate.redis")
_MOST_UNSENT = 10_000
_LONGEST_SECONDS = 10 * 365 * 86400
_REMOVED = "-"


class _Standing(NamedTuple):
    """The later version wins wherever two meet. A removal is kept too, or a worker that missed it would undo it."""

    version: int
    value: bytes | None


class RedisMemos:
    """A `MemoStore`. Every worker has all the standing memos, so any one of them can give them back to Redis."""

    def __init__(self, link: Link, local: MemoStore) -> None:
        self._link = link
        self._local = local
        """Has this worker's own memos with `seconds`, for when Redis is away."""
        self._standing: dict[str, _Standing] = {}
        self._unsent: deque[Operation] = deque(maxlen=_MOST_UNSENT)
        self._changed: Callable[[str, bytes | None], None] = lambda key, value: None
        link.sources.append(self)
        link.listeners["memos"] = self._hear
        local.watch(self._inherit)

    async def get(self, key: str) -> bytes | None:
        if (memo := self._standing.get(key)) and memo.value is not None:
            return memo.value
        found: list[bytes] | None = await self._link.ask(("recall", escaped(key)), lambda reply: reply)
        if found is None:
            return None if memo else await self._local.get(key)
        return b64decode(found[0]) if found else None

    async def put(self, key: str, value: bytes | None, seconds: float | None = None) -> None:
        if value is not None and seconds is not None:
            await self._local.put(key, value, seconds)
            ends = math.ceil(self._link.now() + min(seconds, _LONGEST_SECONDS) * 1000)
            words = "remember", escaped(key), _text(value), ends
            await self._link.ask(words, functools.partial(self._remembered, words))
        elif await self._link.ask(("stand", escaped(key), _text(value)), self._stood):
            await self._local.put(key, None)
        else:
            raise unavailable()

    def watch(self, changed: Callable[[str, bytes | None], None]) -> None:
        self._changed = changed
        for key, memo in sorted(self._standing.items(), key=lambda item: item[1].version):
            if memo.value is not None:
                changed(key, memo.value)

    def changes(self, everything: bool) -> Iterable[Operation]:
        if everything:
            ours = [(escaped(key), str(memo.version), _text(memo.value)) for key, memo in self._standing.items()]
            yield Operation(("merge", ours), self._merged)
        while self._unsent:
            yield self._unsent.popleft()

    async def hand_back(self) -> None:
        """Leaves the standing memos in the store that takes over."""
        for key, memo in list(self._standing.items()):
            await self._local.put(key, memo.value)

    def _inherit(self, key: str, value: bytes | None) -> None:
        self._standing.setdefault(key, _Standing(0, value))

    def _remembered(self, words: tuple[Any, ...], reply: int | None) -> None:
        if reply is None:
            self._unsent.append(Operation(words))

    def _stood(self, entry: bytes | None) -> bool:
        if entry is not None:
            self._hear(entry)
        return entry is not None

    def _merged(self, entries: list[bytes]) -> None:
        for entry in sorted(entries, key=lambda entry: int(entry.partition(b" ")[0])):
            self._hear(entry)

    def _hear(self, entry: bytes) -> None:
        version, text, name = entry.split(b" ", 2)
        key, memo = unescaped(name), _Standing(int(version), None if text.decode() == _REMOVED else b64decode(text))
        known = self._standing.get(key, _Standing(-1, None))
        if memo.version <= known.version:
            return
        self._standing[key] = memo
        if memo.value != known.value:
            try:
                self._changed(key, memo.value)
            except Exception:
                logger.exception("A plugin failed on hearing of the memo %r.", key)


def _text(value: bytes | None) -> str:
    return _REMOVED if value is None else b64encode(value).decode()
