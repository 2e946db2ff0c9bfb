"""Spreads a call for `n` choices over the whole pool."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llmgate import Backend, Call, CallNext, Reply, Replying, Stage, fan_out, hookimpl
from llmgate.builtin.fanout.spread import Part, Spread
from llmgate.protocol import OPENAI, SSE, Event, assemble_completion


class Fanout:
    """Splits `n` by what each backend can take, and merges the answers."""

    stage = Stage.FANOUT

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        if call.claim.slots <= 1 or call.route.dialect is not OPENAI or not _divisible(call):
            return call_next(call)
        return self._spread(call, call_next)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        part: Part | None = call.notes.get("fanout")
        if part is None:
            return backends
        # A ballot's first part picks its home, and may pick again only while no other part can be served there.
        if (home := part.spread.home) and (call.claim.group is None or (part.spread.parts > 1 and home.live)):
            backends = [backend for backend in backends if backend is home]
        own = [backend for backend in backends if backend.overflow_after is None]
        share = math.ceil(part.spread.count / (1 if call.claim.group else len(own) or 1))
        ignores_n = any(backend.kind == "ollama" for backend in backends)
        call.claim.slots = 1 if ignores_n else min(part.most, share)
        return backends

    @hookimpl
    def attempt(self, call: Call, call_next: CallNext) -> Replying:
        part: Part | None = call.notes.get("fanout")
        if part is None or call.lease is None:
            return call_next(call)
        assigned = part.spread.assign(part, call, call.lease)
        return _read_whole(assigned, call_next) if assigned.stream and not call.stream else call_next(assigned)

    @asynccontextmanager
    async def _spread(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        async with fan_out() as tasks:
            spread = Spread(call, call_next, tasks)
            spread.launch()
            news = spread.news()
            first: list[Event] = await anext(news, [])  # A failure before any answer keeps its own status.
            assert spread.first_reply is not None
            reply = Reply(headers=spread.first_reply.headers, backend=spread.first_reply.backend)
            if call.stream:
                yield reply.with_events(_events(call, spread, first, news)).with_headers({"content-type": SSE})
            else:
                yield reply.with_json(spread.merger.completion())


@asynccontextmanager
async def _read_whole(call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
    """Inside the attempt, so that a part which streams only for our sake can be retried however late it fails."""
    async with call_next(call) as reply:
        events = [event async for event in reply.events()]
        yield reply.with_json(assemble_completion(events)) if events else reply


async def _events(
    call: Call, spread: Spread, first: list[Event], news: AsyncIterator[list[Event]]
) -> AsyncIterator[Event]:
    for event in first:
        yield event
    async for events in news:
        for event in events:
            yield event
    for event in spread.merger.closing_events(include_usage=call.wants_usage):
        yield event


def _divisible(call: Call) -> bool:
    """Not where `n` counts for each of several prompts, or picks the best of more."""
    return call.choices > 1 and call.prompts == 1 and not call.get("best_of")
