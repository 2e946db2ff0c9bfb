"""Works the books for one running gateway: in threads, in batches, and with no wait that has no end."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from llmgate import ConfigError, GatewayError, fan_out
from llmgate_ledger import reserving
from llmgate_ledger.books import Books
from llmgate_ledger.database import UnavailableError
from llmgate_ledger.entries import Entry
from llmgate_ledger.reserving import Grant, Need
from llmgate_ledger.threads import Batcher, Lane

logger = logging.getLogger("llmgate.ledger")

Result = TypeVar("Result")

_ROUND_SECONDS = 0.25
_BEAT_SECONDS = 0.5
_SPOOL_SECONDS = 1
_REPORTS_AT_ONCE = 2


class Clerk:
    def __init__(self, books: Books, *, timeout: float, lease: float, reserves: bool) -> None:
        self._books = books
        self._database = books.database
        self._timeout = timeout
        self._reserves = reserves
        self._worker = secrets.token_hex(8)
        self._pulse = reserving.Pulse(self._worker, patience=math.ceil(lease / _BEAT_SECONDS))
        self._gone: list[str] = []
        self._keeping = Batcher(self._keep)
        self._posting = Batcher(self._post)
        self._reserving = Batcher(self._reserve)
        self._questions, self._reports, self._local = Lane(4), Lane(_REPORTS_AT_ONCE), Lane()
        self._problem: str | None = None
        self._stopped = False

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """A database that is absent does not stop the start. One that will never do raises `ConfigError`."""
        try:
            await self._local.run(self._books.spool.open)
            try:
                await asyncio.wait_for(self._questions.run(self._database.check), self._timeout)
            except (UnavailableError, TimeoutError) as error:
                self._note(error)
            async with fan_out() as tasks:
                for loop in (self._keeping.run, self._posting.run, self._reserving.run, self._make_rounds):
                    tasks.start_soon(loop)
                if self._reserves:
                    tasks.start_soon(self._keep_beating)
                yield
                with suppress(GatewayError), self._as_503():
                    await asyncio.wait_for(self._leave(), self._timeout)
        finally:
            self._stopped = True
            await self._local.run(self._books.close, list(self._keeping.unfinished.values()))

    # For calls.

    def enter(self, entry: Entry) -> asyncio.Future[None] | None:
        if self._stopped:  # A host stopped the gateway under a running call. Better to block once than to lose it.
            self._books.keep([entry])
            return None
        return self._keeping.submit(entry)

    async def enter_and_wait(self, entry: Entry) -> None:
        """Until it is in the spool, where it outlives this process. It never waits for the database."""
        if kept := self.enter(entry):
            await asyncio.wait([kept], timeout=_SPOOL_SECONDS)

    async def reserve(self, need: Need) -> Grant:
        async with self._in_time():
            grant = await self._reserving.ask(need)
            if grant.tokens != need.most and grant.tightest.reserved:
                await self._catch_up()  # Some of those calls may have ended, and be waiting in the spool.
                grant = await self._reserving.ask(need)
            return grant

    # For routes. Each raises a 503 if the database does not answer.

    async def read(self, query: Callable[[Connection], Result]) -> Result:
        """It sees every call that has ended on this machine."""
        async with self._in_time():
            await self._catch_up()
            return await self._questions.run(self._read, query)

    async def write(self, change: Callable[[Connection], Result]) -> Result:
        async with self._in_time():
            return await self._questions.run(self._write, change)

    async def report(self, query: Callable[[Connection], Result]) -> Result:
        """As `read`, but it may take as long as it needs."""
        await self.read(lambda connection: None)
        with self._as_503():
            return await self._reports.run(self._read, query)

    async def status(self) -> dict[str, Any]:
        waiting = len(self._books.in_memory) + len(self._keeping.unfinished)
        with suppress(UnavailableError, TimeoutError):
            waiting += await asyncio.wait_for(self._local.run(self._books.spool.count), _SPOOL_SECONDS)
        return {
            "available": self._problem is None,
            "problem": self._problem,
            "entries_waiting": waiting,
            "entries_posted": self._books.posted,
        }

    # In the background.

    async def _make_rounds(self) -> None:
        while True:
            gone, self._gone = self._gone, []
            with suppress(GatewayError):
                async with self._in_time():
                    # In this order, so that a dead worker's calls are charged before their money comes free.
                    await self._catch_up()
                    if gone:
                        await self._questions.run(self._dismiss, gone)
                    elif self._problem:
                        await self._questions.run(self._database.check)
                self._note(None)
            await asyncio.sleep(_ROUND_SECONDS)

    async def _keep_beating(self) -> None:
        lane = Lane()
        while True:
            with suppress(GatewayError), self._as_503():
                self._gone = await lane.run(self._write, self._pulse.beat)
            await asyncio.sleep(_BEAT_SECONDS)

    async def _leave(self) -> None:
        await self._catch_up()
        if self._reserves:
            await self._questions.run(self._dismiss, [self._worker])

    async def _catch_up(self) -> None:
        if self._keeping.unfinished:
            await asyncio.wait([next(reversed(self._keeping.unfinished))])
        await self._posting.ask(None)

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        with self._as_503():
            async with asyncio.timeout(self._timeout):
                yield

    @contextmanager
    def _as_503(self) -> Iterator[None]:
        try:
            yield
        except GatewayError:
            raise
        except Exception as error:
            self._note(error)
            message = "The ledger's database is not available. The log has the cause."
            raise GatewayError(503, message, code="ledger_unavailable", retry_after=self._timeout) from None

    def _note(self, error: Exception | None) -> None:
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
        return location.scrub(f"the ledger failed with {error!r}.")

    # In threads.

    def _keep(self, entries: list[Entry]) -> list[None]:
        self._books.keep(entries)
        return [None] * len(entries)

    def _post(self, requests: list[None]) -> list[None]:
        self._books.post()
        return requests

    def _reserve(self, needs: list[Need]) -> list[Grant]:
        return self._write(lambda connection: reserving.reserve(connection, self._worker, needs))

    def _dismiss(self, gone: list[str]) -> None:
        if freed := self._write(lambda connection: reserving.dismiss(connection, gone)):
            logger.warning("Freed %d reservation(s) of a worker that is gone.", freed)

    def _read(self, query: Callable[[Connection], Result]) -> Result:
        with self._database.reading() as connection:
            return query(connection)

    def _write(self, change: Callable[[Connection], Result]) -> Result:
        with self._database.writing() as connection:
            return change(connection)
