from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from llmgate_redis.client import Client, Operation

T = TypeVar("T")
_MAX_UNSENT = 1000


class Feed(ABC, Generic[T]):
    """Items that go out with the next batch, and reach every other worker. A new worker gets the last `kept`."""

    def __init__(self, client: Client, name: str, kept: int, seconds: int) -> None:
        self._client, self._name, self._kept, self._seconds = client, name, kept, seconds
        self._unsent: deque[T] = deque(maxlen=_MAX_UNSENT)
        self._loaded = False
        client.sources.append(self.changes)
        client.listeners[name] = self._on_message

    def changes(self, resync: bool) -> Iterable[Operation]:
        if not self._loaded:
            yield Operation(("recent", self._name), self.load_recent)
        if self._unsent:
            lines = [self._line(item) for item in self._unsent]
            self._unsent.clear()
            yield Operation(("feed", self._name, lines, self._kept, self._seconds))

    @abstractmethod
    def _line(self, item: T) -> str: ...

    @abstractmethod
    def _receive(self, lines: list[bytes]) -> None: ...

    def load_recent(self, lines: list[bytes]) -> None:
        self._loaded = True
        self._receive(lines)

    def _on_message(self, message: bytes) -> None:
        sender, *lines = message.split(b"\n")
        if sender.decode() != self._client.worker:
            self._receive(lines)
