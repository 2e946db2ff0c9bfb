"""Gathers calls into jobs, joins a retry to the call that it repeats, and takes over jobs that have no owner."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import anyio

from llmgate import fan_out
from llmgate_batch.deferred.job import Job, Pace, Ticket
from llmgate_batch.deferred.journal import Entry, Journal
from llmgate_batch.deferred.provider import Provider, Result
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")

_LINE_BYTES = 200  # What a provider's file adds to each body.
_PARTING_SECONDS = 3
_INTERRUPTED = Result.error(503, "batch_interrupted", "the gateway stopped following this call's job")


class Bounds(NamedTuple):
    """When a job has gathered enough."""

    seconds: float
    calls: int
    size: int


@dataclass
class Receipt:
    """Filled in however a call ends."""

    line: str | None = None
    """Names the provider's line that the call had. None if it left before it had one."""


class Desk:
    def __init__(self, provider: Provider, journal: Journal, bounds: Bounds, pace: Pace) -> None:
        self._provider = provider
        self._journal = journal
        self._bounds = bounds
        self._pace = pace
        self._jobs: dict[str, Job] = {}
        self._gathering: dict[tuple[str, str], tuple[Job, asyncio.Event]] = {}
        """By path and model, each with the event that closes it early."""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        async with fan_out() as self._tasks:
            self._tasks.start_soon(self._patrol)
            yield self
            # The last callers have just left, and their jobs would be paid for until the next start.
            with anyio.move_on_after(_PARTING_SECONDS):
                while any(job.owes_a_cancel for job in self._jobs.values()):
                    await asyncio.sleep(0.01)

    async def answer(self, path: str, model: str, body: bytes, key: str | None, receipt: Receipt) -> Result:
        """Waits for a call's result. With a `key`, the call stays in its job if the wait is cancelled."""
        while True:
            known = await self._journal.result(key) if key and not self._holder(key) else None
            job_id, result = known or (None, None)
            if result is not None:
                receipt.line = f"{job_id}/{key}"
            elif job_id and not (key and self._holder(key)):  # Another worker has it.
                await asyncio.sleep(self._pace.first)
            else:
                result = await self._wait(path, model, Ticket(key or secrets.token_hex(16), body, bool(key)), receipt)
            if result is not None:
                return result

    def report(self) -> list[dict[str, Any]]:
        return [
            {
                "id": job.entry.provider_id or "",
                "model": job.model,
                "state": job.state,
                "calls": len(job.tickets),
                "seconds": round(time.time() - job.entry.began),
                "note": job.note,
            }
            for job in self._jobs.values()
        ]

    def _holder(self, call: str) -> Job | None:
        return next((job for job in self._jobs.values() if call in job.tickets), None)

    async def _wait(self, path: str, model: str, ticket: Ticket, receipt: Receipt) -> Result | None:
        job = self._holder(ticket.id) or self._gather(path, model, ticket)
        ticket = job.tickets[ticket.id]
        try:
            await ticket.settled.wait()
        finally:
            receipt.line = f"{job.entry.id}/{ticket.id}" if ticket.kept or ticket.id in job.entry.calls else None
            if not ticket.kept:
                job.drop(ticket)
        return ticket.result

    def _gather(self, path: str, model: str, ticket: Ticket) -> Job:
        kind = path, model
        if kind in self._gathering:
            job, _ = self._gathering[kind]
            if job.size + len(ticket.body) + _LINE_BYTES * (len(job.tickets) + 1) > self._bounds.size:
                self._close(kind, job)
        if kind not in self._gathering:
            entry = Entry(f"job-{secrets.token_hex(12)}", path, time.time())
            self._jobs[entry.id] = job = Job(self._provider, self._journal, self._pace, entry, model)
            self._gathering[kind] = job, (closed := asyncio.Event())
            self._tasks.start_soon(self._submit, job, closed)
        job, _ = self._gathering[kind]
        job.add(ticket)
        if len(job.tickets) >= self._bounds.calls:
            self._close(kind, job)
        return job

    def _close(self, kind: tuple[str, str], job: Job) -> None:
        if kind in self._gathering and self._gathering[kind][0] is job:
            self._gathering.pop(kind)[1].set()

    async def _submit(self, job: Job, closed: asyncio.Event) -> None:
        with self._following(job):
            with anyio.move_on_after(self._bounds.seconds):
                await closed.wait()
            self._close((job.entry.path, job.model), job)
            kept = [ticket for ticket in job.tickets.values() if ticket.kept]
            if job.tickets:
                with self._journal.try_to_own(job.entry.id):  # Nobody else knows of it yet.
                    await job.submit()
            for ticket in kept:
                if ticket.result is None:
                    self._tasks.start_soon(self._stand_in, job, ticket)

    async def _stand_in(self, job: Job, ticket: Ticket) -> None:
        """Sees a kept call that did not run into another job, since its caller may have left."""
        try:
            await self.answer(job.entry.path, job.model, ticket.body, ticket.id, Receipt())
        except StoreError as error:
            logger.error("A kept call cannot be gathered again: %s", error)

    async def _patrol(self) -> None:
        while True:
            try:
                for job_id in await self._journal.jobs():
                    if job_id not in self._jobs:
                        self._tasks.start_soon(self._adopt, job_id)
                await self._journal.forget_expired()
            except StoreError as error:
                logger.error("Unfinished batch jobs cannot be looked for: %s", error)
            await asyncio.sleep(self._pace.longest)

    async def _adopt(self, job_id: str) -> None:
        try:
            with self._journal.try_to_own(job_id) as owned:
                if owned and (entry := await self._journal.entry(job_id)):
                    job = Job(self._provider, self._journal, self._pace, entry)
                    for call in await self._journal.unsettled(job_id):
                        job.add(Ticket(call, b"", kept=True))
                    self._jobs[job_id] = job
                    with self._following(job):
                        await job.resume()
                elif owned:
                    await self._journal.end(job_id)  # It ended just now, and only the lock is left.
        except StoreError as error:
            logger.error("An unfinished batch job cannot be taken over: %s", error)

    @contextmanager
    def _following(self, job: Job) -> Iterator[None]:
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
