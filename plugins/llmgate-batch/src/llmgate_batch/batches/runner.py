"""Starts the jobs. Of the workers that share a store, only the one that holds its lock does so."""

import asyncio
import logging
import time
from collections import Counter
from typing import Any

import anyio
from anyio.abc import TaskGroup

from llmgate import Gateway, fan_out
from llmgate_batch.batches.job import Job
from llmgate_batch.batches.objects import Options
from llmgate_batch.batches.store import Store
from llmgate_batch.storage import StoreError, try_lock

logger = logging.getLogger("llmgate.batch")

_POLL_SECONDS = 0.5  # For the lock, and for jobs that other workers took in.
_CLEAN_UP_SECONDS = 60
_RESTART_SECONDS = 5


class Runner:
    def __init__(self, gateway: Gateway, store: Store, options: Options) -> None:
        self._gateway = gateway
        self._store = store
        self._options = options
        self._jobs: dict[str, Job] = {}
        self._wakeup = asyncio.Event()

    def wake(self) -> None:
        self._wakeup.set()

    async def run(self) -> None:
        await self._gateway.start()  # Until then, an authenticator may know nobody.
        while True:
            try:
                with try_lock(self._store.folder / "runner.lock") as held:
                    if held:
                        await self._run_as_leader()
            except Exception:
                logger.exception("Batches cannot be started for now.")
                await asyncio.sleep(_RESTART_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    async def report(self, most: int, for_admin: bool) -> list[dict[str, Any]]:
        """A note may quote a line's error."""
        listed = [*await self._store.unfinished(), *await self._store.last_finished(most)][:most]
        return [
            {
                "id": batch.id,
                "caller": settings.owner.name,
                "status": batch.status,
                "lines": batch.request_counts.total,
                "completed": batch.request_counts.completed,
                "failed": batch.request_counts.failed,
            }
            | ({"note": self._jobs[batch.id].executor.note if batch.id in self._jobs else ""} if for_admin else {})
            for batch, settings in listed
        ]

    async def _run_as_leader(self) -> None:
        async with fan_out() as tasks:
            tasks.start_soon(self._clean_up)
            while True:
                self._wakeup.clear()
                await self._start_jobs(tasks)
                with anyio.move_on_after(_POLL_SECONDS):
                    await self._wakeup.wait()

    async def _start_jobs(self, tasks: TaskGroup) -> None:
        running, positions = set(self._jobs), Counter[tuple[str, bool]]()  # One may end while the list is being read.
        for batch, settings in await self._store.unfinished():
            # One that was cancelled or has expired does not wait behind those that run.
            queue = settings.owner.name, batch.status == "cancelling" or batch.expires_at <= time.time()
            positions[queue] += 1
            if batch.id not in running and positions[queue] <= self._options.jobs_at_once:
                self._jobs[batch.id] = Job(self._gateway, self._store, self._options, batch, settings)
                tasks.start_soon(self._run_job, batch.id)

    async def _run_job(self, batch_id: str) -> None:
        job = self._jobs[batch_id]
        try:
            await job.run()
        except Exception as error:
            known = isinstance(error, StoreError)
            job.executor.note = str(error) if known else "It failed. The log has the cause."
            logger.error("Batch %s will be tried again: %s", batch_id, error, exc_info=not known)
            await asyncio.sleep(_RESTART_SECONDS)
        finally:
            del self._jobs[batch_id]
            self.wake()

    async def _clean_up(self) -> None:
        while True:
            try:
                await self._store.clean_up()
            except StoreError as error:
                logger.error("Old files could not be removed: %s", error)
            await asyncio.sleep(min(_CLEAN_UP_SECONDS, self._options.keep))
