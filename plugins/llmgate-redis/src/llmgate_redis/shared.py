from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from llmgate import Gateway
from llmgate_redis.hints import RedisHints
from llmgate_redis.holdings import Holdings
from llmgate_redis.link import Link
from llmgate_redis.memos import RedisMemos
from llmgate_redis.options import Options
from llmgate_redis.rates import RedisRates
from llmgate_redis.slots import RedisSlots

_KEPT_AS = "redis"


class SharedState:
    """The four stores and their link. They outlive a reload that changes the options, as running calls' leases must."""

    def __init__(self, gateway: Gateway, options: Options) -> None:
        self._stores = stores = gateway.stores
        self._link = link = Link(options)
        holdings = Holdings(link)
        self._slots = RedisSlots(link, holdings, gateway.pool)
        self._memos = RedisMemos(link, stores.memos)
        self._ours = {
            "slots": self._slots,
            "hints": RedisHints(link, stores.hints),
            "rates": RedisRates(link, holdings),
            "memos": self._memos,
        }
        self._replaced = {name: getattr(stores, name) for name in self._ours}
        self._wanted: list[Options] = []
        """Those of each plugin that is running. The last are in force."""

    @classmethod
    def of(cls, gateway: Gateway, options: Options) -> SharedState:
        kept: SharedState | None = gateway.stores.kept.get(_KEPT_AS)
        return kept or cls(gateway, options)

    @asynccontextmanager
    async def using(self, options: Options) -> AsyncIterator[None]:
        if self._wanted and options.server.url != self._link.options.server.url:
            await self._link.check(options)  # A reload with a wrong URL must leave the working link alone.
        self._wanted.append(options)
        try:
            await (self._start() if len(self._wanted) == 1 else self._link.switch(options))
            yield
        finally:
            self._wanted.remove(options)
            await (self._link.switch(self._wanted[-1]) if self._wanted else self._stop())

    def status(self) -> dict[str, Any]:
        link = self._link
        return {
            "connected": not link.away,
            "problem": link.problem,
            "outages": link.outages,
            "workers": link.workers,
            "slots_held": len(self._slots),
            "round_trips": link.round_trips,
        }

    async def _start(self) -> None:
        self._stores.kept[_KEPT_AS] = self
        self._stores.memos = self._memos  # First, so that its watcher hears of removals that this worker has missed.
        await self._link.open()
        for name, store in self._ours.items():
            setattr(self._stores, name, store)

    async def _stop(self) -> None:
        del self._stores.kept[_KEPT_AS]
        try:
            if self._stores.memos is self._memos:
                await self._memos.hand_back()
            for name, store in self._replaced.items():
                if getattr(self._stores, name) is self._ours[name]:
                    setattr(self._stores, name, store)
        finally:
            await self._link.close()
