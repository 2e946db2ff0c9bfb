"""Keeps one worker's cache up to date, and keeps the database off the event loop."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Any, TypeVar

import anyio
from sqlalchemy import Connection

from llmgate import ConfigError, GatewayError, printable
from llmgate_keys import reading
from llmgate_keys.cache import Cache
from llmgate_keys.database import Database, UnavailableError
from llmgate_keys.records import Change
from llmgate_keys.threads import in_daemon_thread

logger = logging.getLogger("llmgate.keys")
Result = TypeVar("Result")

POLL_SECONDS = 0.5
SHORTEST_PAUSE = 0.1
"""Between two polls, however many unknown keys ask for one."""


def unavailable(message: str = "The gateway cannot check keys just now. Try again.") -> GatewayError:
    return GatewayError(503, message, code="keys_unavailable", retry_after=2)


class Service:
    def __init__(self, database: Database, max_stale: float) -> None:
        self.cache = Cache()
        self._database = database
        self._max_stale = max_stale
        self._seen: Change | None = None
        self._polled_at = -math.inf
        self._problem: str | None = None
        self._wanted = asyncio.Event()
        self._next_poll_ended = asyncio.Event()
        # Apart, so that a busy admin API cannot delay a revocation.
        self._poll_threads, self._route_threads = asyncio.Semaphore(1), asyncio.Semaphore(4)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with contextlib.closing(self._database):
            try:
                await self._poll()
            except UnavailableError as error:
                self._note_failure(error)
            polling = asyncio.create_task(self._keep_polling())
            try:
                yield
            finally:
                self._problem = "the plugin has stopped."
                self._next_poll_ended.set()
                polling.cancel()
                await asyncio.wait([polling])

    @property
    def trusted(self) -> bool:
        """Whether the cache is recent enough to admit a caller."""
        return monotonic() - self._polled_at <= self._max_stale

    async def catch_up(self) -> None:
        """Waits until the cache has every change that was made before now. Raises a 503 if it cannot."""
        if self._problem is None:
            self._wanted.set()
            await self._next_poll_ended.wait()
        if self._problem is not None:
            raise unavailable()

    async def read(self, query: Callable[[Connection], Result]) -> Result:
        def run() -> Result:
            with self._database.reading() as connection:
                return query(connection)

        return await self._for_client(run, "The key database cannot be reached. Try again.")

    async def write(self, change: Callable[[Connection], Result]) -> Result:
        def run() -> Result:
            with self._database.writing() as connection:
                return change(connection)

        result = await self._for_client(run, "The key database did not confirm the change. List the keys to check.")
        # The change is committed, so the client must hear of it even if the poll fails.
        self._wanted.set()
        await self._next_poll_ended.wait()
        return result

    def status(self) -> dict[str, Any]:
        age = monotonic() - self._polled_at
        return {
            "available": self._problem is None,
            "error": self._problem,
            "cached_keys": len(self.cache),
            "last_change": self._seen.number if self._seen else 0,
            "seconds_since_poll": round(age, 1) if math.isfinite(age) else None,
        }

    async def _for_client(self, work: Callable[[], Result], failure: str) -> Result:
        try:
            return await self._in_thread(work, self._route_threads)
        except (UnavailableError, ConfigError) as error:
            logger.warning("A request failed: %s", error)
            raise unavailable(failure) from None

    async def _in_thread(self, work: Callable[[], Result], threads: asyncio.Semaphore) -> Result:
        with anyio.move_on_after(self._database.timeout):
            async with threads:
                return await in_daemon_thread(work)
        location, seconds = self._database.location, self._database.timeout
        raise UnavailableError(f"the key database ({location}) did not answer within {seconds:g} s.")

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(SHORTEST_PAUSE)
            with anyio.move_on_after(POLL_SECONDS - SHORTEST_PAUSE):
                await self._wanted.wait()
            # Whoever asks from now on needs a later poll, since this one may miss their key.
            ended, self._next_poll_ended = self._next_poll_ended, asyncio.Event()
            self._wanted.clear()
            try:
                await self._poll()
            except Exception as error:  # Whatever it is, polling must go on, or no revocation would arrive.
                self._note_failure(error)
            finally:
                ended.set()

    async def _poll(self) -> None:
        began, first, seen = monotonic(), math.isinf(self._polled_at), self._seen

        def fetch() -> tuple[reading.Update, Cache | None]:
            with self._database.reading() as connection:
                update = reading.everything(connection) if first else reading.since(connection, seen)
            return update, Cache(update.keys) if update.whole else None

        update, cache = await self._in_thread(fetch, self._poll_threads)
        if cache is not None:
            self.cache = cache
        else:
            for key in update.keys:
                self.cache.put(key)
        for change in update.changes:
            line = f"{change.action} {change.key_id} of {change.name!r} by {change.actor!r} {change.details}"
            logger.info("Key change %d: %s", change.number, printable(line))
        if self._problem is not None:
            logger.warning("The key database is back.")
        self._seen, self._polled_at, self._problem = update.latest, began, None

    def _note_failure(self, error: Exception) -> None:
        expected = isinstance(error, UnavailableError | ConfigError)
        problem = str(error) if expected else f"the key database could not be read ({type(error).__name__})."
        if self._problem is None:
            logger.warning("Keys are not being updated: %s", problem, exc_info=not expected)
        self._problem = problem
