"""The options and the hooks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from llmgate import Call, Caller, ConfigError, Endpoint, Gateway, checked, hookimpl
from llmgate_keys import reading, secret
from llmgate_keys.cache import Cache
from llmgate_keys.database import Database, UnavailableError
from llmgate_keys.location import Location
from llmgate_keys.routes import USED_PERSONAL_KEY, Routes
from llmgate_keys.service import Service, unavailable

_DAY = 86400


class Keys:
    """Admits callers by keys that are issued at run time."""

    @checked
    def __init__(
        self,
        url: str = "sqlite:///keys.db",
        personal_keys: Annotated[int, Meta(ge=0, le=1000)] = 10,
        personal_lifetime: Annotated[float, Meta(gt=0, le=36500 * _DAY)] = 30 * _DAY,
        max_stale: Annotated[float, Meta(ge=2, le=365 * _DAY)] = 900,
        timeout: Annotated[float, Meta(gt=0, le=3600)] = 5,
    ) -> None:
        self._location = Location(url)
        self._max_stale = max_stale
        self._timeout = timeout
        self._routes = Routes(self._running, personal_keys, personal_lifetime)
        self._service: Service | None = None

    def database(self, directory: Path) -> Database:
        """Not yet connected. A relative path is taken from `directory`."""
        return Database(self._location, directory, self._timeout)

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        database = await asyncio.to_thread(self.database, gateway.directory)  # It imports the driver.
        self._service = Service(database, self._max_stale)
        try:
            async with self._service.running():
                yield
        finally:
            self._service = None

    @hookimpl
    def authenticate(self, call: Call) -> Caller | Awaitable[Caller | None] | None:
        offered = [(key_id, key) for key in call.offered_keys() if (key_id := secret.id_in(key))]
        if not offered:
            return None
        service = self._running()
        return (_find(service.cache, call, offered) if service.trusted else None) or _find_new(service, call, offered)

    @hookimpl
    async def callers(self, name: str | None, gateway: Gateway) -> list[Caller]:
        if self._service is None:  # As for a command.
            try:
                return await asyncio.to_thread(self._stored_callers, gateway.directory, name)
            except UnavailableError:
                raise unavailable() from None
        if not self._service.trusted:
            await self._service.catch_up()  # It raises, since an empty list would say that every key was revoked.
        return self._service.cache.callers(name)

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return self._routes.endpoints()

    @hookimpl
    def status(self) -> dict[str, Any]:
        return self._service.status() if self._service else {"available": False}

    @hookimpl
    async def check(self, gateway: Gateway) -> list[str]:
        try:
            callers = await asyncio.to_thread(self._stored_callers, gateway.directory)
        except (UnavailableError, ConfigError) as error:
            return [str(error)]
        if not callers and len(gateway.providers("authenticate")) == 1:
            return ["there is no key, so nobody can call. Make one with `llmgate keys create NAME --role admin`."]
        if not gateway.enforces_budgets and any(caller.monthly_budget is not None for caller in callers):
            return ["no plugin enforces budgets, so the keys that have one are refused. List `ledger`."]
        return []

    def _stored_callers(self, directory: Path, name: str | None = None) -> list[Caller]:
        """Creates nothing, since the gateway may run as another user."""
        with closing(self.database(directory)) as database:
            if not database.exists():
                return []
            with database.reading() as connection:
                return Cache(reading.everything(connection).keys).callers(name)

    def _running(self) -> Service:
        if self._service is None:
            raise unavailable()
        return self._service


def _find(cache: Cache, call: Call, offered: list[tuple[str, bytes]]) -> Caller | None:
    for key_id, text in offered:
        if found := cache.find(key_id, text):
            key, caller = found
            if key.personal:
                call.shared[USED_PERSONAL_KEY] = True
            return caller
    return None


async def _find_new(service: Service, call: Call, offered: list[tuple[str, bytes]]) -> Caller | None:
    """Another worker may have just issued it."""
    await service.catch_up()
    return _find(service.cache, call, offered)
