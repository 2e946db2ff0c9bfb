from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from llmgate import Gateway
from llmgate_redis.broadcast import RedisBroadcast
from llmgate_redis.client import Client
from llmgate_redis.counters import Counters
from llmgate_redis.hints import RedisHints
from llmgate_redis.history import RedisHistory
from llmgate_redis.memos import RedisMemos
from llmgate_redis.options import Options
from llmgate_redis.rates import RedisRates
from llmgate_redis.slots import RedisSlots

KEPT_AS = "redis"


class RedisStores:
    """The stores and their client. They outlive a reload, because the leases of running calls must."""

    def __init__(self, gateway: Gateway, options: Options) -> None:
        self._stores = stores = gateway.stores
        self._client = client = Client(options)
        counters = Counters(client)
        self._slots = RedisSlots(client, counters, gateway.pool)
        self._memos = RedisMemos(client, stores.memos)
        self._redis_stores = {
            "slots": self._slots,
            "hints": RedisHints(client, stores.hints),
            "rates": RedisRates(client, counters),
            "memos": self._memos,
            "history": RedisHistory(client),
            "broadcast": RedisBroadcast(client),
            "unavailable": lambda: client.down,
        }
        self._replaced = {name: getattr(stores, name) for name in self._redis_stores}
        self._active_options: list[Options] = []
        """The options of each running plugin. The last are in force."""

    @asynccontextmanager
    async def using(self, options: Options) -> AsyncIterator[None]:
        if self._active_options and options.server.url != self._client.options.server.url:
            await self._client.check(options)  # A reload with a wrong URL must leave the working client alone.
        self._active_options.append(options)
        try:
            await (self._start() if len(self._active_options) == 1 else self._client.switch(options))
            yield
        finally:
            self._active_options.remove(options)
            await (self._client.switch(self._active_options[-1]) if self._active_options else self._stop())

    def status(self) -> dict[str, Any]:
        client = self._client
        return {
            "connected": not client.down,
            "problem": client.problem,
            "outages": client.outages,
            "workers": client.workers,
            "slots_held": len(self._slots),
            "round_trips": client.round_trips,
        }

    async def _start(self) -> None:
        self._stores.kept[KEPT_AS] = self
        self._stores.memos = self._memos  # First, so that its watcher is told of removals that this worker has missed.
        await self._client.open()
        for name, store in self._redis_stores.items():
            setattr(self._stores, name, store)

    async def _stop(self) -> None:
        del self._stores.kept[KEPT_AS]
        try:
            if self._stores.memos is self._memos:
                await self._memos.copy_to_local()
            for name, store in self._replaced.items():
                if getattr(self._stores, name) is self._redis_stores[name]:
                    setattr(self._stores, name, store)
        finally:
            await self._client.close()
