"""Takes one batch from wherever it stands to its end. Each step can be done again after a crash."""

from __future__ import annotations

import asyncio
import time
from contextlib import closing, suppress
from typing import NamedTuple

import anyio

from llmgate import Gateway, fan_out
from llmgate_batch.batches.feeder import Feeder
from llmgate_batch.batches.jsonl import read_lines
from llmgate_batch.batches.objects import Batch, Ending, File, Options, Problem, Problems, Terms, new_id, now
from llmgate_batch.batches.rights import remaining
from llmgate_batch.batches.store import Store
from llmgate_batch.batches.worksheet import Worksheet
from llmgate_batch.storage import StoreError

_REVIEW_SECONDS = 0.25
_NOMINAL_SLOTS = 16  # For a backend that has no limit.


class Stop(NamedTuple):
    ending: Ending
    why: Problem
    """What each line that has no result is told."""


_COMPLETED = Stop("completed", Problem("batch_incomplete", "The batch ended before this request had run."))
_CANCELLED = Stop("cancelled", Problem("batch_cancelled", "The batch was cancelled before this request had run."))
_EXPIRED = Stop("expired", Problem("batch_expired", "The completion window ended before this request had run."))
_REVOKED = Stop("failed", Problem("owner_revoked", "The batch's owner's key was revoked, or given other tags."))


class Job:
    def __init__(self, gateway: Gateway, store: Store, options: Options, batch: Batch, terms: Terms) -> None:
        self._gateway = gateway
        self._store = store
        self._options = options
        self._batch = batch
        self._terms = terms
        self.feeder = Feeder(gateway, batch, terms.owner, options.leave_free)

    async def run(self) -> None:
        path = self._store.worksheet(self._batch.id)
        if (self._batch.in_progress_at is not None and path.exists()) or await self._validate():
            async with Worksheet(path).opened() as sheet:
                await self._finish(sheet, await self._work(sheet))
        await self._store.drop_worksheet(self._batch.id)

    async def _validate(self) -> bool:
        store, path = self._store, self._store.content(self._batch.input_file_id)

        def unload(batch: Batch) -> None:
            batch.in_progress_at = None

        await store.update(self._batch.id, unload)  # In case someone removed its worksheet.
        await store.drop_worksheet(self._batch.id)
        try:
            store.require_room(path.stat().st_size)
            async with Worksheet(store.worksheet(self._batch.id)).opened() as sheet:
                with closing(read_lines(path, self._batch.endpoint, self._gateway.limits.body_bytes)) as lines:
                    problems = await sheet.load(lines)
                counts, _ = await sheet.totals()
        except FileNotFoundError:
            problems = [Problem("file_not_found", "The input file is gone.", "input_file_id")]
        except StoreError as error:
            await store.drop_worksheet(self._batch.id)  # Running jobs need the room more.
            problems = [Problem(str(error.code), error.message)]

        def edit(batch: Batch) -> None:
            if problems:
                batch.errors = Problems(problems)
                batch.become("failed")
            else:
                batch.request_counts, batch.in_progress_at = counts, now()
                batch.status = "cancelling" if batch.status == "cancelling" else "in_progress"

        self._batch = await store.update(self._batch.id, edit)
        return not problems

    async def _work(self, sheet: Worksheet) -> Stop:
        if self._batch.status == "finalizing":
            return _COMPLETED
        if stop := await self._review():
            return stop
        done = anyio.Event()
        async with fan_out() as tasks:
            tasks.start_soon(self.feeder.run, sheet, done)
            while not stop:
                with anyio.move_on_after(_REVIEW_SECONDS):
                    await done.wait()
                stop = _COMPLETED if done.is_set() else await self._review()
                with suppress(StoreError):
                    await self._publish(sheet)
        return stop

    async def _review(self) -> Stop | None:
        """Follows what may have changed: the batch's status, the time, its owner's rights and the pool."""
        self._batch = await self._store.batch(self._terms.owner.name, self._batch.id) or self._batch
        if self._batch.status == "cancelling":
            return _CANCELLED
        if time.time() >= self._batch.expires_at:
            return _EXPIRED
        if self._terms.revocable:
            if not (owner := remaining(self._terms.owner, await self._gateway.callers(self._terms.owner.name))):
                return _REVOKED
            self.feeder.owner = owner
        slots = sum(backend.slots or _NOMINAL_SLOTS for backend in self._gateway.pool if backend.live)
        # A few more than the slots, so that one is always waiting when a slot frees.
        self.feeder.window.total_tokens = self._options.lines_at_once or slots + slots // 4 + 2
        return None

    async def _publish(self, sheet: Worksheet) -> None:
        counts, tokens = await sheet.totals()

        def edit(batch: Batch) -> None:
            batch.request_counts, batch.usage = counts, tokens

        if counts != self._batch.request_counts:
            await self._store.update(self._batch.id, edit)

    async def _finish(self, sheet: Worksheet, stop: Stop) -> None:
        def finalize(batch: Batch) -> None:
            if batch.status == "in_progress" and stop is _COMPLETED:
                batch.become("finalizing")

        await self._store.update(self._batch.id, finalize)
        counts, tokens = await sheet.totals()
        counts.failed = counts.total - counts.completed
        output_id = new_id("file-") if counts.completed else None
        error_id = new_id("file-") if counts.failed else None

        def end(batch: Batch) -> None:
            batch.request_counts, batch.usage = counts, tokens
            batch.output_file_id, batch.error_file_id = output_id, error_id
            batch.errors = Problems([stop.why]) if stop.ending == "failed" else None
            batch.become("cancelled" if batch.status == "cancelling" else stop.ending)

        wanted = {file_id: file_id == output_id for file_id in (output_id, error_id) if file_id}
        try:
            files = [await self._export(sheet, file_id, ok, stop) for file_id, ok in wanted.items()]
            await self._store.update(self._batch.id, end, files)
        except StoreError:
            for file_id in wanted:
                await asyncio.to_thread(self._store.content(file_id).unlink, missing_ok=True)
            raise

    async def _export(self, sheet: Worksheet, file_id: str, ok: bool, stop: Stop) -> File:
        size = await sheet.export(self._store.content(file_id), ok=ok, unfinished=stop.why)
        name = f"{self._batch.id}_{'output' if ok else 'error'}.jsonl"
        return self._store.describe(file_id, size, name, "batch_output", self._terms.keep_output)
