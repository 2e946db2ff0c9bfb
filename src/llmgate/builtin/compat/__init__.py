"""Repairs the known differences between servers, so that a client sees one API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    Failure,
    Reply,
    Replying,
    ServerKind,
    Stage,
    checked,
    hookimpl,
)
from llmgate.builtin.compat.chat import ChatRepair, with_tool_choice_met
from llmgate.builtin.compat.responses import ResponsesRepair
from llmgate.protocol import ANTHROPIC, CHAT, OPENAI, RESPONSE, RESPONSES, Event

AnswerRepair = ChatRepair | ResponsesRepair


class Repair:
    """Repairs only what a server's kind is known to get wrong, and only where a client would otherwise fail."""

    stage = Stage.FAILOVER.after  # Innermost, so that every other plugin sees repaired answers too.

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        kind, route = backend.server_kind, call.route
        if route.dialect is OPENAI:
            if kind.refuses_unused_stream_options:
                call = _without_unused_stream_options(call)
            if "tools" not in call.body:
                return call_next(call)
            call = with_tool_choice_met(call, kind.ignored_tool_choices)
            return call_next(call) if kind.streams_tool_calls_well else _repaired(call, call_next, ChatRepair(None))
        repair = _response_repair(call, kind) if route.operation is RESPONSE else None
        if repair or (route.dialect in (ANTHROPIC, RESPONSES) and not kind.writes_errors_in_dialect):
            return _repaired(call, call_next, repair)
        return call_next(call)


class Compat:
    """Makes those repairs on every server, and a few more that no client needs."""

    stage = Stage.FAILOVER.after

    @checked
    def __init__(self, reasoning_field: Literal["reasoning", "reasoning_content"] | None = None) -> None:
        self._reasoning_field = reasoning_field

    @hookimpl
    def attempt(self, call: Call, call_next: CallNext) -> Replying:
        repair: AnswerRepair | None = None
        if call.route.operation is RESPONSE:
            repair = ResponsesRepair(call.requested_model)
        elif call.route.operation is CHAT:
            repair = ChatRepair(self._reasoning_field)
        call = _without_unused_stream_options(call) if call.route.dialect is OPENAI else call
        return _repaired(call, call_next, repair, every_error=True)


def _response_repair(call: Call, kind: ServerKind) -> ResponsesRepair | None:
    lengthens = not kind.writes_unique_ids and call.get("store") is not False
    cap = None if kind.marks_cut_responses else call.max_tokens
    needed = lengthens or cap or not kind.writes_whole_responses
    return ResponsesRepair(call.requested_model, lengthens, cap) if needed else None


def _without_unused_stream_options(call: Call) -> Call:
    return call if call.stream else call.without("stream_options")


@asynccontextmanager
async def _repaired(
    call: Call, call_next: CallNext, repair: AnswerRepair | None, *, every_error: bool = False
) -> AsyncIterator[Reply]:
    try:
        async with call_next(call) as reply:
            if repair is None:
                yield reply
            elif reply.stream is not None:
                yield reply.converted(lambda events: [_event(event, repair) for event in events])
            else:
                answer = Event(b"", reply.body).json()
                yield reply.with_json(answer) if answer is not None and repair.repair_answer(answer) else reply
    except BackendError as error:
        if error.failure is Failure.OVERFLOW:  # Agents compact only if they recognise it.
            error.message = call.route.dialect.overflow_message(error.message)
        if every_error or error.failure is Failure.OVERFLOW:
            error.body = None  # The gateway then spells it, in the route's own dialect.
        raise


def _event(event: Event, repair: AnswerRepair) -> Event:
    data = event.json()
    if data is None or not repair.repair_event(data):
        return event
    # An event's name is its type, which may have changed.
    return Event.sse(data, data.get("type", event.name)) if event.name else event.with_data(data)
