"""Gathers calls into jobs, joins a retry to the call that it repeats, and takes over jobs that have no owner."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from llmgate import fan_out
from llmgate_batch.deferred.job import Backoff, PendingCall, ProviderJob
from llmgate_batch.deferred.journal import Journal, JournalEntry
from llmgate_batch.deferred.provider import Provider, Result
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")

_LINE_BYTES = 200  # What a provider's file adds to each body.
_SHUTDOWN_SECONDS = 3
_INTERRUPTED = Result.error(503, "batch_interrupted", "the gateway stopped following this call's job")


class JobLimits(NamedTuple):
    """A job is submitted when it reaches any of these."""

    seconds: float
    calls: int
    size: int


@dataclass
class LineAssignment:
    """It is set whether the call succeeds, fails or is cancelled."""

    line: str | None = None
    """Names the provider's line that the call had. None if it left before it had one."""


class Batcher:
    def __init__(self, provider: Provider, journal: Journal, limits: JobLimits, backoff: Backoff) -> None:
        self._provider = provider
        self._journal = journal
        self._limits = limits
        self._backoff = backoff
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

    async def answer(self, path: str, model: str, body: bytes, key: str | None, assignment: LineAssignment) -> Result:
        """Waits for a call's result. With a `key`, the call stays in its job if the wait is cancelled."""
        while True:
            known = await self._journal.result(key) if key and not self._job_with(key) else None
            job_id, result = known or (None, None)
            if result is not None:
                assignment.line = f"{job_id}/{key}"
            elif job_id and not (key and self._job_with(key)):  # Another worker has it.
                await asyncio.sleep(self._backoff.first)
            else:
                call = PendingCall(key or secrets.token_hex(16), body, bool(key))
                result = await self._wait(path, model, call, assignment)
            if result is not None:
                return result

    def report(self) -> list[dict[str, Any]]:
        return [
            {
                "id": job.entry.provider_id or "",
                "model": job.model,
                "state": job.state,
                "calls": len(job.pending),
                "seconds": round(time.time() - job.entry.started_at),
                "note": job.note,
            }
            for job in self._jobs.values()
        ]

    def _job_with(self, call_id: str) -> ProviderJob | None:
        return next((job for job in self._jobs.values() if call_id in job.pending), None)

    async def _wait(self, path: str, model: str, call: PendingCall, assignment: LineAssignment) -> Result | None:
        job = self._job_with(call.id) or self._gather(path, model, call)
        call = job.pending[call.id]
        try:
            await call.done.wait()
        finally:
            assignment.line = f"{job.entry.id}/{call.id}" if call.idempotent or call.id in job.entry.calls else None
            if not call.idempotent:
                job.drop(call)
        return call.result

    def _gather(self, path: str, model: str, call: PendingCall) -> ProviderJob:
        job = self._gathering.get((path, model))
        if job and job.size + len(call.body) + _LINE_BYTES * (len(job.pending) + 1) > self._limits.size:
            self._close(job)
        if job is None or job.closed.is_set():
            entry = JournalEntry(f"job-{secrets.token_hex(12)}", path, time.time())
            self._jobs[entry.id] = job = ProviderJob(self._provider, self._journal, self._backoff, entry, model)
            self._gathering[path, model] = job
            self._tasks.start_soon(self._submit, job)
        job.add(call)
        if len(job.pending) >= self._limits.calls:
            self._close(job)
        return job

    def _close(self, job: ProviderJob) -> None:
        if not job.closed.is_set():
            job.closed.set()
            del self._gathering[job.entry.path, job.model]

    async def _submit(self, job: ProviderJob) -> None:
        with self._tracking(job):
            with anyio.move_on_after(self._limits.seconds):
                await job.closed.wait()
            self._close(job)
            idempotent = [call for call in job.pending.values() if call.idempotent]
            if job.pending:
                with self._journal.try_to_own(job.entry.id):  # Nobody else knows of it yet.
                    await job.submit()
            for call in idempotent:
                if call.result is None:
                    self._tasks.start_soon(self._resubmit, job, call)

    async def _resubmit(self, job: ProviderJob, call: PendingCall) -> None:
        """Puts an idempotent call that did not run into another job, since its caller may have left."""
        try:
            await self.answer(job.entry.path, job.model, call.body, call.id, LineAssignment())
        except StoreError as error:
            logger.error("A call with an Idempotency-Key cannot be gathered again: %s", error)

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
                    job = ProviderJob(self._provider, self._journal, self._backoff, entry, model="")
                    for call_id in await self._journal.pending_calls(job_id):
                        job.add(PendingCall(call_id, b"", idempotent=True))
                    self._jobs[job_id] = job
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
            del self._jobs[job.entry.id]
