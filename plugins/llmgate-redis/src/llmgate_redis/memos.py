import functools
import logging
import math
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llmgate import MemoStore
from llmgate_redis.client import Client, Operation, escaped, unavailable, unescaped

logger = logging.getLogger("llmgate.redis")
_MAX_UNSENT = 10_000
_MAX_SECONDS = 10 * 365 * 86400
_REMOVED = "-"


class _Permanent(NamedTuple):
    """A memo with no expiry. The later version wins. Removals are kept, or a worker that missed one would undo it."""

    version: int
    value: bytes | None


class RedisMemos:
    """A `MemoStore`. Every worker has all the permanent memos, so any one of them can give them back to Redis."""

    def __init__(self, client: Client, local: MemoStore) -> None:
        self._client = client
        self._local = local
        """Has this worker's own memos with `seconds`, for when Redis is down."""
        self._permanent: dict[str, _Permanent] = {}
        self._unsent: deque[Operation] = deque(maxlen=_MAX_UNSENT)
        self._changed: Callable[[str, bytes | None], None] = lambda key, value: None
        client.sources.append(self.changes)
        client.listeners["memos"] = self._on_message
        local.watch(self._copy_from_local)

    async def get(self, key: str) -> bytes | None:
        if (memo := self._permanent.get(key)) and memo.value is not None:
            return memo.value
        found: list[bytes] | None = await self._client.request(("recall", escaped(key)), lambda reply: reply)
        if found is None:
            return None if memo else await self._local.get(key)
        return b64decode(found[0]) if found else None

    async def put(self, key: str, value: bytes | None, seconds: float | None = None) -> None:
        if value is not None and seconds is not None:
            await self._local.put(key, value, seconds)
            ends = math.ceil(self._client.now() + min(seconds, _MAX_SECONDS) * 1000)
            command = "remember", escaped(key), _encode(value), ends
            await self._client.request(command, functools.partial(self._resend_if_lost, command))
        elif await self._client.request(("stand", escaped(key), _encode(value)), self._on_stored):
            await self._local.put(key, None)
        else:
            raise unavailable()

    def watch(self, changed: Callable[[str, bytes | None], None]) -> None:
        self._changed = changed
        for key, memo in sorted(self._permanent.items(), key=lambda item: item[1].version):
            if memo.value is not None:
                changed(key, memo.value)

    def changes(self, resync: bool) -> Iterable[Operation]:
        if resync:
            ours = [(escaped(key), str(memo.version), _encode(memo.value)) for key, memo in self._permanent.items()]
            yield Operation(("merge", ours), self._on_merged)
        while self._unsent:
            yield self._unsent.popleft()

    async def copy_to_local(self) -> None:
        """Leaves the permanent memos in the store that takes over."""
        for key, memo in list(self._permanent.items()):
            await self._local.put(key, memo.value)

    def _copy_from_local(self, key: str, value: bytes | None) -> None:
        self._permanent.setdefault(key, _Permanent(0, value))

    def _resend_if_lost(self, command: tuple[Any, ...], reply: int | None) -> None:
        if reply is None:
            self._unsent.append(Operation(command))

    def _on_stored(self, entry: bytes | None) -> bool:
        if entry is not None:
            self._on_message(entry)
        return entry is not None

    def _on_merged(self, entries: list[bytes]) -> None:
        for entry in sorted(entries, key=lambda entry: int(entry.partition(b" ")[0])):
            self._on_message(entry)

    def _on_message(self, entry: bytes) -> None:
        version, text, name = entry.split(b" ", 2)
        key, memo = unescaped(name), _Permanent(int(version), None if text.decode() == _REMOVED else b64decode(text))
        known = self._permanent.get(key, _Permanent(-1, None))
        if memo.version <= known.version:
            return
        self._permanent[key] = memo
        if memo.value != known.value:
            try:
                self._changed(key, memo.value)
            except Exception:
                logger.exception("A plugin failed on a change to the memo %r.", key)


def _encode(value: bytes | None) -> str:
    return _REMOVED if value is None else b64encode(value).decode()
