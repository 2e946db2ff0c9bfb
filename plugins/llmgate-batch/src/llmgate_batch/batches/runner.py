"""Starts the jobs. Of the workers that share a store, only the one that holds its lock does so."""

from __future__ import annotations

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

_LOOK_SECONDS = 0.5  # For the lock, and for jobs that other workers took in.
_SWEEP_SECONDS = 60
_RESTART_SECONDS = 5


class Runner:
    def __init__(self, gateway: Gateway, store: Store, options: Options) -> None:
        self._gateway = gateway
        self._store = store
        self._options = options
        self._jobs: dict[str, Job] = {}
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        await self._gateway.start()  # Until then, an authenticator may know nobody.
        while True:
            try:
                with try_lock(self._store.folder / "runner.lock") as held:
                    if held:
                        await self._lead()
            except Exception:
                logger.exception("Batches cannot be started for now.")
                await asyncio.sleep(_RESTART_SECONDS)
            await asyncio.sleep(_LOOK_SECONDS)

    async def report(self, most: int) -> list[dict[str, Any]]:
        listed = [*await self._store.unfinished(), *await self._store.last_finished(most)][:most]
        return [
            {
                "id": batch.id,
                "caller": terms.owner.name,
                "status": batch.status,
                "lines": batch.request_counts.total,
                "completed": batch.request_counts.completed,
                "failed": batch.request_counts.failed,
                "note": self._jobs[batch.id].feeder.note if batch.id in self._jobs else "",
            }
            for batch, terms in listed
        ]

    async def _lead(self) -> None:
        async with fan_out() as tasks:
            tasks.start_soon(self._sweep)
            while True:
                self._news.clear()
                await self._start_jobs(tasks)
                with anyio.move_on_after(_LOOK_SECONDS):
                    await self._news.wait()

    async def _start_jobs(self, tasks: TaskGroup) -> None:
        running, places = set(self._jobs), Counter[tuple[str, bool]]()  # One may end while the list is being read.
        for batch, terms in await self._store.unfinished():
            # One that has only to be wound up does not wait behind those that run.
            line = terms.owner.name, batch.status == "cancelling" or batch.expires_at <= time.time()
            places[line] += 1
            if batch.id not in running and places[line] <= self._options.jobs_at_once:
                self._jobs[batch.id] = Job(self._gateway, self._store, self._options, batch, terms)
                tasks.start_soon(self._run_job, batch.id)

    async def _run_job(self, batch_id: str) -> None:
        job = self._jobs[batch_id]
        try:
            await job.run()
        except Exception as error:
            known = isinstance(error, StoreError)
            job.feeder.note = str(error) if known else "It failed. The log has the cause."
            logger.error("Batch %s will be tried again: %s", batch_id, error, exc_info=not known)
            await asyncio.sleep(_RESTART_SECONDS)
        finally:
            del self._jobs[batch_id]
            self.wake()

    async def _sweep(self) -> None:
        while True:
            try:
                await self._store.sweep()
            except StoreError as error:
                logger.error("Old files could not be removed: %s", error)
            await asyncio.sleep(min(_SWEEP_SECONDS, self._options.keep))
