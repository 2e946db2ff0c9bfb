"""One job at the provider, from the upload to the deletion of its files."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import anyio

from llmgate_batch.deferred.journal import Entry, Journal
from llmgate_batch.deferred.provider import Progress, Provider, ProviderError, Result
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")
T = TypeVar("T")

NOT_SUBMITTED = "batch_not_submitted"
_TRIES = 4
_LOOKS = 3  # A job may take a moment to show in the provider's list.
_GIVE_UP_SECONDS = 2 * 86400  # Twice the completion window.
_LONGEST_RETRY_AFTER = 600


class Pace(NamedTuple):
    first: float
    longest: float

    def pauses(self) -> Iterator[float]:
        return (min(self.first * 1.5 ** min(step, 100), self.longest) for step in itertools.count())


@dataclass(eq=False)
class Ticket:
    """One call's place in a job. If it is settled with no result, it did not run, and must be gathered again."""

    id: str
    body: bytes
    kept: bool
    result: Result | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Job:
    def __init__(self, provider: Provider, journal: Journal, pace: Pace, entry: Entry, model: str = "") -> None:
        self.entry = entry
        self.model = model
        self.tickets: dict[str, Ticket] = {}
        """The calls that still want their result."""
        self.size = 0
        self.state = "gathering"
        self.note = ""
        self._provider = provider
        self._journal = journal
        self._pace = pace
        self._deserted = asyncio.Event()

    @property
    def owes_a_cancel(self) -> bool:
        return not self.tickets and self.state in ("submitting", "running")

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket
        self.size += len(ticket.body)
        self._deserted.clear()

    def drop(self, ticket: Ticket) -> None:
        if self.tickets.pop(ticket.id, None):
            self.size -= len(ticket.body)
        if not self.tickets:
            self._deserted.set()

    def settle(self, results: Mapping[str, Result | None]) -> None:
        for ticket in [self.tickets[call] for call in results if call in self.tickets]:
            ticket.result = results[ticket.id]
            ticket.settled.set()
            self.drop(ticket)

    def fail(self, result: Result) -> None:
        self.settle(dict.fromkeys(self.tickets, result))

    async def submit(self) -> None:
        """Takes a new job to its end."""
        self.state = "submitting"
        try:
            taken = await self._journal.begin(self.entry, [t.id for t in self.tickets.values() if t.kept])
            self.settle(dict.fromkeys(taken))
            await self._insist(self._upload)
            await self._journal.update(self.entry)
            self.entry.provider_id = await self._create()
        except _UnknownFateError as error:
            await self._lose(error)
        except (ProviderError, StoreError) as error:
            logger.error("A batch job could not be submitted: %r", str(error))
            status = 503 if isinstance(error, StoreError) or error.passing else 502
            await self._conclude({}, Result.error(status, NOT_SUBMITTED, f"the job could not be submitted: {error}"))
        else:
            await self._follow()

    async def resume(self) -> None:
        """Takes to its end a job that a stopped worker left."""
        if self.entry.leftovers is not None:
            self.state = "ending"
            return await self._delete_files()
        self.state = "submitting"
        try:
            if self.entry.file_id and not self.entry.provider_id:
                self.entry.provider_id = await self._look_for_it()
        except _UnknownFateError as error:
            await self._lose(error)
        else:
            await self._follow()

    async def _upload(self) -> None:
        if bodies := {ticket.id: ticket.body for ticket in self.tickets.values()}:
            self.entry.calls = list(bodies)
            self.entry.file_id = await self._provider.upload(self.entry.path, bodies)

    async def _create(self) -> str | None:
        """A create that may have worked is repeated only once the provider's own list says that it did not."""

        async def create() -> str | None:
            if not self.tickets or not self.entry.file_id:
                return None
            try:
                return await self._provider.create(self.entry.path, self.entry.file_id)
            except ProviderError as error:
                if error.uncertain and (found := await self._look_for_it()):
                    return found
                raise

        return await self._insist(create)

    async def _look_for_it(self) -> str | None:
        assert self.entry.file_id is not None
        look = partial(self._provider.find, self.entry.file_id, self.entry.began)
        for pause in itertools.islice(self._pace.pauses(), _LOOKS):
            await asyncio.sleep(pause)
            try:
                if found := await self._persist(look):
                    return found
            except ProviderError as error:
                raise _UnknownFateError(f"it may have been created, but cannot be looked up: {error}") from None
        return None

    async def _follow(self) -> None:
        if (job_id := self.entry.provider_id) is None:
            return await self._conclude({})
        self.state = "running"
        with suppress(StoreError):  # A successor can still find the job by its file.
            await self._journal.update(self.entry)
        progress, results = Progress("running"), dict[str, Result]()
        try:
            progress = await self._wait_for(job_id)
            for file_id in progress.files if self.tickets else ():
                await self._persist(partial(self._read, file_id, results))
        except ProviderError as error:
            logger.error("Batch job %r is given up: %r", job_id, str(error))
            results = dict.fromkeys(self.entry.calls, _lost(error)) | results
        else:
            results = _explanations(progress, self.entry.calls) | results
        await self._conclude(results, files=progress.files)

    async def _wait_for(self, job_id: str) -> Progress:
        pauses = self._pace.pauses()
        while True:
            if self.owes_a_cancel:
                await self._cancel(job_id)
                pauses = self._pace.pauses() if self.state == "cancelling" else pauses
            with anyio.move_on_after(next(pauses)):
                await (self._deserted.wait() if self.tickets else anyio.sleep_forever())
                continue  # Its last caller has just left.
            if (progress := await self._persist(partial(self._provider.poll, job_id))).status != "running":
                return progress
            if self._is_overdue():
                await self._cancel(job_id)
                raise ProviderError("it is still not done after two days")

    async def _cancel(self, job_id: str) -> None:
        try:
            await self._provider.cancel(job_id)
        except ProviderError as error:
            if error.passing:
                return self._report(error)
        self.state = "cancelling"

    async def _read(self, file_id: str, results: dict[str, Result]) -> None:
        async for call, result in self._provider.results(file_id):
            if call in self.tickets:
                results.setdefault(call, result)

    async def _lose(self, error: ProviderError) -> None:
        logger.error("The batch job of the provider's file %r is given up: %r", self.entry.file_id, str(error))
        await self._conclude(dict.fromkeys(self.entry.calls, _lost(error)))

    async def _conclude(
        self, results: dict[str, Result], otherwise: Result | None = None, files: tuple[str, ...] = ()
    ) -> None:
        """Calls with no result never ran. They get `otherwise`, which is not kept."""
        self.state = "ending"
        self.entry.leftovers = [file_id for file_id in (self.entry.file_id, *files) if file_id]
        try:
            await self._journal.settle(self.entry, results)
        finally:
            self.settle({call: results.get(call, otherwise) for call in self.tickets})
        await self._delete_files()

    async def _delete_files(self) -> None:
        for file_id in self.entry.leftovers or ():
            try:
                await self._insist(partial(self._provider.delete, file_id))
            except ProviderError as error:
                if error.status != 404:
                    logger.warning("The provider's file %r could not be deleted: %r", file_id, str(error))
        await self._journal.end(self.entry.id)

    async def _insist(self, step: Callable[[], Awaitable[T]]) -> T:
        """For a step that nothing has been paid for: a few tries, while the fault may pass."""
        return await self._retry(step, lambda errors: not errors[-1].passing or len(errors) == _TRIES)

    async def _persist(self, step: Callable[[], Awaitable[T]]) -> T:
        """For a job that is paid for: until the provider has denied all knowledge of it, or it is long overdue."""

        def hopeless(errors: list[ProviderError]) -> bool:
            denied = all(error.status in (404, 405, 410) for error in errors[-_TRIES:])
            return len(errors) >= _TRIES and (denied or self._is_overdue())

        return await self._retry(step, hopeless)

    async def _retry(self, step: Callable[[], Awaitable[T]], enough: Callable[[list[ProviderError]], bool]) -> T:
        errors: list[ProviderError] = []
        pauses = self._pace.pauses()
        while True:
            try:
                outcome = await step()
            except ProviderError as error:
                errors = [*errors[-_TRIES:], error]
                if enough(errors):
                    raise
                self._report(error)
                await asyncio.sleep(max(next(pauses), min(error.retry_after or 0, _LONGEST_RETRY_AFTER)))
            else:
                self.note = ""
                return outcome

    def _report(self, error: ProviderError) -> None:
        if self.note != str(error):
            self.note = str(error)
            logger.warning("The batch provider will be asked again: %r", self.note)

    def _is_overdue(self) -> bool:
        return time.time() > self.entry.began + _GIVE_UP_SECONDS


class _UnknownFateError(ProviderError):
    """Nobody can say whether the job exists, so it must not be made again."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.passing = False


def _lost(error: ProviderError) -> Result:
    return Result.error(502, "batch_lost", f"the job was lost: {error}")


def _explanations(progress: Progress, calls: list[str]) -> dict[str, Result]:
    """What to tell each call if the job's files have nothing for it."""
    refused = {calls[line - 1]: why for line, why in progress.bad_lines.items() if 1 <= line <= len(calls)}
    if refused and progress.status == "failed" and not progress.files:
        # Nothing ran, so the other calls go into the next job.
        return {call: Result.error(400, "invalid_request", why) for call, why in refused.items()}
    message = f"the provider's job ended as {progress.status}, with no result for this call. {progress.error}".strip()
    code = "batch_result_missing" if progress.status == "completed" else f"batch_{progress.status}"
    return dict.fromkeys(calls, Result.error(504 if progress.status == "expired" else 502, code, message))
