import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from llmgate import HintStore
from llmgate_redis.client import Client, Operation

_MAX_KEYS_SENT = 64  # A long conversation's earlier keys went with its earlier turns.
_MAX_UNSENT = 1000
_KEPT_FOR_NEW_WORKERS = 5000


class RedisHints:
    """A `HintStore`. Reads are from memory. Writes are sent with the next batch, and reach every worker's memory."""

    def __init__(self, client: Client, local: HintStore) -> None:
        self._client = client
        self._local = local
        self._unsent: deque[tuple[Sequence[int], str, float]] = deque(maxlen=_MAX_UNSENT)
        self._loaded = False
        client.sources.append(self.changes)
        client.listeners["hints"] = self._on_message

    def get(self, key: int) -> Mapping[str, float] | None:
        return self._local.get(key)

    def put(self, keys: Sequence[int], backend: str, stamp: float) -> None:
        self._local.put(keys, backend, stamp)
        self._unsent.append((keys[-_MAX_KEYS_SENT:], backend, stamp))

    def changes(self, resync: bool) -> Iterable[Operation]:
        if not self._loaded:
            yield Operation(("recent_hints",), self._load_recent)
        if self._unsent:
            # As text, because Lua would round a 64-bit key.
            hints = [json.dumps(hint) for hint in self._unsent]
            self._unsent.clear()
            yield Operation(("hints", hints, _KEPT_FOR_NEW_WORKERS))

    def _load_recent(self, hints: list[bytes]) -> None:
        self._loaded = True
        self._store(hints)

    def _on_message(self, message: bytes) -> None:
        sender, *hints = message.split(b"\n")
        if sender.decode() != self._client.worker:
            self._store(hints)

    def _store(self, hints: list[bytes]) -> None:
        for hint in hints:
            self._local.put(*json.loads(hint))
