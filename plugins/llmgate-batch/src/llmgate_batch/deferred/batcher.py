"""Gathers calls into jobs, joins a retry to the call that it repeats, and takes over jobs that have no owner."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from llmgate import fan_out
from llmgate_batch.deferred.held import HeldBytes
from llmgate_batch.deferred.job import NOT_SUBMITTED, PendingCall, ProviderJob
from llmgate_batch.deferred.journal import Journal, JournalEntry
from llmgate_batch.deferred.pace import Backoff, Pace
from llmgate_batch.deferred.provider import Provider, Result
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")

_LINE_BYTES = 200  # What a provider's file adds to each body.
_SHUTDOWN_SECONDS = 3
_REFUSED_SECONDS = 86400  # By then, every job that had filled the provider's queue has ended.
_INTERRUPTED = Result.error(503, "batch_interrupted", "the gateway stopped following this call's job")
_NO_ROOM = Result.error(502, NOT_SUBMITTED, "the provider's queue had no room for this call for a day")
QUEUE_FULL = "batch_queue_full"
_OVER_SHARE = Result.error(429, QUEUE_FULL, "your deferred calls hold their share of the gateway (max_held_bytes)")


class JobLimits(NamedTuple):
    """A job is submitted when it reaches any of these."""

    seconds: float
    calls: int
    size: int


@dataclass
class Waiter:
    """One attempt's wait for a result."""

    caller: str
    recalled: Callable[[], bool]
    """Whether a wait that is cancelled now will never be retried."""
    line: str | None = None
    """Names the provider's line that the call had, however the wait ended. None if it left before it had one."""


class Batcher:
    def __init__(
        self, provider: Provider, journal: Journal, limits: JobLimits, backoff: Backoff, held: HeldBytes
    ) -> None:
        self._provider = provider
        self._journal = journal
        self._limits = limits
        self._backoff = backoff
        self._held = held
        self._paces = defaultdict[str, Pace](lambda: Pace(backoff, limits.calls))
        self._jobs: dict[str, ProviderJob] = {}
        self._gathering: dict[tuple[str, str], ProviderJob] = {}
        """By path and model."""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with fan_out() as self._tasks:
            self._tasks.start_soon(self._recover_jobs)
            yield
            # The last callers have just left, and their jobs would be paid for until the next start.
            with anyio.move_on_after(_SHUTDOWN_SECONDS):
                while any(job.needs_cancel for job in self._jobs.values()):
                    await asyncio.sleep(0.01)

    async def answer(self, path: str, model: str, body: bytes, key: str | None, waiter: Waiter) -> Result:
        """Waits for a call's result. With a `key`, the call stays in its job if the wait is cancelled."""
        call_id = key or secrets.token_hex(16)
        try:
            while True:
                line, job_id, result = await self._journal.look_up(key) if key else (call_id, None, None)
                if result is not None:
                    waiter.line = line
                elif call := self._pending(call_id):
                    result = await self._wait(call, line, waiter)
                elif job_id:  # Another worker has it.
                    await asyncio.sleep(self._backoff.first)
                elif free_memory := self._held.reserve(waiter.caller, len(body)):
                    self._gather(path, model, call := PendingCall(call_id, body, bool(key), free_memory))
                    result = await self._wait(call, line, waiter)
                else:
                    result = _OVER_SHARE
                if result is not None:
                    return result
        except asyncio.CancelledError:
            if key and waiter.recalled() and not self._pending(key):
                with suppress(StoreError):
                    await self._journal.recall(key)
            raise

    async def forget(self, key: str, refusal: Result) -> None:
        await self._journal.forget(key, refusal)

    def report(self, for_admin: bool) -> list[dict[str, Any]]:
        """A note may quote a provider's error."""
        return [
            {
                "id": (job.entry.provider_id or "").rpartition("/")[2],  # Vertex AI's starts with the project.
                "model": job.model,
                "state": job.state,
                "calls": len(job.pending),
                "seconds": round(time.time() - job.entry.started_at),
            }
            | ({"note": job.note} if for_admin else {})
            for job in self._jobs.values()
        ]

    def _pending(self, call_id: str) -> PendingCall | None:
        return next((job.pending[call_id] for job in self._jobs.values() if call_id in job.pending), None)

    async def _wait(self, call: PendingCall, line: str, waiter: Waiter) -> Result | None:
        call.waiters += 1
        try:
            await call.done.wait()
        finally:
            call.waiters -= 1
            stays = call.idempotent and (call.waiters > 0 or not waiter.recalled())
            waiter.line = line if stays or call.id in call.job.entry.calls else None
            if not stays:
                call.job.resolve({call.id: None})
        return call.result

    def _new_job(self, entry: JournalEntry, model: str) -> ProviderJob:
        job = ProviderJob(
            self._provider, self._journal, self._backoff, self._paces[model], entry, model, self._regather
        )
        self._jobs[entry.id] = job
        return job

    def _start_job(self, path: str, model: str) -> ProviderJob:
        job = self._new_job(JournalEntry(f"job-{secrets.token_hex(12)}", path, time.time()), model)
        self._tasks.start_soon(self._submit, job)
        return job

    def _gather(self, path: str, model: str, call: PendingCall) -> None:
        job = self._gathering.get((path, model))
        if job and job.size + len(call.body) + _LINE_BYTES * (len(job.pending) + 1) > self._limits.size:
            self._close(job)
        if job is None or job.closed.is_set():
            job = self._gathering[path, model] = self._start_job(path, model)
        job.add(call)
        if len(job.pending) >= self._limits.calls:
            self._close(job)

    def _regather(self, job: ProviderJob, keeping: int = 0) -> None:
        """Moves calls that did not run into another job, whether or not their callers still wait."""
        halves = [self._start_job(job.entry.path, job.model) for _ in range(2)] if job.has_bad_line else []
        for half in halves:
            half.closed.set()  # With no new calls, the bad line is soon alone.
        for number, call in enumerate(list(job.pending.values())[keeping:]):
            if not call.body:
                job.resolve({call.id: None})
            elif halves:
                job.drop(call)
                halves[number % 2].add(call)
            elif job.refused and time.monotonic() - call.gathered_at > _REFUSED_SECONDS:
                job.resolve({call.id: _NO_ROOM})
            else:
                job.drop(call)
                self._gather(job.entry.path, job.model, call)

    def _close(self, job: ProviderJob) -> None:
        if not job.closed.is_set():
            job.closed.set()
            del self._gathering[job.entry.path, job.model]

    async def _submit(self, job: ProviderJob) -> None:
        with self._tracking(job):
            with anyio.move_on_after(self._limits.seconds):
                await job.closed.wait()
            if (pace := self._paces[job.model]).limited:
                job.note = "The provider's queue was full, so jobs take turns."
            await pace.take_turn(job.entry.id)
            self._close(job)
            self._regather(job, keeping=pace.most_calls)
            if job.pending:
                job.note, job.entry.started_at = "", time.time()
                with self._journal.try_to_own(job.entry.id):  # Nobody else knows of it yet.
                    await job.submit()

    async def _recover_jobs(self) -> None:
        while True:
            try:
                for job_id in await self._journal.jobs():
                    if job_id not in self._jobs:
                        self._tasks.start_soon(self._take_over, job_id)
                await self._journal.delete_expired()
            except StoreError as error:
                logger.error("Unfinished batch jobs cannot be looked for: %s", error)
            await asyncio.sleep(self._backoff.longest)

    async def _take_over(self, job_id: str) -> None:
        try:
            with self._journal.try_to_own(job_id) as owned:
                if owned and (entry := await self._journal.entry(job_id)):
                    call_ids = await self._journal.pending_calls(job_id)
                    job = self._new_job(entry, model="")
                    for call_id in call_ids:
                        job.add(PendingCall(call_id, b"", idempotent=True))
                    with self._tracking(job):
                        await job.resume()
                elif owned:
                    await self._journal.end(job_id)  # It ended just now, and only the lock is left.
        except StoreError as error:
            logger.error("An unfinished batch job cannot be taken over: %s", error)

    @contextmanager
    def _tracking(self, job: ProviderJob) -> Iterator[None]:
        """However a job's task ends, nobody is left waiting. What the journal has of it is taken up again later."""
        try:
            yield
        except StoreError as error:
            logger.error("A batch job could not be recorded: %s", error)
            job.fail(Result.error(error.status, str(error.code), error.message))
        except Exception:
            logger.exception("A batch job could not be followed.")
        finally:
            job.fail(_INTERRUPTED)
            self._paces[job.model].end_turn(job.entry.id)
            del self._jobs[job.entry.id]
