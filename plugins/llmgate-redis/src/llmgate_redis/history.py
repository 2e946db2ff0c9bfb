import asyncio
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable

from llmgate import History
from llmgate_redis.client import Client, Operation, escaped, unavailable

_MAX_UNSENT_BYTES = 8 << 20
_MAX_BYTES_PER_BATCH = 256 << 10
_MAX_SECONDS = 10 * 365 * 86400
_SEND_WITHIN_SECONDS = 0.05


class RedisHistory:
    """A `HistoryStore`. Entries go with a batch that is sent anyway, if one comes soon. In an outage they wait here."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unsent: deque[tuple[History, str, bytes]] = deque()
        self._unsent_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        client.sources.append(self.changes)

    def add(self, history: History, group: str, entry: bytes) -> None:
        if len(entry) > history.most_bytes:
            return
        self._unsent.append((history, group, entry))
        self._unsent_bytes += len(entry)
        while self._unsent_bytes > _MAX_UNSENT_BYTES and len(self._unsent) > 1:
            self._take_oldest()
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SEND_WITHIN_SECONDS, self._client.flush_soon)

    async def read(self, history: History, containing: bytes = b"") -> AsyncGenerator[bytes]:
        if self._client.down:
            for own, _, entry in reversed(list(self._unsent)):
                if own.name == history.name and containing in entry:
                    yield entry
        start = "+inf"
        while start:
            command = "page", escaped(history.name), start, containing.decode(), _milliseconds(history)
            after, *entries = await self._client.request(command, lambda reply: reply or [b""])
            start = after.decode()
            for entry in entries:
                yield entry

    async def clear(self, history: History) -> None:
        self._unsent = deque(item for item in self._unsent if item[0].name != history.name)
        self._unsent_bytes = sum(len(entry) for _, _, entry in self._unsent)
        if not await self._client.request(("clear", escaped(history.name)), bool):
            raise unavailable()

    def changes(self, resync: bool) -> Iterable[Operation]:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        batch: defaultdict[History, list[tuple[str, str]]] = defaultdict(list)
        enough = self._unsent_bytes - _MAX_BYTES_PER_BATCH
        # A batch that joins may well fail, and its entries would be lost with it.
        while not resync and self._unsent and self._unsent_bytes > enough:
            history, group, entry = self._take_oldest()
            batch[history].append((escaped(group), entry.decode(errors="replace")))
        if self._unsent:
            self._client.flush_soon()
        for history, entries in batch.items():
            yield Operation(("append", escaped(history.name), entries, history.most_bytes, _milliseconds(history)))

    def _take_oldest(self) -> tuple[History, str, bytes]:
        oldest = self._unsent.popleft()
        self._unsent_bytes -= len(oldest[2])
        return oldest


def _milliseconds(history: History) -> int:
    return math.ceil(min(history.seconds, _MAX_SECONDS) * 1000)
