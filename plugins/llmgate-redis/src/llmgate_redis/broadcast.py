from collections import deque
from collections.abc import Callable, Iterable

from llmgate_redis.client import Client, Operation

_MAX_UNSENT = 1000
_KEPT_FOR_NEW_WORKERS = 3000


class RedisBroadcast:
    """A `Broadcast`. What is sent during an outage is lost, since it would be out of date by the end."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unsent: deque[str] = deque(maxlen=_MAX_UNSENT)
        self._unread: deque[bytes] = deque(maxlen=_KEPT_FOR_NEW_WORKERS)
        self._received: Callable[[bytes], None] = self._unread.append
        self._loaded = False
        client.sources.append(self.changes)
        client.listeners["broadcast"] = self._on_message

    def send(self, message: bytes) -> None:
        if not self._client.down:
            self._unsent.append(message.decode())
            self._client.flush_soon()

    def watch(self, received: Callable[[bytes], None]) -> None:
        self._received = received
        while self._unread:
            received(self._unread.popleft())

    def changes(self, resync: bool) -> Iterable[Operation]:
        if not self._loaded:
            yield Operation(("recent_broadcasts",), self._load_recent)
        if self._unsent:
            messages = list(self._unsent)
            self._unsent.clear()
            yield Operation(("broadcast", messages, _KEPT_FOR_NEW_WORKERS))

    def _load_recent(self, messages: list[bytes]) -> None:
        self._loaded = True
        self._unread.clear()  # They are among these.
        self._unread.extend(messages)

    def _on_message(self, message: bytes) -> None:
        sender, *messages = message.split(b"\n")
        if sender.decode() != self._client.worker:
            for each in messages:
                self._received(each)
