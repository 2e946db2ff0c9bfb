"""Repairs the known differences between servers, so that a client sees one API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from llmgate import BackendError, Call, CallNext, Failure, Reply, Stage, checked, hookimpl
from llmgate.builtin.compat.chat import ChatRepair
from llmgate.builtin.compat.responses import ResponsesRepair
from llmgate.protocol import CHAT, COMPLETION, RESPONSE, Event


class Compat:
    """Repairs requests that a server would misread, and answers and errors that a client would."""

    stage = Stage.FAILOVER.after  # Innermost, so that every other plugin sees repaired answers too.

    @checked
    def __init__(self, reasoning_field: Literal["reasoning", "reasoning_content"] | None = None) -> None:
        self._reasoning_field = reasoning_field

    @hookimpl
    @asynccontextmanager
    async def attempt(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        try:
            async with call_next(_suited(call)) as reply:
                yield self._repaired(call, reply)
        except BackendError as error:
            error.body = None  # The gateway then spells it, in the route's own dialect.
            if error.failure is Failure.OVERFLOW:
                error.message = call.requested_route.dialect.overflow_message(error.message)
            raise

    def _repaired(self, call: Call, reply: Reply) -> Reply:
        repair: ChatRepair | ResponsesRepair
        if call.route.operation is RESPONSE:
            repair = ResponsesRepair(call.requested_model)
        elif call.route.operation is CHAT:
            repair = ChatRepair(self._reasoning_field)
        else:
            return reply
        if reply.stream is not None:
            return reply.with_events(_events(reply, repair))
        answer = Event(b"", reply.body).json()
        return reply.with_json(answer) if answer is not None and repair.repair_answer(answer) else reply


def _suited(call: Call) -> Call:
    if call.route.operation in (CHAT, COMPLETION) and not call.stream:
        call = call.without("stream_options")  # vLLM refuses it.
    return call


async def _events(reply: Reply, repair: ChatRepair | ResponsesRepair) -> AsyncIterator[Event]:
    async for event in reply.events():
        data = event.json()
        yield event.with_data(data) if data is not None and repair.repair_event(data) else event
