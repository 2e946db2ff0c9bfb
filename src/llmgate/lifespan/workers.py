"""Workers with no shared store each count slots alone. Those that can see each other share out the learned ones."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
import sys
from collections.abc import Iterator

from llmgate.backends.pool import Pool

logger = logging.getLogger("llmgate")
_MOST_WORKERS = 128
_RECOUNT_SECONDS = 2
_WARNING = (
    "This gateway is one of several workers. On Linux they share out the slots that servers report, but each counts "
    "stated slots and rate limits alone. Run one worker, or list the `redis` plugin."
)


@contextlib.contextmanager
def sharing_slots(pool: Pool) -> Iterator[None]:
    servers = sorted(f"{b.address} {b.target.socket}" for b in pool if b.target.app is None)
    if servers and (stated := os.environ.get("WEB_CONCURRENCY", "")).isdecimal() and int(stated) > 1:
        logger.warning(_WARNING)
    if not servers or sys.platform != "linux":
        yield
        return
    name = hashlib.sha256(repr((os.getppid(), servers)).encode()).hexdigest()
    with contextlib.closing(_Siblings(pool, f"\0llmgate-{name}")):
        yield


class _Siblings:
    """Each worker holds a numbered name in Linux's abstract socket space, which leaves no file and dies with it."""

    def __init__(self, pool: Pool, prefix: str) -> None:
        self._pool, self._loop = pool, asyncio.get_running_loop()
        self._names = [f"{prefix}-{number}" for number in range(_MOST_WORKERS)]
        self._timer: asyncio.TimerHandle | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._own = next(filter(self._bind, self._names), None)
        self._loop.add_reader(self._socket.fileno(), self._on_notice)
        for name in self._recount():
            with contextlib.suppress(OSError):
                self._socket.sendto(b"joined", name)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._pool.share_slots(0, 1)

    def _bind(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            self._socket.bind(name)
            return True
        return False

    def _on_notice(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.recv(16)
        self._recount()

    def _recount(self) -> list[str]:
        """Returns the others' names."""
        held = []
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asking:
            held = [name for name in self._names if asking.connect_ex(name) == 0]
        if self._own in held:
            if len(held) > 1 and self._pool.share[1] == 1:
                logger.warning(_WARNING)
            self._pool.share_slots(held.index(self._own), len(held))
        if self._timer is not None:
            self._timer.cancel()
        if len(held) != 1:  # One that dies sends no notice.
            self._timer = self._loop.call_later(_RECOUNT_SECONDS, self._recount)
        return [name for name in held if name != self._own]
