"""Tells the other workers of our calls, and enters theirs in our model of each rank."""

import itertools
import logging
import secrets
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct

from llmgate import Broadcast, Prefixes, Usage
from llmgate.builtin.slots.ranks.rank import Rank
from llmgate.builtin.slots.ranks.runs import Runs
from llmgate.builtin.slots.ranks.work import Run, Work
from llmgate.builtin.slots.waiter import BACKGROUND

logger = logging.getLogger("llmgate")

CONFIRM_SECONDS = 3.0
_FORGET_SECONDS = 10.0


class _Message(Struct, array_like=True):
    """Each tag has the version of its format. A worker ignores a tag that it does not know."""

    worker: str
    at: float


class _Sent(_Message, tag="sent 1"):
    number: int
    backend: str
    rank: int | None
    prompt: Prefixes
    output: float
    answers: int
    streams: bool
    priority: float | None


class _FirstToken(_Message, tag="first token 1"):
    number: int


class _Ended(_Message, tag="ended 1"):
    number: int
    usage: Usage | None


class _Running(_Message, tag="running 1"):
    numbers: list[int]


_DECODER = msgspec.json.Decoder(_Sent | _FirstToken | _Ended | _Running)


class Peers:
    def __init__(self, runs: Runs, clock: Callable[[], float], changed: Callable[[], None]) -> None:
        self._runs, self._clock, self._changed = runs, clock, changed
        self._worker, self._numbers = secrets.token_hex(8), itertools.count()
        self._broadcast: Broadcast | None = None
        self.find: Callable[[str, int | None], Rank | None] = lambda backend, rank: None
        self._ours: dict[Run, int] = {}
        self._theirs: dict[tuple[str, int], tuple[Run, float]] = {}
        """Each with when its worker last spoke of it."""
        self._confirmed = 0.0

    def use(self, broadcast: Broadcast | None) -> None:
        if broadcast is not self._broadcast:
            self._broadcast = broadcast
            if broadcast is not None:
                broadcast.watch(self._receive)

    def sent(self, run: Run, backend: str) -> None:
        if self._broadcast is not None:
            work = run.work
            number = self._ours[run] = next(self._numbers)
            priority = None if work.priority == BACKGROUND else work.priority
            about = work.prompt, work.output, work.answers, work.streams, priority
            self._send(_Sent(self._worker, time.time(), number, backend, run.rank.number, *about))

    def first_token(self, run: Run) -> None:
        if run in self._ours:
            self._send(_FirstToken(self._worker, time.time(), self._ours[run]))

    def ended(self, run: Run, usage: Usage | None) -> None:
        if run in self._ours:
            self._send(_Ended(self._worker, time.time(), self._ours.pop(run), usage))

    def confirm(self) -> None:
        """Says which of our calls still run, and ends those whose worker has died or whose end we missed."""
        now = self._clock()
        if now - self._confirmed >= CONFIRM_SECONDS:
            self._confirmed = now
            if self._ours:
                self._send(_Running(self._worker, time.time(), list(self._ours.values())))
            for key in [key for key, (_, heard) in self._theirs.items() if now - heard > _FORGET_SECONDS]:
                self._runs.end(self._theirs.pop(key)[0], now, None)

    def _send(self, message: _Message) -> None:
        if self._broadcast is not None:
            self._broadcast.send(msgspec.json.encode(message))

    def _receive(self, data: bytes) -> None:
        try:
            message = _DECODER.decode(data)
        except ValueError:
            return logger.debug("Another worker sent a message in a format that this one does not know.")
        if message.worker == self._worker:
            return None
        now, age = self._clock(), time.time() - message.at
        if isinstance(message, _Sent):
            self._start(message, now, timed=age < CONFIRM_SECONDS)
        elif isinstance(message, _Running):
            for key in self._theirs.keys() & {(message.worker, number) for number in message.numbers}:
                self._theirs[key] = self._theirs[key][0], now
        elif (key := (message.worker, message.number)) in self._theirs:
            run = self._theirs[key][0]
            if isinstance(message, _FirstToken):
                run.rank.first_token(run, now)
            else:
                del self._theirs[key]
                if run.timed:
                    self._runs.end(run, now, message.usage)
                else:  # It may have ended long ago, so nothing is kept for it.
                    run.rank.end(run, now, message.usage, None)
        return self._changed()

    def _start(self, sent: _Sent, now: float, *, timed: bool) -> None:
        if (rank := self.find(sent.backend, sent.rank)) is not None and (sent.worker, sent.number) not in self._theirs:
            priority = BACKGROUND if sent.priority is None else sent.priority
            work = Work(sent.prompt, sent.output, sent.answers, sent.streams, priority)
            self._runs.arrive(work, now)
            self._runs.leave(work)
            self._theirs[sent.worker, sent.number] = rank.start(work, now, paced=False, timed=timed), now
