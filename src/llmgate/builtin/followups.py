"""A stored response lives on one backend, and all callers reach that with the same key."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from llmgate import (
    Backend,
    Call,
    CallNext,
    NoBackendError,
    Reply,
    Replying,
    Seconds,
    Stage,
    checked,
    hookimpl,
    invalid,
)
from llmgate.protocol import Event

_LONGEST_ID = 500
_SEND_IT_ALL = "Send the whole conversation in `input`"


class Followups:
    """Sends a `previous_response_id` to the backend that holds it, and only for the caller that made it."""

    stage = Stage.RESUME.before

    @checked
    def __init__(self, keep_seconds: Seconds = 30 * 86400) -> None:
        self._keep_seconds = keep_seconds

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        return self._respond(call, call_next) if call.route.dialect.previous_id_field else call_next(call)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        holder = call.notes.get("followups")
        return backends if holder is None else [backend for backend in backends if backend.key == holder]

    @asynccontextmanager
    async def _respond(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        field = call.route.dialect.previous_id_field or ""
        if (previous := call.get(field)) is not None:
            call = await _pinned(call, field, previous)
        async with _from_its_holder(call, field, call_next) as reply:
            if reply.backend is None or call.get("store") is False:
                yield reply
            elif reply.stream is None:
                await self._remember(call, reply.backend, Event(b"", reply.body).json())
                yield reply
            else:
                yield reply.with_events(self._watched(call, reply.backend, reply))

    async def _watched(self, call: Call, backend: Backend, reply: Reply) -> AsyncIterator[Event]:
        known = False
        async for event in reply.events():
            known = known or await self._remember(call, backend, event.json())
            yield event

    async def _remember(self, call: Call, backend: Backend, data: dict[str, Any] | None) -> bool:
        if (name := call.route.dialect.answer_id(data or {})) is None:
            return False
        await call.gateway.stores.memos.put(_key(call, name), backend.key.encode(), self._keep_seconds)
        return True


@asynccontextmanager
async def _from_its_holder(call: Call, field: str, call_next: CallNext) -> AsyncIterator[Reply]:
    try:
        async with call_next(call) as reply:
            yield reply
    except NoBackendError:
        holder = next((backend for backend in call.gateway.pool if backend.key == call.notes.get("followups")), None)
        if holder is None or not holder.live or holder.serves(call.model):
            raise
        message = f"`{field}` names a response whose server lacks {call.requested_model!r}. {_SEND_IT_ALL}."
        raise invalid(message, field) from None  # Trying again would not help.


async def _pinned(call: Call, field: str, previous: object) -> Call:
    if not isinstance(previous, str) or len(previous) > _LONGEST_ID:
        raise invalid(f"`{field}` must be a string of at most {_LONGEST_ID} characters.", field)
    holder = (await call.gateway.stores.memos.get(_key(call, previous)) or b"").decode()
    if any(backend.key == holder for backend in call.gateway.pool):
        return call.with_notes(followups=holder)
    if not holder and not call.gateway.providers("authenticate"):
        return call  # There is only one caller, so the backend may be asked.
    message = f"Previous response with id {previous!r} not found. {_SEND_IT_ALL}."
    raise invalid(message, field, code="previous_response_not_found")


def _key(call: Call, response_id: str) -> str:
    return f"followups/{json.dumps([call.caller.name, response_id[:_LONGEST_ID]])}"
