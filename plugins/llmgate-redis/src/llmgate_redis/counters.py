from collections.abc import Iterable

from llmgate_redis.client import Client, Operation


class Counters:
    """What this worker holds of each counter of slots or of calls at once. Redis frees it if the worker dies."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._amounts: dict[str, int] = {}
        self._changed: set[str] = set()
        client.sources.append(self.changes)

    def __getitem__(self, counter: str) -> int:
        return self._amounts.get(counter, 0)

    def take(self, counter: str, amount: int) -> None:
        self._amounts[counter] = self[counter] + amount
        if self._client.down:  # Otherwise it was Redis that granted it.
            self._changed.add(counter)

    def free(self, counter: str, amount: int) -> None:
        if left := self._amounts.pop(counter) - amount:
            self._amounts[counter] = left
        self._changed.add(counter)
        self._client.flush_soon()

    def changes(self, resync: bool) -> Iterable[Operation]:
        changed, self._changed = self._changed, set()
        return [Operation(("hold", counter, self[counter])) for counter in (self._amounts if resync else changed)]
