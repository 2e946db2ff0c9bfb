"""A stored object lives on one backend, and all callers reach that with the same key."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

from llmgate import (
    Backend,
    Call,
    CallNext,
    Gateway,
    GatewayError,
    NoBackendError,
    Reply,
    Replying,
    Seconds,
    Stage,
    checked,
    hookimpl,
    invalid,
)
from llmgate.builtin.followups import references
from llmgate.builtin.followups.references import Path, Reference
from llmgate.protocol import Event

_LONGEST_ID = 500
_MOST_REFERENCES = 10_000
_SEND_IT_ALL = "Send the whole conversation in `input`"
_PREVIOUS, _URL = "previous_response_id", "the URL"


class Followups:
    """Sends a call that names a stored object to the backend that holds it, and only for the caller that made it."""

    stage = Stage.RESUME.before

    @checked
    def __init__(self, keep_seconds: Seconds = 30 * 86400, shared: Sequence[str] = ()) -> None:
        self._keep_seconds = keep_seconds
        self._shared = shared
        self._hosted: set[Backend] = set()

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        def changed(backend: Backend) -> None:
            (self._hosted.add if backend in gateway.pool and backend.server_kind.hosted else self._hosted.discard)(
                backend
            )

        self._hosted = {backend for backend in gateway.pool if backend.server_kind.hosted}
        unwatch = gateway.pool.watch(changed)
        try:
            yield
        finally:
            unwatch()

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        path = None if call.route.gated else references.stored_at(call)
        stores = path is not None or call.route.dialect.previous_id_field is not None
        named = list(references.of_history(call)) if stores else []
        if self._hosted:
            named += references.of_files(call)
        if path is not None and path.id is not None:
            named.append(Reference(_URL, path.id))
        return self._respond(call, call_next, named, path, stores) if stores or named else call_next(call)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        holder = call.notes.get("followups")
        return backends if holder is None else [backend for backend in backends if backend.key == holder]

    @asynccontextmanager
    async def _respond(
        self, call: Call, call_next: CallNext, named: list[Reference], path: Path | None, stores: bool
    ) -> AsyncIterator[Reply]:
        if len(named) > _MOST_REFERENCES:
            raise invalid(f"The body names more than {_MOST_REFERENCES} stored objects.", code="limit_exceeded")
        field = ""
        for reference in named:
            if (holder := await self._holder(call, reference)) and not field:
                call, field = call.with_notes(followups=holder), reference.field
        async with _from_its_holder(call, field, call_next) as reply:
            if reply.backend is None or not stores or call.get("store") is False:
                yield reply
            elif reply.stream is not None:
                yield reply.with_events(self._watched(call, reply.backend, reply))
            elif path is not None and path.id is None and call.method == "GET":
                yield await self._only_own(call, reply)
            else:
                await self._remember(call, reply.backend, references.made_by(Event(b"", reply.body).json() or {}))
                yield reply

    async def _holder(self, call: Call, reference: Reference) -> str | None:
        """Another caller's object gets the same answer as one that does not exist."""
        field, name = reference
        if not isinstance(name, str) or len(name) > _LONGEST_ID:
            raise invalid(f"An id in `{field}` must be a string of at most {_LONGEST_ID} characters.", field)
        holder = (await call.gateway.stores.memos.get(_key(call, name)) or b"").decode()
        if any(backend.key == holder for backend in call.gateway.pool):
            return holder
        if not holder and call.gateway.stores.unavailable():
            raise GatewayError(
                503, f"The store that knows where {name!r} is cannot be reached.", code="store_unavailable"
            )
        if not holder and self._open_to_all(call, name):
            return None  # The backend may be asked.
        if field == _PREVIOUS:
            message = f"Previous response with id {name!r} not found. {_SEND_IT_ALL}."
            raise invalid(message, field, code="previous_response_not_found")
        message = (
            f"No object with id {name!r} was found. A caller can use only those that it made through this gateway."
        )
        raise GatewayError(404, message, code="object_not_found", param=None if field == _URL else field)

    def _open_to_all(self, call: Call, name: str) -> bool:
        return not call.gateway.providers("authenticate") or any(fnmatchcase(name, glob) for glob in self._shared)

    async def _only_own(self, call: Call, reply: Reply) -> Reply:
        page, own = Event(b"", reply.body).json() or {}, []
        for item in page.get("data") or ():
            name = str(item.get("id"))
            if self._open_to_all(call, name) or await call.gateway.stores.memos.get(_key(call, name)):
                own.append(item)
        if len(own) == len(page.get("data") or ()):
            return reply
        ends = {"first_id": own[0]["id"] if own else "", "last_id": own[-1]["id"] if own else ""}
        return reply.with_json(page | {"data": own} | {name: ends[name] for name in ends if name in page})

    async def _watched(self, call: Call, backend: Backend, reply: Reply) -> AsyncIterator[Event]:
        known: set[str] = set()
        async for event in reply.events():
            if event.data and b'"id"' in event.data and (new := set(references.made_by(event.json() or {})) - known):
                known |= new
                await self._remember(call, backend, new)
            yield event

    async def _remember(self, call: Call, backend: Backend, names: Iterable[str]) -> None:
        memos, holder = call.gateway.stores.memos, backend.key.encode()
        # Together, so that a shared store needs one round trip.
        await asyncio.gather(*(memos.put(_key(call, name), holder, self._keep_seconds) for name in names))


@asynccontextmanager
async def _from_its_holder(call: Call, field: str, call_next: CallNext) -> AsyncIterator[Reply]:
    try:
        async with call_next(call) as reply:
            yield reply
    except NoBackendError:
        holder = next((backend for backend in call.gateway.pool if backend.key == call.notes.get("followups")), None)
        if holder is None or not holder.live or not call.model or holder.serves(call.model):
            raise
        message = f"`{field}` names an object whose server lacks {call.requested_model!r}. {_SEND_IT_ALL}."
        raise invalid(message, field) from None  # Trying again would not help.


def _key(call: Call, name: str) -> str:
    return f"followups/{json.dumps([call.caller.name, name[:_LONGEST_ID]])}"
