"""Sends a job's lines through the chain, a limited number at a time, until each has a result."""

import asyncio
import itertools
import logging
from collections import Counter

import anyio

from llmgate import BackendError, Caller, Claim, Failure, Gateway, GatewayError, Retry, backoff
from llmgate_batch.batches.job_store import JobStore
from llmgate_batch.batches.jsonl import InputLine
from llmgate_batch.batches.objects import Batch
from llmgate_batch.batches.output import LineResult, from_error, from_reply
from llmgate_batch.recall import recalled_tasks
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10
_MOST_SERVER_CRASHES = 3
_TRIES_IN_A_ROUND = 2


class Executor:
    """Models take turns, since a server may have to swap them. One that cannot be served is left for the next round."""

    def __init__(self, gateway: Gateway, batch: Batch, owner: Caller, leave_free: int) -> None:
        self.owner = owner
        self.limiter = anyio.CapacityLimiter(1)
        self.note = ""
        """What it is waiting for, for the operator."""
        self._gateway = gateway
        self._batch = batch
        self._leave_free = leave_free
        self._postponed: dict[bytes, GatewayError] = {}
        """The models left for the next round, and why."""
        self._in_flight = Counter[bytes]()
        self._tasks: set[str] = set()
        """Of the lines in flight."""
        self._server_crashes = Counter[int]()
        self._idle_rounds = 0
        self._answered = 0
        self._line_ended = asyncio.Condition()

    async def run(self, job_store: JobStore, done: anyio.Event) -> None:
        while True:
            async with anyio.create_task_group() as tasks:
                async for line in job_store.pending(except_for=self._postponed):
                    await self.limiter.acquire_on_behalf_of(line.number)
                    tasks.start_soon(self._run_line, job_store, line)
            if not self._postponed:
                return done.set()
            await self._back_off(self._postponed.popitem()[1], self._idle_rounds)
            self._idle_rounds += 1
            self._postponed.clear()

    def recall(self) -> None:
        """Call it just before `run` is cancelled, if the job has ended."""
        recalled_tasks(self._gateway).update(self._tasks)

    async def _run_line(self, job_store: JobStore, line: InputLine) -> None:
        if result := await self._call_with_retries(line):
            await self._record(job_store, line, result)
            self.note, self._idle_rounds = "", 0
            async with self._line_ended:
                self._line_ended.notify(2)  # One takes its place, and one finds out whether there is room for more.
        self.limiter.release_on_behalf_of(line.number)

    async def _call_with_retries(self, line: InputLine) -> LineResult | None:
        """None if its model is postponed."""
        request_id, tries = f"{self._batch.id}-{line.number}", 0
        while line.model_checksum not in self._postponed:
            answered_before = self._answered
            try:
                return await self._call(line, request_id)
            except GatewayError as error:
                if isinstance(error, BackendError) and error.failure is Failure.DIED:
                    self._server_crashes[line.number] += 1
                if self._server_crashes[line.number] == _MOST_SERVER_CRASHES or not error.retry & Retry.WAIT:
                    return from_error(line.custom_id, request_id, error)
                if Retry.AFTER_OTHER_CALLS in error.retry and self._answered > answered_before:
                    continue  # What it waits for may have come free while it was being refused.
                if tries + 1 >= _TRIES_IN_A_ROUND and not self._in_flight[line.model_checksum]:
                    self._postponed[line.model_checksum] = error
                else:
                    await self._back_off(error, tries)
                    tries += 1
        return None

    async def _call(self, line: InputLine, request_id: str) -> LineResult:
        headers = {"idempotency-key": request_id}  # So `deferred` does not pay for it again after a restart.
        path, claim = self._batch.endpoint, Claim(background=True, leave_free=self._leave_free, task=request_id)
        self._in_flight[line.model_checksum] += 1
        self._tasks.add(request_id)
        try:
            async with self._gateway.submit(path, line.body, caller=self.owner, headers=headers, claim=claim) as reply:
                result = await from_reply(line.custom_id, request_id, reply, self._gateway.route(path).dialect)
            self._answered += 1
            return result
        finally:
            self._in_flight[line.model_checksum] -= 1
            self._tasks.remove(request_id)
            recalled_tasks(self._gateway).discard(request_id)

    async def _record(self, job_store: JobStore, line: InputLine, result: LineResult) -> None:
        for tries in itertools.count():
            try:
                return await job_store.record(line, result)
            except StoreError as error:
                if self.note != error.message:
                    logger.error("Batch %s is paused: %s", self._batch.id, error.message)
                await self._back_off(error, tries)

    async def _back_off(self, error: GatewayError, tries: int) -> None:
        self.note = error.summary or error.message
        # Not the whole of a long Retry-After: a limit may be raised meanwhile.
        seconds = max(min(error.retry_after or 0, _LONGEST_PAUSE), backoff(tries, _FIRST_PAUSE, _LONGEST_PAUSE))
        if Retry.AFTER_OTHER_CALLS not in error.retry:
            return await anyio.sleep(seconds)
        while True:
            with anyio.move_on_after(seconds):
                async with self._line_ended:
                    await self._line_ended.wait()
                return
            # Its try at the first model would hold funds again, and keep a running line from the fallback in turn.
            if Retry.LATER in error.retry or not self._in_flight.total():
                return
