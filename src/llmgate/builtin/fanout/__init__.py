"""Spreads a call for `n` choices over the whole pool."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llmgate import Backend, Call, CallNext, Reply, Replying, Stage, fan_out, hookimpl, without_overflow
from llmgate.builtin.fanout.parts import STREAMED, Part, Splitter
from llmgate.protocol import OPENAI, SSE, Event, assemble_completion, usage_object


class Fanout:
    """Splits `n` by what each backend can take, and merges the answers."""

    stage = Stage.FANOUT

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        if call.claim.slots <= 1 or call.route.dialect is not OPENAI or not _divisible(call):
            return call_next(call)
        return self._split(call, call_next)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        part: Part | None = call.notes.get("fanout")
        if part is None:
            return backends
        # A ballot's first part picks its backend. It moves only if that is gone, or no other part can be served there.
        pinned = part.splitter.pinned
        if (
            pinned
            and pinned.live
            and pinned in call.gateway.pool
            and (call.claim.group is None or part.splitter.parts > 1)
        ):
            backends = [backend for backend in backends if backend is pinned]
        share = math.ceil(part.splitter.count / (1 if call.claim.group else len(without_overflow(backends)) or 1))
        ignores_n = any("n" in backend.server_kind.ignored_fields for backend in backends)
        call.claim.slots = 1 if ignores_n else min(part.most, share)
        return backends

    @hookimpl
    def attempt(self, call: Call, call_next: CallNext) -> Replying:
        part: Part | None = call.notes.get("fanout")
        if call.lease is None or part is None:
            return _counted(call, call_next) if call.claim.slots > 1 and _counts_only_one(call) else call_next(call)
        assigned = part.splitter.assign(part, call, call.lease)
        return _read_whole(assigned, call_next) if assigned.stream and not call.stream else call_next(assigned)

    @asynccontextmanager
    async def _split(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        async with fan_out() as tasks:
            splitter = Splitter(call, call_next, tasks)
            splitter.start_next()
            results = splitter.results()
            first: list[Event] = await anext(results, [])  # A failure before any answer keeps its own status.
            assert splitter.first_reply is not None
            reply = Reply(headers=splitter.first_reply.headers, backend=splitter.first_reply.backend)
            if call.stream:
                yield reply.with_events(_events(call, splitter, first, results)).with_headers({"content-type": SSE})
            else:
                yield reply.with_json(splitter.merger.completion())


@asynccontextmanager
async def _read_whole(call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
    """Inside the attempt, so that a part which streams only for our sake can be retried however late it fails."""
    async with call_next(call) as reply:
        events = [event async for event in reply.events()]
        yield reply.with_json(assemble_completion(events)) if events else reply


def _counts_only_one(call: Call) -> bool:
    """llama.cpp's plain answer to several prompts reports the usage of the first alone."""
    plain = call.metered and not call.stream and call.route.dialect is OPENAI
    return plain and call.lease is not None and not call.lease.backend.server_kind.plain_usage_covers_all_choices


@asynccontextmanager
async def _counted(call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
    async with _read_whole(call.with_fields(**STREAMED), call_next) as reply:
        pass  # Its usage is known once the attempt has ended.
    yield reply.with_json(reply.json() | {"usage": usage_object(reply.attempt.usage)}) if reply.attempt else reply


async def _events(
    call: Call, splitter: Splitter, first: list[Event], results: AsyncIterator[list[Event]]
) -> AsyncIterator[Event]:
    for event in first:
        yield event
    async for events in results:
        for event in events:
            yield event
    for event in splitter.merger.closing_events(include_usage=call.wants_usage):
        yield event


def _divisible(call: Call) -> bool:
    """Not where `n` counts for each of several prompts, or picks the best of more."""
    return call.choices > 1 and call.prompts == 1 and not call.get("best_of")
