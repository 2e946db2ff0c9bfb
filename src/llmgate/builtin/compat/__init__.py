"""Mends the known differences between servers, so that a client sees one API."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from llmgate import Backend, BackendError, Call, CallNext, Failure, Reply, Stage, checked, hookimpl
from llmgate.builtin.compat.chat import ChatMender
from llmgate.builtin.compat.requests import suited
from llmgate.builtin.compat.responses import ResponsesMender
from llmgate.protocol import ANTHROPIC, RESPONSES, Event


class Compat:
    """Mends requests that a server would misread, and answers and errors that a client would."""

    stage = Stage.FAILOVER  # Innermost, so that every other plugin sees mended answers too.

    @checked
    def __init__(self, reasoning_field: Literal["reasoning", "reasoning_content"] | None = None) -> None:
        self._reasoning_field = reasoning_field

    @hookimpl
    @asynccontextmanager
    async def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> AsyncIterator[Reply]:
        try:
            async with call_next(suited(call, backend)) as reply:
                yield self._mended(call, reply)
        except BackendError as error:
            error.body = None  # The gateway then spells it, in the route's own dialect.
            if error.failure is Failure.OVERFLOW and call.route.dialect is ANTHROPIC:
                error.message = f"prompt is too long. {error.message}"  # Anthropic's words, which clients look for.
            raise

    def _mended(self, call: Call, reply: Reply) -> Reply:
        mender: ChatMender | ResponsesMender
        if call.route.dialect is RESPONSES:
            mender = ResponsesMender(call.requested_model)
        elif call.route.name == "chat":
            mender = ChatMender(self._reasoning_field)
        else:
            return reply
        if reply.stream is not None:
            return reply.with_events(_events(reply, mender))
        answer = Event(b"", reply.body).json()
        return reply.with_json(answer) if answer is not None and mender.mend_whole(answer) else reply


async def _events(reply: Reply, mender: ChatMender | ResponsesMender) -> AsyncIterator[Event]:
    async for event in reply.events():
        data = event.json()
        yield event.with_data(data) if data is not None and mender.mend_event(data) else event
