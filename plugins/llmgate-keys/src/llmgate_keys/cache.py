"""The active keys, in one worker's memory."""

import time
from collections.abc import Iterable

from llmgate import Caller
from llmgate_keys import secret
from llmgate_keys.records import Key


class Cache:
    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self._by_id: dict[str, tuple[Key, Caller]] = {}
        self._by_name: dict[str, dict[str, Key]] = {}
        for key in keys:
            self.put(key)

    def __len__(self) -> int:
        return len(self._by_id)

    def put(self, key: Key) -> None:
        self._by_id[key.id] = key, key.caller(key.id)
        self._by_name.setdefault(key.name, {})[key.id] = key
        if key.status(time.time()) != "active":
            self._drop(key)

    def find(self, key_id: str, offered: bytes) -> tuple[Key, Caller] | None:
        found = self._by_id.get(key_id)
        return found if found and found[0].accepts(secret.hashed(offered), time.time()) else None

    def callers(self, name: str | None) -> list[Caller]:
        now = time.time()
        ids = self._by_id if name is None else self._by_name.get(name, {})
        for key in [key for key, _ in map(self._by_id.__getitem__, ids) if key.status(now) != "active"]:
            self._drop(key)
        return [self._by_id[key_id][1] for key_id in ids]

    def _drop(self, key: Key) -> None:
        del self._by_id[key.id], self._by_name[key.name][key.id]
        if not self._by_name[key.name]:
            del self._by_name[key.name]
