"""A stored object lives on one backend, and all callers reach that with the same key."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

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
    matches,
)
from llmgate.builtin.followups import references
from llmgate.builtin.followups.references import Reference
from llmgate.protocol import Event

_LONGEST_ID = 500
_MOST_REFERENCES = 10_000
_MOST_PAGES = 100
_SEND_IT_ALL = "Send the whole conversation in `input`"
_PREVIOUS, _URL = "previous_response_id", "the URL"


class Followups:
    """Sends a call that names a stored object to the backend that holds it, and only for the caller that made it."""

    stage = Stage.RESUME.before

    @checked
    def __init__(self, keep_seconds: Seconds = 30 * 86400, shared: Mapping[str, str] | None = None) -> None:
        self._keep_seconds = keep_seconds
        self._shared = shared or {}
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
            stores = stores or references.may_make(call)
        if path is not None and path.id is None and call.method == "GET":
            return self._list(call, call_next)
        if path is not None and path.id is not None:
            named.append(Reference(_URL, path.id))
            stores = not call.path.lower().endswith("/content")  # A file may hold any id that its maker wrote.
        return self._respond(call, call_next, named, stores) if stores or named else call_next(call)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        holder = call.notes.get("followups")
        return backends if holder is None else [backend for backend in backends if backend.key == holder]

    @asynccontextmanager
    async def _respond(
        self, call: Call, call_next: CallNext, named: list[Reference], stores: bool
    ) -> AsyncIterator[Reply]:
        if len(named) > _MOST_REFERENCES:
            raise invalid(f"The body names more than {_MOST_REFERENCES} stored objects.", code="limit_exceeded")
        field = ""
        for reference in named:
            if (holder := await self._holder(call, reference)) and not field:
                call, field = call.with_notes(followups=holder), reference.field
        async with _from_its_holder(call, field, call_next) as reply:
            stored = call.get("store") is not False
            if reply.backend is None or not stores or not (stored or reply.backend in self._hosted):
                yield reply
            elif reply.stream is not None:
                yield reply.with_events(self._watched(call, reply.backend, reply, stored))
            else:
                made = references.made_by(Event(b"", reply.body).json(), stored=stored)
                await self._remember(call, reply.backend, made)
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
        if not (holder or call.gateway.providers("authenticate") or "known_objects_only" in call.notes):
            return None  # The backend may be asked.
        if (field != _URL or call.method == "GET" or call.caller.admin) and (sharer := self._sharer(call, name)):
            return sharer.key
        if field == _PREVIOUS:
            message = f"Previous response with id {name!r} not found. {_SEND_IT_ALL}."
            raise invalid(message, field, code="previous_response_not_found")
        message = (
            f"No object with id {name!r} was found. A caller can use only those that it made through this gateway."
        )
        raise GatewayError(404, message, code="object_not_found", param=None if field == _URL else field)

    def _sharer(self, call: Call, name: str) -> Backend | None:
        holders = (backend for glob, backend in self._shared.items() if matches(glob, name))
        return call.gateway.pool.get(next(holders, ""))

    async def _may_see(self, call: Call, name: str) -> bool:
        if self._sharer(call, name) or not call.gateway.providers("authenticate"):
            return True
        return await call.gateway.stores.memos.get(_key(call, name)) is not None

    @asynccontextmanager
    async def _list(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        """Clients stop at an empty page, so pages that have only others' objects are skipped."""
        for _ in range(_MOST_PAGES):
            async with call_next(call) as reply:
                page = Event(b"", reply.body).json() or {}
            listed = page.get("data") or []
            own = [item for item in listed if await self._may_see(call, str(item.get("id")))]
            if own or not (listed and page.get("has_more") and reply.backend):
                break
            after = "after_id" if "anthropic-version" in call.headers else "after"
            call = call.with_query(**{after: str(listed[-1].get("id"))}).with_notes(followups=reply.backend.key)
        else:
            raise invalid(f"None of the next {_MOST_PAGES} pages has an object of this caller's. Raise `limit`.")
        ends = {"first_id": own[0]["id"] if own else "", "last_id": own[-1]["id"] if own else ""}
        filtered = page | {"data": own} | {name: ends[name] for name in ends if name in page}
        yield reply if own == listed else reply.with_json(filtered)

    async def _watched(self, call: Call, backend: Backend, reply: Reply, stored: bool) -> AsyncIterator[Event]:
        known: set[str] = set()
        async for event in reply.events():
            if b'id"' in event.raw and (new := set(references.made_by(event.json(), stored=stored)) - known):
                known |= new
                await self._remember(call, backend, new)
            yield event

    async def _remember(self, call: Call, backend: Backend, names: Iterable[str]) -> None:
        memos, holder = call.gateway.stores.memos, backend.key.encode()
        own = [name for name in names if not self._sharer(call, name)]
        # Together, so that a shared store needs one round trip.
        await asyncio.gather(*(memos.put(_key(call, name), holder, self._keep_seconds) for name in own))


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
