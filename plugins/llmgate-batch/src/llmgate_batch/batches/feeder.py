"""Sends a job's lines through the chain, a window of them at a time, until each has a result."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections import Counter

import anyio

from llmgate import BackendError, Caller, Claim, Failure, Gateway, GatewayError
from llmgate_batch.batches.jsonl import Line
from llmgate_batch.batches.objects import Batch
from llmgate_batch.batches.outcome import Outcome, answered, refused
from llmgate_batch.batches.worksheet import Worksheet
from llmgate_batch.deferred.job import NOT_SUBMITTED
from llmgate_batch.storage import StoreError

logger = logging.getLogger("llmgate.batch")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10
_PASSING = (Failure.BUSY, Failure.UNREACHABLE, Failure.PATH, Failure.DIED)
_FALLBACK_FUNDS = "fallback_funds_reserved"
# A line that ends may free what these wait for.
_HELD_BY_OTHER_CALLS = ("funds_reserved", _FALLBACK_FUNDS, "rate_limit_exceeded")
_MOST_DEATHS = 3
_TRIES_IN_A_ROUND = 2


class Feeder:
    """Models take turns, since a server may have to swap them. One that cannot be served is left for the next round."""

    def __init__(self, gateway: Gateway, batch: Batch, owner: Caller, leave_free: int) -> None:
        self.owner = owner
        self.window = anyio.CapacityLimiter(1)
        self.note = ""
        """What it is waiting for, for the operator."""
        self._gateway = gateway
        self._batch = batch
        self._leave_free = leave_free
        self._put_off: dict[bytes, GatewayError] = {}
        """The models left for the next round, and why."""
        self._in_flight = Counter[bytes]()
        self._deaths = Counter[int]()
        self._idle_rounds = 0
        self._answered = 0
        self._line_ended = asyncio.Condition()

    async def run(self, sheet: Worksheet, done: anyio.Event) -> None:
        while True:
            async with anyio.create_task_group() as tasks:
                async for line in sheet.pending(except_for=self._put_off):
                    await self.window.acquire_on_behalf_of(line.number)
                    tasks.start_soon(self._run_line, sheet, line)
            if not self._put_off:
                return done.set()
            await self._pause(self._put_off.popitem()[1], self._idle_rounds)
            self._idle_rounds += 1
            self._put_off.clear()

    async def _run_line(self, sheet: Worksheet, line: Line) -> None:
        if outcome := await self._settle(line):
            await self._record(sheet, line, outcome)
            self.note, self._idle_rounds = "", 0
            async with self._line_ended:
                self._line_ended.notify(2)  # One takes its place, and one finds out whether there is room for more.
        self.window.release_on_behalf_of(line.number)

    async def _settle(self, line: Line) -> Outcome | None:
        """None if its model is put off."""
        request_id, tries = f"{self._batch.id}-{line.number}", 0
        while line.model not in self._put_off:
            answered_before = self._answered
            try:
                return await self._call(line, request_id)
            except GatewayError as error:
                if isinstance(error, BackendError) and error.failure is Failure.DIED:
                    self._deaths[line.number] += 1
                if self._deaths[line.number] == _MOST_DEATHS or not _passes(error):
                    return refused(line.custom_id, request_id, error)
                if _waits_for_other_calls(error) and self._answered > answered_before:
                    continue  # What it waits for may have come free while it was being refused.
                if tries + 1 >= _TRIES_IN_A_ROUND and not self._in_flight[line.model]:
                    self._put_off[line.model] = error
                else:
                    await self._pause(error, tries)
                    tries += 1
        return None

    async def _call(self, line: Line, request_id: str) -> Outcome:
        headers = {"idempotency-key": request_id}  # So `deferred` does not pay for it again after a restart.
        claim = Claim(background=True, leave_free=self._leave_free, task=request_id)
        self._in_flight[line.model] += 1
        try:
            async with self._gateway.submit(
                self._batch.endpoint, line.body, caller=self.owner, headers=headers, claim=claim
            ) as reply:
                outcome = await answered(line.custom_id, request_id, reply)
            self._answered += 1
            return outcome
        finally:
            self._in_flight[line.model] -= 1

    async def _record(self, sheet: Worksheet, line: Line, outcome: Outcome) -> None:
        for tries in itertools.count():
            try:
                return await sheet.record(line, outcome)
            except StoreError as error:
                if self.note != error.message:
                    logger.error("Batch %s is paused: %s", self._batch.id, error.message)
                await self._pause(error, tries)

    async def _pause(self, error: GatewayError, tries: int) -> None:
        self.note = error.summary or error.message
        # Not the whole of a long Retry-After: a limit may be raised meanwhile.
        seconds = min(max(error.retry_after or 0, _FIRST_PAUSE * 2 ** min(tries, 10)), _LONGEST_PAUSE)
        if not _waits_for_other_calls(error):
            return await anyio.sleep(seconds)
        while True:
            with anyio.move_on_after(seconds):
                async with self._line_ended:
                    await self._line_ended.wait()
                return
            # Its try at the first model would hold funds again, and keep a running line from the fallback in turn.
            if error.code != _FALLBACK_FUNDS or not self._in_flight.total():
                return


def _waits_for_other_calls(error: GatewayError) -> bool:
    return error.code in _HELD_BY_OTHER_CALLS and not isinstance(error, BackendError)


def _passes(error: GatewayError) -> bool:
    """Whether the fault is the moment's, and not the line's."""
    if isinstance(error, BackendError):
        return error.failure in _PASSING or (error.code, error.status) == (NOT_SUBMITTED, 503)
    return error.status in (429, 503)
