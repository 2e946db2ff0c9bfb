"""The event loop's interface to the store. Work runs in threads and in batches, and waits have timeouts."""

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from llmgate import ConfigError, GatewayError, fan_out
from llmgate_ledger import reserving
from llmgate_ledger.database import UnavailableError
from llmgate_ledger.entries import Entry
from llmgate_ledger.reserving import FundsRequest, Grant
from llmgate_ledger.store import Store
from llmgate_ledger.threads import Batcher, DaemonThreads

logger = logging.getLogger("llmgate.ledger")

Result = TypeVar("Result")

_POST_SECONDS = 0.25
_RENEW_SECONDS = 0.5
_SPOOL_SECONDS = 1
_REPORTS_AT_ONCE = 2


class Service:
    def __init__(self, store: Store, *, timeout: float, lease: float, reserves: bool) -> None:
        self._store = store
        self._database = store.database
        self._timeout = timeout
        self._reserves = reserves
        """Whether it keeps a lease. Any authenticator can give a budget, so it starts one once anything is reserved."""
        self._worker = secrets.token_hex(8)
        self._lease = reserving.Lease(self._worker, max_missed=math.ceil(lease / _RENEW_SECONDS))
        self._dead_workers: list[str] = []
        self._spooling: Batcher[Entry, None] = Batcher(store.append)
        self._posting: Batcher[None, None] = Batcher(lambda _: store.post())
        self._reserving = Batcher(self._reserve)
        self._query_threads = DaemonThreads(4)
        self._report_threads = DaemonThreads(_REPORTS_AT_ONCE)
        self._spool_thread = DaemonThreads()
        self._problem: str | None = None
        self._stopped = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A database that is absent does not stop the start. An unusable one raises `ConfigError`."""
        try:
            await self._spool_thread.run(self._store.spool.open)
            try:
                await asyncio.wait_for(self._query_threads.run(self._database.check), self._timeout)
            except (UnavailableError, TimeoutError) as error:
                self._set_problem(error)
            async with fan_out() as tasks:
                for loop in (self._spooling.run, self._posting.run, self._reserving.run, self._post_periodically):
                    tasks.start_soon(loop)
                tasks.start_soon(self._renew_lease)
                yield
                with suppress(GatewayError):
                    await self._shut_down()
        finally:
            self._stopped = True
            await self._spool_thread.run(self._store.close, list(self._spooling.unfinished.values()))

    # For calls.

    def add_entry(self, entry: Entry) -> asyncio.Future[None] | None:
        if self._stopped:  # A host stopped the gateway under a running call. Better to block once than to lose it.
            self._store.append([entry])
            return None
        return self._spooling.submit(entry)

    async def add_entry_and_wait(self, entry: Entry) -> None:
        """Waits until the entry is in the spool, where it outlives this process. It never waits for the database."""
        if spooled := self.add_entry(entry):
            await asyncio.wait([spooled], timeout=_SPOOL_SECONDS)

    async def reserve(self, request: FundsRequest) -> Grant:
        self._reserves = True
        async with self._as_503(self._timeout):
            grant = await self._reserving.submit_and_wait(request)
            if grant.tokens != request.max_tokens and grant.tightest.reserved:
                await self._flush()  # Some of those calls may have ended, and be waiting in the spool.
                grant = await self._reserving.submit_and_wait(request)
            return grant

    # For routes. Each raises a 503 if the database does not answer.

    async def read(self, query: Callable[[Connection], Result]) -> Result:
        """It sees every call that has ended on this machine."""
        async with self._as_503(self._timeout):
            await self._flush()
            return await self._query_threads.run(self._read, query)

    async def write(self, change: Callable[[Connection], Result]) -> Result:
        async with self._as_503(self._timeout):
            return await self._query_threads.run(self._write, change)

    async def report(self, query: Callable[[Connection], Result]) -> Result:
        """As `read`, but it may take as long as it needs."""
        await self.read(lambda connection: None)
        async with self._as_503(timeout=None):
            return await self._report_threads.run(self._read, query)

    async def status(self) -> dict[str, Any]:
        waiting = len(self._store.in_memory) + len(self._spooling.unfinished)
        with suppress(UnavailableError, TimeoutError):
            waiting += await asyncio.wait_for(self._spool_thread.run(self._store.spool.count), _SPOOL_SECONDS)
        return {
            "available": self._problem is None,
            "problem": self._problem,
            "entries_waiting": waiting,
            "entries_posted": self._store.posted,
        }

    # In the background.

    async def _post_periodically(self) -> None:
        while True:
            dead, self._dead_workers = self._dead_workers, []
            with suppress(GatewayError):
                async with self._as_503(self._timeout):
                    # In this order, so that a dead worker's calls are charged before their money comes free.
                    await self._flush()
                    if dead:
                        await self._query_threads.run(self._remove_workers, dead)
                    elif self._problem:
                        await self._query_threads.run(self._database.check)
                self._set_problem(None)
            await asyncio.sleep(_POST_SECONDS)

    async def _renew_lease(self) -> None:
        threads = DaemonThreads()
        while True:
            with suppress(GatewayError):
                async with self._as_503(timeout=None):
                    if self._reserves or await threads.run(self._read, reserving.any_reserved):
                        self._reserves = True
                        self._dead_workers = await threads.run(self._write, self._lease.renew)
            await asyncio.sleep(_RENEW_SECONDS)

    async def _shut_down(self) -> None:
        async with self._as_503(self._timeout):
            await self._flush()
            if self._reserves:
                await self._query_threads.run(self._remove_workers, [self._worker])

    async def _flush(self) -> None:
        if self._spooling.unfinished:
            await asyncio.wait([next(reversed(self._spooling.unfinished))])
        await self._posting.submit_and_wait(None)

    @asynccontextmanager
    async def _as_503(self, timeout: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout):
                yield
        except GatewayError:
            raise
        except Exception as error:
            self._set_problem(error)
            message = "The ledger's database is not available. The log has the cause."
            raise GatewayError(503, message, code="ledger_unavailable", retry_after=self._timeout) from None

    def _set_problem(self, error: Exception | None) -> None:
        """Logs only what has changed."""
        problem = None if error is None else self._describe(error)
        if problem and not self._problem:
            logger.warning("Entries wait in the spool and limited callers are refused, because %s", problem)
        elif self._problem and not problem:
            logger.warning("The ledger's database is back.")
        self._problem = problem

    def _describe(self, error: Exception) -> str:
        location = self._database.location
        if isinstance(error, TimeoutError):
            return f"the ledger's database ({location}) did not answer in {self._timeout:g} s."
        if isinstance(error, UnavailableError | ConfigError):
            return str(error)
        return location.redact(f"the ledger failed with {error!r}.")

    # In threads.

    def _reserve(self, requests: list[FundsRequest]) -> list[Grant]:
        return self._write(lambda connection: reserving.reserve(connection, self._worker, requests))

    def _remove_workers(self, dead: list[str]) -> None:
        if freed := self._write(lambda connection: reserving.remove_workers(connection, dead)):
            logger.warning("Freed %d reservation(s) of a worker that is gone.", freed)

    def _read(self, query: Callable[[Connection], Result]) -> Result:
        with self._database.reading() as connection:
            return query(connection)

    def _write(self, change: Callable[[Connection], Result]) -> Result:
        with self._database.writing() as connection:
            return change(connection)
