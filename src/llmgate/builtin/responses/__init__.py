"""Holds responses for the backends that do not store them, so that `previous_response_id` works on every one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager

from llmgate import (
    BackendError,
    Call,
    CallNext,
    Count,
    Failure,
    Gateway,
    GatewayError,
    LocalMemos,
    ModelRoute,
    Reply,
    Replying,
    Seconds,
    Stage,
    checked,
    hookimpl,
    invalid,
)
from llmgate.builtin.responses import operations
from llmgate.builtin.responses.background import Job
from llmgate.builtin.responses.history import PREVIOUS, Turn, with_history
from llmgate.builtin.responses.store import Store
from llmgate.protocol import RESPONSE, RESPONSES, Event, Json

_STORED_AT = ModelRoute("/v1/responses/*", "stored", RESPONSES, body="any", needs_model=False, gated=False)
_ENDS = ("response.completed", "response.incomplete")
_MIB = 1024 * 1024
_BEAT_SECONDS = 10


class Responses:
    """Stores each caller's responses, replays them as history, and runs `background` ones."""

    stage = Stage.GUARD.before  # So that it stores what the client saw, and the guards see the whole history.

    @checked
    def __init__(
        self,
        keep_seconds: Seconds = 3600,
        memory_bytes: Count = 256 * _MIB,
        shared: bool = False,
        background_calls: Count = 64,
    ) -> None:
        self._keep_seconds, self._shared, self._background_calls = keep_seconds, shared, background_calls
        self._memory_bytes = memory_bytes
        self._memos = LocalMemos(most_bytes=memory_bytes)
        self._jobs: dict[str, Job] = {}

    @hookimpl
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for task in (tasks := [job.task for job in self._jobs.values()]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @hookimpl
    def endpoints(self) -> list[ModelRoute]:
        return [_STORED_AT]

    @hookimpl
    def rewrite(self, call: Call) -> Call | Awaitable[Call]:
        return self._with_history(call) if call.route.dialect is RESPONSES and call.route.needs_model else call

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        if not call.route.gated:
            return self._about_one(call, call_next) if "/responses/" in call.path else call_next(call)
        if call.route.operation is not RESPONSE or (turn := call.notes.get("responses")) is None:
            return call_next(call)
        return (
            self._in_background(call, call_next, turn)
            if turn.sent.get("background") is True
            else self._held(call, call_next, turn)
        )

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        if gateway.shares_state and not self._shared:
            return ["each worker holds its own responses. With several, set `shared = true` to keep them in Redis."]
        return []

    async def _with_history(self, call: Call) -> Call:
        call, turn = await with_history(call, self._store(call))
        return call.with_notes(responses=turn)

    @asynccontextmanager
    async def _held(self, call: Call, call_next: CallNext, turn: Turn) -> AsyncIterator[Reply]:
        previous = turn.sent.get(PREVIOUS)
        wanted = call.get("store") is not False and turn.whole is not None and self._fits(turn)

        async def shown(response: Json, reply: Reply, *, ended: bool) -> bool:
            """Returns whether it changed the response."""
            stored_there = reply.backend and reply.backend.server_kind.stores_responses and response.get("store", True)
            changes = {PREVIOUS: previous} if previous and response.get(PREVIOUS) != previous else {}
            if wanted and not stored_there and "id" in response:
                changes |= {"store": True} if response.get("store") is False else {}
                if ended:
                    await self._store(call).put(response | changes, turn.items())
            response |= changes
            return bool(changes)

        async def events(reply: Reply) -> AsyncIterator[Event]:
            async for event in reply.events():
                data = event.json() or {} if b'"response"' in event.raw else {}
                is_response = isinstance(data.get("response"), dict)
                changed = is_response and await shown(data["response"], reply, ended=data.get("type") in _ENDS)
                yield event.with_data(data) if changed else event

        async with call_next(call) as reply:
            if not (wanted or previous):
                yield reply
            elif reply.stream is not None:
                yield reply.with_events(events(reply))
            else:
                response = Event(b"", reply.body).json() or {}
                yield reply.with_json(response) if await shown(response, reply, ended=True) else reply

    @asynccontextmanager
    async def _in_background(self, call: Call, call_next: CallNext, turn: Turn) -> AsyncIterator[Reply]:
        backends = [backend for backend in call.gateway.pool if backend.serves(call.model)]
        async with AsyncExitStack() as stack:
            reply = None
            if (
                backends
                and call.claim.copies == 1
                and all(backend.server_kind.stores_responses for backend in backends)
            ):
                try:
                    reply = await stack.enter_async_context(self._held(call, call_next, turn))
                except GatewayError as error:
                    if error.param != "background":  # As when the call has to be translated.
                        raise
            yield reply or await self._start(call, turn)

    async def _start(self, call: Call, turn: Turn) -> Reply:
        if call.get("store") is False or not self._fits(turn):
            raise invalid("A `background` response has to be stored, and this one may not be or is too large.", "store")
        own = [job.size for job in self._jobs.values() if job.caller == call.caller.name]
        if len(own) >= self._background_calls or sum(own) > self._memory_bytes // 4:
            message = f"This caller has {len(own)} background responses running (background_calls, memory_bytes)."
            raise GatewayError(429, message, code="rate_limit_exceeded")
        job = Job(call, turn, self._store(call))
        self._jobs[job.id] = job
        job.task.add_done_callback(lambda task: self._jobs.pop(job.id))
        call.record.notes["background"] = job.id
        await job.accepted()
        if not call.stream:
            return Reply.of_json(job.response)
        call.client.keep_alive(_BEAT_SECONDS, lambda: Event.comment("keep-alive").raw)
        return Reply.of_events(job.events())

    @asynccontextmanager
    async def _about_one(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        path, store = operations.PATH.fullmatch(call.path), self._store(call)
        if path and (stored := await store.get(path["id"])):
            yield await operations.answer(
                call, path["action"] or "", path["id"], stored, store, self._jobs.get(path["id"])
            )
            return
        if call.route.name == _STORED_AT.name:  # Only the operator's `passthrough` opens a backend to any id or path.
            if path is None:
                raise GatewayError(404, f"There is no route {call.path[:200]!r}.", code="route_not_found")
            if "followups" not in call.gateway.providers("handle"):
                raise operations.not_found(path["id"])
            call = call.with_notes(known_objects_only=True)
        try:
            async with call_next(call) as reply:  # A backend may have stored it. `followups` knows which, and for whom.
                yield reply
        except BackendError as error:
            if path and error.failure in (Failure.NO_ROUTE, Failure.MISCONFIGURED):
                raise operations.not_found(path["id"]) from None
            raise

    def _fits(self, turn: Turn) -> bool:
        """One response must not push out all the others."""
        return len((turn.whole or turn.sent).raw) <= self._memory_bytes // 4

    def _store(self, call: Call) -> Store:
        return Store(call, call.gateway.stores.memos if self._shared else self._memos, self._keep_seconds)
