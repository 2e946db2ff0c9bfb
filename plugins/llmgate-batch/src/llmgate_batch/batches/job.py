"""Takes one batch from its current status to its end. Each step can be done again after a crash."""

import asyncio
import time
from contextlib import closing, suppress
from typing import NamedTuple

import anyio

from llmgate import Gateway, fan_out
from llmgate_batch.batches.executor import Executor
from llmgate_batch.batches.job_store import JobStore
from llmgate_batch.batches.jsonl import read_lines
from llmgate_batch.batches.objects import Batch, File, FinalStatus, JobSettings, Options, Problem, Problems, new_id, now
from llmgate_batch.batches.permissions import remaining_permissions
from llmgate_batch.batches.store import Store
from llmgate_batch.storage import StoreError

_REFRESH_SECONDS = 0.25
_NOMINAL_SLOTS = 16  # For a backend that has no limit.


class StopReason(NamedTuple):
    status: FinalStatus
    problem: Problem
    """What each line that has no result is told."""


_COMPLETED = StopReason("completed", Problem("batch_incomplete", "The batch ended before this request had run."))
_CANCELLED = StopReason("cancelled", Problem("batch_cancelled", "The batch was cancelled before this request had run."))
_EXPIRED = StopReason("expired", Problem("batch_expired", "The completion window ended before this request had run."))
_REVOKED = StopReason("failed", Problem("owner_revoked", "The batch's owner's key was revoked, or given other tags."))


class Job:
    def __init__(self, gateway: Gateway, store: Store, options: Options, batch: Batch, settings: JobSettings) -> None:
        self._gateway = gateway
        self._store = store
        self._options = options
        self._batch = batch
        self._settings = settings
        self.executor = Executor(gateway, batch, settings.owner, options.leave_free)

    async def run(self) -> None:
        path = self._store.job_store_path(self._batch.id)
        if (self._batch.in_progress_at is not None and path.exists()) or await self._validate():
            async with JobStore(path).opened() as job_store:
                await self._finish(job_store, await self._execute(job_store))
        await self._store.delete_job_store(self._batch.id)

    async def _validate(self) -> bool:
        store, path = self._store, self._store.file_path(self._batch.input_file_id)

        def mark_not_loaded(batch: Batch) -> None:
            batch.in_progress_at = None

        await store.update(self._batch.id, mark_not_loaded)  # In case someone removed its job store.
        await store.delete_job_store(self._batch.id)
        try:
            store.require_space(path.stat().st_size)
            async with JobStore(store.job_store_path(self._batch.id)).opened() as job_store:
                with closing(read_lines(path, self._batch.endpoint, self._gateway.limits.body_bytes)) as lines:
                    problems = await job_store.load(lines)
                counts, _ = await job_store.totals()
        except FileNotFoundError:
            problems = [Problem("file_not_found", "The input file is gone.", "input_file_id")]
        except StoreError as error:
            await store.delete_job_store(self._batch.id)  # Running jobs need the space more.
            problems = [Problem(str(error.code), error.message)]

        def edit(batch: Batch) -> None:
            if problems:
                batch.errors = Problems(problems)
                batch.set_status("failed")
            else:
                batch.request_counts, batch.in_progress_at = counts, now()
                batch.status = "cancelling" if batch.status == "cancelling" else "in_progress"

        self._batch = await store.update(self._batch.id, edit)
        return not problems

    async def _execute(self, job_store: JobStore) -> StopReason:
        if self._batch.status == "finalizing":
            return _COMPLETED
        if stop := await self._refresh():
            return stop
        done = anyio.Event()
        async with fan_out() as tasks:
            tasks.start_soon(self.executor.run, job_store, done)
            while not stop:
                with anyio.move_on_after(_REFRESH_SECONDS):
                    await done.wait()
                stop = _COMPLETED if done.is_set() else await self._refresh()
                with suppress(StoreError):
                    await self._save_progress(job_store)
            self.executor.recall()
        return stop

    async def _refresh(self) -> StopReason | None:
        """Follows what may have changed: the batch's status, the time, its owner's permissions and the pool."""
        self._batch = await self._store.batch(self._settings.owner.name, self._batch.id) or self._batch
        if self._batch.status == "cancelling":
            return _CANCELLED
        if time.time() >= self._batch.expires_at:
            return _EXPIRED
        if self._settings.revocable:
            keys = await self._gateway.callers(self._settings.owner.name)
            if not (owner := remaining_permissions(self._settings.owner, keys)):
                return _REVOKED
            self.executor.owner = owner
        slots = sum(backend.slots or _NOMINAL_SLOTS for backend in self._gateway.pool if backend.live)
        # A few more than the slots, so that one is always waiting when a slot frees.
        self.executor.limiter.total_tokens = self._options.lines_at_once or slots + slots // 4 + 2
        return None

    async def _save_progress(self, job_store: JobStore) -> None:
        counts, tokens = await job_store.totals()

        def edit(batch: Batch) -> None:
            batch.request_counts, batch.usage = counts, tokens

        if counts != self._batch.request_counts:
            await self._store.update(self._batch.id, edit)

    async def _finish(self, job_store: JobStore, stop: StopReason) -> None:
        def finalize(batch: Batch) -> None:
            if batch.status == "in_progress" and stop is _COMPLETED:
                batch.set_status("finalizing")

        await self._store.update(self._batch.id, finalize)
        counts, tokens = await job_store.totals()
        counts.failed = counts.total - counts.completed
        output_id = new_id("file-") if counts.completed else None
        error_id = new_id("file-") if counts.failed else None

        def end(batch: Batch) -> None:
            batch.request_counts, batch.usage = counts, tokens
            batch.output_file_id, batch.error_file_id = output_id, error_id
            batch.errors = Problems([stop.problem]) if stop.status == "failed" else None
            batch.set_status("cancelled" if batch.status == "cancelling" else stop.status)

        wanted = {file_id: file_id == output_id for file_id in (output_id, error_id) if file_id}
        try:
            files = [await self._export(job_store, file_id, ok, stop) for file_id, ok in wanted.items()]
            await self._store.update(self._batch.id, end, files)
        except StoreError:
            for file_id in wanted:
                await asyncio.to_thread(self._store.file_path(file_id).unlink, missing_ok=True)
            raise

    async def _export(self, job_store: JobStore, file_id: str, ok: bool, stop: StopReason) -> File:
        size = await job_store.export(self._store.file_path(file_id), ok=ok, unfinished=stop.problem)
        name = f"{self._batch.id}_{'output' if ok else 'error'}.jsonl"
        return self._store.new_file(file_id, size, name, "batch_output", self._settings.keep_output)
