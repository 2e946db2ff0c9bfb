from collections import deque
from collections.abc import Callable

from llmgate_redis.client import Client
from llmgate_redis.feed import Feed

_KEPT_FOR_NEW_WORKERS, _KEPT_SECONDS = 3000, 3600


class RedisBroadcast(Feed[bytes]):
    """A `Broadcast`. What is sent during an outage is lost, since it would be out of date by the end."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, "broadcasts", _KEPT_FOR_NEW_WORKERS, _KEPT_SECONDS)
        self._unread: deque[bytes] = deque(maxlen=_KEPT_FOR_NEW_WORKERS)
        self._received: Callable[[bytes], None] = self._unread.append

    def send(self, message: bytes) -> None:
        if not self._client.down:
            self._unsent.append(message)
            self._client.flush_soon()

    def watch(self, received: Callable[[bytes], None]) -> None:
        self._received = received
        while self._unread:
            received(self._unread.popleft())

    def _line(self, item: bytes) -> str:
        return item.decode()

    def _receive(self, lines: list[bytes]) -> None:
        for line in lines:
            self._received(line)

    def load_recent(self, lines: list[bytes]) -> None:
        self._unread.clear()  # They are among these.
        super().load_recent(lines)
