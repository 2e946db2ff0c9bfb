"""One job at the provider, from the upload to the deletion of its files."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio

from llmgate_batch.deferred.journal import Journal, JournalEntry
from llmgate_batch.deferred.pace import Backoff, Pace
from llmgate_batch.deferred.provider import ListsFiles, Progress, Provider, ProviderError, Result, traits_of
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")
T = TypeVar("T")
Results = dict[str, Result]

NOT_SUBMITTED = "batch_not_submitted"
_TRIES = 4
_LOOKUPS = 3  # A job may take a moment to show in the provider's list.
_LONGEST_RETRY_AFTER = 600


@dataclass(eq=False)
class PendingCall:
    """One call's place in a job. If it is done with no result, whoever still waits must look it up again."""

    id: str
    body: bytes
    """Empty if its job was taken over from a stopped worker."""
    idempotent: bool
    free_memory: Callable[[], None] = lambda: None
    job: "ProviderJob" = field(init=False)
    waiters: int = 0
    gathered_at: float = field(default_factory=time.monotonic)
    result: Result | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class ProviderJob:
    def __init__(
        self,
        provider: Provider,
        journal: Journal,
        backoff: Backoff,
        pace: Pace,
        entry: JournalEntry,
        model: str,
        not_run: Callable[["ProviderJob"], None],
    ) -> None:
        self.entry = entry
        self.model = model
        self.pending: dict[str, PendingCall] = {}
        """The calls that still want their result."""
        self.size = 0
        self.closed = asyncio.Event()
        """It takes no more calls."""
        self.state = "gathering"
        self.note = ""
        self.refused = False
        """The provider's queue had no room for it."""
        self.has_bad_line = False
        """The provider refused it for one of its lines, and did not say which."""
        self._pace = pace
        self._not_run = not_run
        """Takes the calls that are still pending when it ends."""
        self._provider = provider
        self._days = traits_of(provider).days
        self._journal = journal
        self._backoff = backoff
        self._abandoned = asyncio.Event()

    @property
    def needs_cancel(self) -> bool:
        return not self.pending and self.state in ("submitting", "running")

    def add(self, call: PendingCall) -> None:
        self.pending[call.id], call.job = call, self
        self.size += len(call.body)
        self._abandoned.clear()

    def drop(self, call: PendingCall) -> None:
        if self.pending.pop(call.id, None):
            self.size -= len(call.body)
        if not self.pending:
            self._abandoned.set()

    def resolve(self, results: Mapping[str, Result | None]) -> None:
        for call in [self.pending[call_id] for call_id in results if call_id in self.pending]:
            call.result = results[call.id]
            call.done.set()
            call.free_memory()
            self.drop(call)

    def fail(self, result: Result) -> None:
        self.resolve(dict.fromkeys(self.pending, result))

    async def submit(self) -> None:
        """Takes a new job to its end."""
        self.state = "submitting"
        try:
            taken = await self._journal.begin(self.entry, [c.id for c in self.pending.values() if c.idempotent])
            self.resolve(dict.fromkeys(taken))
            await self._retry_briefly(self._upload)
            await self._journal.update(self.entry)
            self.entry.provider_id = await self._create()
        except _LookupFailedError as error:
            await self._give_up(error)
        except (ProviderError, StoreError) as error:
            if isinstance(error, ProviderError) and error.queue_full:
                return await self._postpone(str(error))
            if isinstance(error, ProviderError) and error.bad_input:
                return await self._isolate_bad_line(str(error))
            logger.error("A batch job could not be submitted: %r", str(error))
            status = 503 if isinstance(error, StoreError) or error.transient else 502
            await self._finish({}, Result.error(status, NOT_SUBMITTED, f"the job could not be submitted: {error}"))
        else:
            await self._collect_results()

    async def resume(self) -> None:
        """Takes to its end a job that a stopped worker left."""
        if self.entry.files_to_delete is not None:
            self.state = "ending"
            return await self._delete_files()
        self.state = "submitting"
        try:
            if self.entry.file_id and not self.entry.provider_id:
                self.entry.provider_id = await self._find_at_provider()
        except _LookupFailedError as error:
            await self._give_up(error)
        else:
            await self._collect_results()

    async def _upload(self) -> None:
        if bodies := {call.id: call.body for call in self.pending.values()}:
            self.entry.calls = list(bodies)
            self.entry.unanswered_uploads.append(self.entry.calls)
            await self._journal.update(self.entry)
            try:
                self.entry.file_id = await self._provider.upload(self.entry.path, bodies)
            except ProviderError as error:
                if not error.uncertain:
                    self.entry.unanswered_uploads.pop()
                raise
            self.entry.unanswered_uploads.pop()

    async def _create(self) -> str | None:
        """A create that may have worked is repeated only once the provider's own list says that it did not."""

        async def create() -> str | None:
            if not self.pending or not self.entry.file_id:
                return None
            try:
                return await self._provider.create(self.entry.path, self.entry.file_id)
            except ProviderError as error:
                if error.uncertain and (found := await self._find_at_provider()):
                    return found
                raise

        return await self._retry_briefly(create)

    async def _find_at_provider(self) -> str | None:
        assert self.entry.file_id is not None
        lookup = partial(self._provider.find, self.entry.file_id, self.entry.started_at)
        for delay in itertools.islice(self._delays(), _LOOKUPS):
            await asyncio.sleep(delay)
            try:
                if found := await self._retry_until_lost(lookup):
                    return found
            except ProviderError as error:
                raise _LookupFailedError(f"it may have been created, but cannot be looked up: {error}") from None
        return None

    async def _collect_results(self) -> None:
        if (job_id := self.entry.provider_id) is None:
            return await self._finish({})
        self.state = "running"
        with suppress(StoreError):  # A successor can still find the job by its file.
            await self._journal.update(self.entry)
        progress, results = Progress("running"), Results()
        try:
            progress = await self._wait_for(job_id)
            for file_id in progress.files if self.pending else ():
                await self._retry_until_lost(partial(self._read, file_id, results))
        except ProviderError as error:
            logger.error("Batch job %r is given up: %r", job_id, str(error))
            results = dict.fromkeys(self.entry.calls, _lost(error)) | results
        else:
            if progress.queue_full:
                return await self._postpone(progress.error)
            if progress.bad_input:
                return await self._isolate_bad_line(progress.error)
            results = _missing_result_errors(progress, self.entry.calls) | results
        await self._finish(results, files=progress.files)

    async def _wait_for(self, job_id: str) -> Progress:
        delays = self._delays()
        while True:
            await self._drop_recalled()
            if self.needs_cancel:
                await self._cancel(job_id)
                delays = self._delays() if self.state == "cancelling" else delays
            with anyio.move_on_after(next(delays)):
                await (self._abandoned.wait() if self.pending else anyio.sleep_forever())
                continue  # Its last caller has just left.
            progress = await self._retry_until_lost(partial(self._provider.poll, job_id))
            if not (progress.validating or progress.queue_full):
                self._pace.accepted(self.entry.id)
            if progress.status != "running":
                return progress
            if self._is_overdue():
                await self._cancel(job_id)
                raise ProviderError(f"it is still not done after {self._days} days")

    async def _drop_recalled(self) -> None:
        """Another worker may have recalled a call."""
        if idempotent := {call.id for call in self.pending.values() if call.idempotent}:
            with suppress(StoreError):
                self.resolve(dict.fromkeys(idempotent - set(await self._journal.pending_calls(self.entry.id))))

    async def _cancel(self, job_id: str) -> None:
        try:
            await self._provider.cancel(job_id)
        except ProviderError as error:
            if error.transient:
                return self._report(error)
        self.state = "cancelling"

    async def _read(self, file_id: str, results: Results) -> None:
        async for call_id, result in self._provider.results(file_id):
            # A line that was tried twice may have an error as well as the answer that is paid for.
            if call_id in self.pending and (call_id not in results or result.status < 300 <= results[call_id].status):
                results[call_id] = result

    async def _postpone(self, why: str) -> None:
        logger.warning("The batch provider has no room for a job, whose calls will be submitted again: %r", why)
        self.refused = True
        self._pace.refused(self.entry.id, len(self.entry.calls))
        await self._finish({})

    async def _isolate_bad_line(self, why: str) -> None:
        """`why` may quote the line, so only a caller who is alone in the job is told."""
        logger.warning("The batch provider refused the input of a job with %d calls.", len(self.entry.calls))
        self.has_bad_line = len(self.entry.calls) > 1
        refusal = Result.error(400, "invalid_request", why)
        await self._finish({} if self.has_bad_line else dict.fromkeys(self.entry.calls, refusal))

    async def _give_up(self, error: ProviderError) -> None:
        logger.error("The batch job of the provider's file %r is given up: %r", self.entry.file_id, str(error))
        await self._finish(dict.fromkeys(self.entry.calls, _lost(error)))

    async def _finish(self, results: Results, default: Result | None = None, files: Sequence[str] = ()) -> None:
        """Calls with no result never ran. They get `default`, which is not stored, or go into another job."""
        self.state = "ending"
        # Before the calls are freed, or another job's upload of the same calls could be found too.
        uploads = await self._find_unanswered_uploads()
        self.entry.files_to_delete = list(dict.fromkeys(filter(None, (self.entry.file_id, *files, *uploads))))
        try:
            await self._journal.save_results(self.entry, results)
        finally:
            self.resolve({call_id: result for call_id in self.pending if (result := results.get(call_id, default))})
            self._not_run(self)
        await self._delete_files()

    async def _find_unanswered_uploads(self) -> list[str]:
        """They hold prompts, so they must not stay at the provider."""
        if not isinstance(self._provider, ListsFiles):
            return []
        found: list[str] = []
        for calls in dict.fromkeys(map(tuple, self.entry.unanswered_uploads)):
            try:
                found += await self._retry_briefly(partial(self._provider.find_uploads, calls))
            except ProviderError as error:
                logger.warning("An upload whose answer was lost may remain at the provider: %r", str(error))
        return found

    async def _delete_files(self) -> None:
        for file_id in self.entry.files_to_delete or ():
            try:
                await self._retry_briefly(partial(self._provider.delete, file_id))
            except ProviderError as error:
                if error.transient and not self._is_overdue():
                    return  # It stays in the journal, so a worker takes it over and tries again.
                if error.status != 404:
                    logger.warning("The provider's file %r could not be deleted: %r", file_id, str(error))
        await self._journal.end(self.entry.id)

    async def _retry_briefly(self, step: Callable[[], Awaitable[T]]) -> T:
        """For a step that nothing has been paid for: a few tries, while the error is transient."""
        return await self._retry(step, lambda errors: not errors[-1].transient or len(errors) == _TRIES)

    async def _retry_until_lost(self, step: Callable[[], Awaitable[T]]) -> T:
        """For a job that is paid for: until the provider keeps reporting it as not found, or it is long overdue."""

        def is_lost(errors: list[ProviderError]) -> bool:
            not_found = all(error.status in (404, 405, 410) for error in errors[-_TRIES:])
            return len(errors) >= _TRIES and (not_found or self._is_overdue())

        return await self._retry(step, is_lost)

    async def _retry(self, step: Callable[[], Awaitable[T]], give_up: Callable[[list[ProviderError]], bool]) -> T:
        errors: list[ProviderError] = []
        delays = self._delays()
        while True:
            try:
                outcome = await step()
            except ProviderError as error:
                errors = [*errors[-_TRIES:], error]
                if give_up(errors):
                    raise
                self._report(error)
                await asyncio.sleep(max(next(delays), min(error.retry_after or 0, _LONGEST_RETRY_AFTER)))
            else:
                self.note = ""
                return outcome

    def _report(self, error: ProviderError) -> None:
        if self.note != str(error):
            self.note = str(error)
            logger.warning("The batch provider will be asked again: %r", self.note)

    def _delays(self) -> Iterator[float]:
        return map(self._backoff.delay, itertools.count())

    def _is_overdue(self) -> bool:
        return time.time() > self.entry.started_at + self._days * 86400


class _LookupFailedError(ProviderError):
    """Nobody can say whether the job exists, so it must not be made again."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.transient = False


def _lost(error: ProviderError) -> Result:
    return Result.error(502, "batch_lost", f"the job was lost: {error}")


def _missing_result_errors(progress: Progress, calls: list[str]) -> Results:
    """What to tell each call if the job's files have nothing for it."""
    refused = {calls[line - 1]: why for line, why in progress.bad_lines.items() if 1 <= line <= len(calls)}
    if refused and progress.status == "failed" and not progress.files:
        # Nothing ran, so the other calls go into the next job.
        return {call_id: Result.error(400, "invalid_request", why) for call_id, why in refused.items()}
    message = f"the provider's job ended as {progress.status}, with no result for this call. {progress.error}".strip()
    code = "batch_result_missing" if progress.status == "completed" else f"batch_{progress.status}"
    return dict.fromkeys(calls, Result.error(504 if progress.status == "expired" else 502, code, message))
