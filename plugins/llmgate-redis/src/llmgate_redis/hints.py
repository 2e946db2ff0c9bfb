import json
from collections.abc import Mapping, Sequence

from llmgate import HintStore
from llmgate_redis.client import Client
from llmgate_redis.feed import Feed

_MAX_KEYS_SENT = 64  # A long conversation's earlier keys went with its earlier turns.
_KEPT_FOR_NEW_WORKERS, _KEPT_SECONDS = 5000, 86400

_Hint = tuple[Sequence[int], str, float]


class RedisHints(Feed[_Hint]):
    """A `HintStore`. Reads are from memory. Writes are sent with the next batch, and reach every worker's memory."""

    def __init__(self, client: Client, local: HintStore) -> None:
        super().__init__(client, "hints", _KEPT_FOR_NEW_WORKERS, _KEPT_SECONDS)
        self._local = local

    def get(self, key: int) -> Mapping[str, float] | None:
        return self._local.get(key)

    def put(self, keys: Sequence[int], backend: str, stamp: float) -> None:
        self._local.put(keys, backend, stamp)
        self._unsent.append((keys[-_MAX_KEYS_SENT:], backend, stamp))

    def _line(self, item: _Hint) -> str:
        return json.dumps(item)  # As text, because Lua would round a 64-bit key.

    def _receive(self, lines: list[bytes]) -> None:
        for line in lines:
            self._local.put(*json.loads(line))
