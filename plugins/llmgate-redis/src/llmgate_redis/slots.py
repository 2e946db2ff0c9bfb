import functools
import json
from collections.abc import Callable

from msgspec import Struct

from llmgate import Backend, Lease, Pool
from llmgate_redis.client import Client, unavailable
from llmgate_redis.counters import Counters
from llmgate_redis.wait_queues import WaitQueues


class _Grant(Struct):
    counter: str
    limit: int
    slots: int = 0


class RedisSlots:
    """A `SlotStore`."""

    def __init__(self, client: Client, counters: Counters, pool: Pool) -> None:
        self._client = client
        self._counters = counters
        self._pool = pool
        self._queues = WaitQueues(client, self._retry)
        self._grants: dict[Lease, _Grant] = {}
        self._needs_all_slots: set[str] = set()
        self._freed: Callable[[Backend], None] = lambda backend: None

    def __len__(self) -> int:
        return sum(grant.slots for grant in self._grants.values())

    async def acquire(self, lease: Lease, model: str | None, limit: int | None) -> int:
        if limit is None:
            return lease.slots
        grant = self._grants[lease] = _Grant(json.dumps([lease.backend.key, model]), limit)
        self._queues.cancel_timeout(grant.counter)
        command = "take", grant.counter, limit, lease.slots
        if not await self._client.request(command, functools.partial(self._on_reply, lease, grant)):
            del self._grants[lease]
            raise unavailable()
        if not grant.slots:
            del self._grants[lease]
        return grant.slots

    def release(self, lease: Lease) -> None:
        self._client.flush_soon()  # Even with no limit: the call's hints go now.
        grant = self._grants.pop(lease, None)
        if grant is None or not grant.slots:
            return
        self._counters.free(grant.counter, grant.slots)
        if grant.slots < lease.slots:
            # The call could not use a part. Unless the backend drains for it, narrower calls would starve it.
            self._client.send("wait_first", grant.counter, grant.limit, lease.slots)
            self._queues.refused(grant.counter)
            self._needs_all_slots.add(grant.counter)

    def watch(self, freed: Callable[[Backend], None]) -> None:
        self._freed = freed

    def _on_reply(self, lease: Lease, grant: _Grant, granted: int | None) -> bool:
        """False if the call must be turned away."""
        if granted is None:
            if self._client.refuses_calls:
                return False
            granted = self._own_share(grant, lease.slots)
        counter, cancelled = grant.counter, lease not in self._grants
        if granted:
            grant.slots = granted
            self._counters.take(counter, granted)
        else:
            self._queues.refused(counter)
        if granted == lease.slots:
            self._needs_all_slots.discard(counter)
            self._queues.granted(counter)
        if cancelled:
            if granted:
                self._counters.free(counter, granted)
            self._queues.wake(counter)
        return True

    def _own_share(self, grant: _Grant, wanted: int) -> int:
        held, share = self._counters[grant.counter], max(grant.limit // self._client.workers, 1)
        if not held and grant.counter in self._needs_all_slots:
            return wanted  # A call that is wider than the share runs alone.
        return max(min(wanted, share - held), 0)

    def _retry(self, counter: str) -> None:
        key = json.loads(counter)[0]
        if backend := next((backend for backend in self._pool if backend.key == key), None):
            self._freed(backend)
