"""Keeps a silent call alive through the idle timeouts between the gateway and the client."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from msgspec import Struct, to_builtins

from llmgate import Call, CallNext, Reply, Replying, Seconds, Stage, checked, hookimpl, matches
from llmgate.protocol import Beats, Event

_PAD = Beats(b" ")
_ALIAS_SECONDS = 30 * 86400


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one model pattern sets differently."""

    interval: Seconds | None = None
    text: str | None = None
    immediate: bool | None = None
    pad_json: bool | None = None


class _Settings:
    def __init__(self, interval: float, text: str, immediate: bool, pad_json: bool) -> None:
        self.interval, self.immediate, self.pad_json = interval, immediate, pad_json
        self.comment = Event.comment(text).raw


class Heartbeat:
    """Sends the status and a beat after each stretch of silence."""

    stage = Stage.HEARTBEAT

    @checked
    def __init__(
        self,
        interval: Seconds = 10,
        text: str = "keep-alive",
        immediate: bool = False,
        pad_json: bool = False,
        models: Mapping[str, Options] | None = None,
    ) -> None:
        usual = partial(_Settings, interval=interval, text=text, immediate=immediate, pad_json=pad_json)
        self._usual = usual()
        self._by_pattern = {pattern: usual(**to_builtins(own)) for pattern, own in (models or {}).items()}

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        settings, route, beats = self._settings(call) if self._by_pattern else self._usual, call.requested_route, None
        if (call.stream or settings.pad_json) and route.gated and route.operation.beats:
            model = call.requested_model
            beats = route.dialect.beats(route.operation, model, settings.comment) if call.stream else _PAD
            number = beats.number if beats.edits_events else None
            call.client.keep_alive(settings.interval, beats.beat, immediate=settings.immediate, number=number)
        if route.dialect.previous_id_field or (beats and beats.edits_events):
            return _with_aliases(call, call_next, beats)
        return call_next(call)

    def _settings(self, call: Call) -> _Settings:
        for pattern, settings in self._by_pattern.items():
            if matches(pattern, call.requested_model, call.model):
                return settings
        return self._usual


@asynccontextmanager
async def _with_aliases(call: Call, call_next: CallNext, beats: Beats | None) -> AsyncIterator[Reply]:
    """An answer that a beat announced before the backend had named it goes by an id of ours."""
    field = call.requested_route.dialect.previous_id_field or ""
    previous = call.get(field)
    if isinstance(previous, str) and (real := await call.gateway.stores.memos.get(_alias_key(call, previous[:200]))):
        call = call.with_fields(**{field: real.decode()})
    async with call_next(call) as reply:
        if beats is None or not beats.edits_events:
            yield reply
        elif reply.stream is None and call.client.started and reply.status < 400:
            events = call.requested_route.dialect.as_events(Event(b"", reply.body).json() or {})
            yield reply.with_events(_edited(call, beats, reply.with_events(events))) if events else reply
        else:
            yield reply if reply.stream is None else reply.with_events(_edited(call, beats, reply))


async def _edited(call: Call, beats: Beats, reply: Reply) -> AsyncIterator[Event]:
    stored = None
    async for event in reply.events():
        edited = beats.edit(event)
        if beats.alias is not None and beats.alias != stored:
            ours, theirs = stored = beats.alias
            await call.gateway.stores.memos.put(_alias_key(call, ours), theirs.encode(), _ALIAS_SECONDS)
        if edited is not None:
            yield edited


def _alias_key(call: Call, ours: str) -> str:
    return f"heartbeat/{json.dumps([call.caller.name, ours])}"
