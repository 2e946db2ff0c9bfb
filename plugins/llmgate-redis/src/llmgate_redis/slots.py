from __future__ import annotations

import functools
import json
from collections.abc import Callable

from msgspec import Struct

from llmgate import Backend, Lease, Pool
from llmgate_redis.holdings import Holdings
from llmgate_redis.lines import Lines
from llmgate_redis.link import Link, unavailable


class _Grant(Struct):
    counter: str
    limit: int
    slots: int = 0


class RedisSlots:
    """A `SlotStore`."""

    def __init__(self, link: Link, holdings: Holdings, pool: Pool) -> None:
        self._link = link
        self._holdings = holdings
        self._pool = pool
        self._lines = Lines(link, self._ask_again)
        self._grants: dict[Lease, _Grant] = {}
        self._needed_whole: set[str] = set()
        self._freed: Callable[[Backend], None] = lambda backend: None

    def __len__(self) -> int:
        return sum(grant.slots for grant in self._grants.values())

    async def acquire(self, lease: Lease, model: str | None, limit: int | None) -> int:
        if limit is None:
            return lease.slots
        grant = self._grants[lease] = _Grant(_counter(lease.backend.key, model), limit)
        self._lines.asking(grant.counter)
        words = "take", grant.counter, limit, lease.slots
        if not await self._link.ask(words, functools.partial(self._answered, lease, grant)):
            del self._grants[lease]
            raise unavailable()
        if not grant.slots:
            del self._grants[lease]
        return grant.slots

    def release(self, lease: Lease) -> None:
        self._link.hurry()  # Even with no limit: the call's hints go now.
        grant = self._grants.pop(lease, None)
        if grant is None or not grant.slots:
            return
        self._holdings.free(grant.counter, grant.slots)
        if grant.slots < lease.slots:
            # The call could not use a part. Unless the backend drains for it, narrower calls would starve it.
            self._link.tell("wait_first", grant.counter, grant.limit, lease.slots)
            self._lines.refused(grant.counter)
            self._needed_whole.add(grant.counter)

    def watch(self, freed: Callable[[Backend], None]) -> None:
        self._freed = freed

    def _answered(self, lease: Lease, grant: _Grant, granted: int | None) -> bool:
        """False if the call must be turned away."""
        if granted is None:
            if self._link.refuses:
                return False
            granted = self._own_share(grant, lease.slots)
        counter, cancelled = grant.counter, lease not in self._grants
        if granted:
            grant.slots = granted
            self._holdings.take(counter, granted)
        else:
            self._lines.refused(counter)
        if granted == lease.slots:
            self._needed_whole.discard(counter)
            self._lines.served(counter)
        if cancelled:
            if granted:
                self._holdings.free(counter, granted)
            self._lines.wake(counter)
        return True

    def _own_share(self, grant: _Grant, wanted: int) -> int:
        held, share = self._holdings[grant.counter], max(grant.limit // self._link.workers, 1)
        if not held and grant.counter in self._needed_whole:
            return wanted  # A call that is wider than the share runs alone.
        return max(min(wanted, share - held), 0)

    def _ask_again(self, counter: str) -> None:
        key = json.loads(counter)[0]
        if backend := next((backend for backend in self._pool if backend.key == key), None):
            self._freed(backend)


@functools.lru_cache(maxsize=4096)
def _counter(backend: str, model: str | None) -> str:
    return json.dumps([backend, model])
