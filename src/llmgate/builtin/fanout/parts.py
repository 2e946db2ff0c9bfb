"""Runs one call's parts."""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from anyio.abc import TaskGroup

from llmgate import Backend, BackendError, Call, CallNext, Failure, GatewayError, Lease, Reply, Usage
from llmgate.builtin.fanout.merge import Merger
from llmgate.protocol import CHAT, Event, choices_of, completion_events

STREAMED: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
_LLAMA_RANDOM_SEED = -1


class Unassigned:
    """The choices that no part has, as runs of indexes. A part takes a run, since its seeds must be consecutive."""

    def __init__(self, count: int) -> None:
        self._indexes = list(range(count))

    def __len__(self) -> int:
        return len(self._indexes)

    def take(self, most: int) -> range:
        """The lowest run, cut to `most`."""
        first, count = self._indexes[0], 1
        while count < min(most, len(self._indexes)) and self._indexes[count] == first + count:
            count += 1
        del self._indexes[:count]
        return range(first, first + count)

    def give_back(self, indexes: range) -> None:
        for index in indexes:
            insort(self._indexes, index)


@dataclass(eq=False)
class Part:
    splitter: "Splitter"
    indexes: range
    most: int
    """The most choices that it may take."""


class Splitter:
    """Only one part waits for a backend at a time. When it is bound, it takes its choices and the next starts."""

    def __init__(self, call: Call, call_next: CallNext, tasks: TaskGroup) -> None:
        self.count = call.choices
        self.merger = Merger(chat=call.route.operation is CHAT)
        self.first_reply: Reply | None = None
        self.pinned: Backend | None = None
        """Where all the parts of a ballot go, since a ballot speaks for one backend."""
        self.parts = 0
        self._call = call
        self._call_next = call_next
        self._tasks = tasks
        self._unassigned = Unassigned(self.count)
        self._unbound: Part | None = None
        self._started = False
        self._missing = self.count
        self._one_at_a_time = False
        # Small, so that a slow client holds back the backends and does not fill memory.
        self._results: asyncio.Queue[list[Event] | Exception | None] = asyncio.Queue(16)

    def start_next(self) -> None:
        if self._unassigned and self._unbound is None:
            most = 1 if self._one_at_a_time else len(self._unassigned)
            self._unbound = Part(self, self._unassigned.take(1), most)
            self.parts += 1
            self._tasks.start_soon(self._run, self._unbound)

    def assign(self, part: Part, call: Call, lease: Lease) -> Call:
        """Gives a part as many choices as its lease has slots. A retry may get fewer, or more."""
        self._unassigned.give_back(part.indexes)
        part.indexes = self._unassigned.take(lease.slots)
        self._started = True
        if self._call.claim.group is not None:
            self.pinned = lease.backend
        if self._unbound is part:
            self._unbound = None
        self.start_next()
        fields: dict[str, Any] = {"n": len(part.indexes)} if len(part.indexes) > 1 else {}  # Some refuse any `n`.
        if type(seed := call.get("seed")) is int and seed != _LLAMA_RANDOM_SEED:
            fields["seed"] = _seed(seed, part.indexes)
        kind = lease.backend.server_kind
        if not call.stream and len(part.indexes) > 1 and not kind.plain_usage_covers_all_choices:
            fields |= STREAMED
        return call.without("n", "n_cmpl").with_fields(**fields)

    async def results(self) -> AsyncIterator[list[Event]]:
        """Merged events, until every choice is in. A part's final failure is raised here."""
        while (item := await self._results.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    async def _run(self, part: Part) -> None:
        call = self._call.with_notes(fanout=part).with_claim(slots=part.most, divisible=True)
        answering = False
        try:
            async with self._call_next(call.with_claim(started=True, group=None) if self._started else call) as reply:
                if self._unbound is part:  # A plugin further in answered, with no backend.
                    self._unbound = None
                self.first_reply, answering = self.first_reply or reply, True
                made, reported = await self._collect(reply, part.indexes)
            self.merger.add_usage(reply.attempt.usage if reply.attempt else Usage(), reported)
        except Exception as error:
            if answering or len(part.indexes) == 1 or not _refuses_several(error):
                return await self._results.put(error)
            made, self._one_at_a_time = 0, True
        self._missing -= made
        self._one_at_a_time |= made < len(part.indexes)
        self._unassigned.give_back(part.indexes[made:])
        self.start_next()
        if not self._missing:
            await self._results.put(None)

    async def _collect(self, reply: Reply, indexes: range) -> tuple[int, object]:
        """Returns how many choices the part made, and the usage that it reported."""
        completion = Event(b"", reply.body).json() or {} if reply.stream is None else {}
        reported = completion.get("usage")
        if not self._call.stream:
            made = self.merger.add_completion(completion, indexes)
        else:
            seen: set[int] = set()
            whole = reply if reply.stream is not None else reply.with_events(completion_events(completion))
            async for event in whole.events():
                if chunk := event.json():
                    reported = chunk.get("usage") or reported
                    seen.update(choice.get("index", 0) for choice in choices_of(chunk))
                    if events := self.merger.add_chunk(chunk, indexes):
                        await self._results.put(events)
            made = len(seen.intersection(range(len(indexes))))
        if not made:
            raise GatewayError(502, "A backend's answer has no choices.", code="backend_server")
        return made, reported


def _seed(seed: int, indexes: range) -> int:
    """That of the first choice. The server adds to it for the others, and all must stay within what it takes."""
    limit = next((top for top in (2**31, 2**32 - 1, 2**63) if seed < top), None)
    moved = seed + indexes[0]
    if limit is not None and moved + len(indexes) > limit:
        moved = indexes[0]
    return 2**30 if moved == _LLAMA_RANDOM_SEED else moved


def _refuses_several(error: Exception) -> bool:
    """Hosted APIs cap `n` in their own ways. If the cause was another, a part of one meets it again."""
    return isinstance(error, BackendError) and error.failure is Failure.REJECTED and error.status in (400, 422)
