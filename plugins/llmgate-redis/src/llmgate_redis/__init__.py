"""Shares a gateway's state between workers, through Redis."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

from msgspec import Meta

from llmgate import ConfigError, Gateway, checked, hookimpl
from llmgate_redis.options import Options
from llmgate_redis.server import Server
from llmgate_redis.stores import KEPT_AS, RedisStores

__all__ = ["Redis"]


class Redis:
    """Makes slot limits, callers' limits, affinity and admins' changes hold across workers and machines."""

    shares_state = True

    @checked
    def __init__(
        self,
        url: str = "redis://127.0.0.1:6379",
        namespace: str = "llmgate",
        lease_seconds: Annotated[float, Meta(ge=1, le=3600)] = 15,
        timeout: Annotated[float, Meta(gt=0, le=60)] = 1,
        on_outage: Literal["share", "refuse"] = "share",
    ) -> None:
        if not re.fullmatch(r"[\w.-]{1,100}", namespace, re.ASCII):
            raise ConfigError("namespace must be 1 to 100 letters, digits, dots, dashes or underscores.")
        self._options = Options(Server(url), namespace, lease_seconds, timeout, on_outage)
        self._stores: RedisStores | None = None

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        self._stores = gateway.stores.kept.get(KEPT_AS) or RedisStores(gateway, self._options)
        async with self._stores.using(self._options):
            yield

    @hookimpl
    def status(self) -> dict[str, Any]:
        where = {"address": self._options.server.address, "namespace": self._options.namespace}
        return where | (self._stores.status() if self._stores else {"connected": False})
