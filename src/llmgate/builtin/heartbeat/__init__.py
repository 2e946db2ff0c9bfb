"""Keeps a silent call alive through the idle timeouts between the gateway and the client."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

from msgspec import Struct

from llmgate import Call, CallNext, Reply, Replying, Seconds, Stage, checked, hookimpl
from llmgate.builtin.heartbeat.responses import ResponseBeats
from llmgate.protocol import ANTHROPIC, OLLAMA, RESPONSES, Event

_AUDIO = frozenset({"speech", "transcriptions", "translations"})
_PING = Event.sse({"type": "ping"}, "ping").raw
_ALIAS_SECONDS = 30 * 86400


class Options(Struct, frozen=True, kw_only=True):
    """What one model pattern sets differently."""

    interval: Seconds | None = None
    text: str | None = None
    immediate: bool | None = None
    pad_json: bool | None = None


class _Pulse:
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
        self._usual = _Pulse(interval, text, immediate, pad_json)
        self._by_pattern = {
            pattern: _Pulse(
                own.interval or interval,
                text if own.text is None else own.text,
                immediate if own.immediate is None else own.immediate,
                pad_json if own.pad_json is None else own.pad_json,
            )
            for pattern, own in (models or {}).items()
        }

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        pulse = self._pulse(call) if self._by_pattern else self._usual
        if call.route.dialect is RESPONSES and call.stream:
            return self._responses(call, call_next, pulse)
        if (call.stream or pulse.pad_json) and call.route.gated and call.route.name not in _AUDIO:
            call.client.keep_alive(pulse.interval, _beat(call, pulse), immediate=pulse.immediate)
        return _following_up(call, call_next) if call.route.dialect is RESPONSES else call_next(call)

    def _pulse(self, call: Call) -> _Pulse:
        for pattern, pulse in self._by_pattern.items():
            if fnmatchcase(call.requested_model, pattern) or fnmatchcase(call.model, pattern):
                return pulse
        return self._usual

    @asynccontextmanager
    async def _responses(self, call: Call, call_next: CallNext, pulse: _Pulse) -> AsyncIterator[Reply]:
        async def remember(ours: str, theirs: str) -> None:
            await call.gateway.stores.memos.put(_alias_key(call, ours), theirs.encode(), _ALIAS_SECONDS)

        beats = ResponseBeats(call.requested_model, remember)
        call.client.keep_alive(pulse.interval, beats.beat, immediate=pulse.immediate)
        async with _following_up(call, call_next) as reply:
            yield reply if reply.stream is None else reply.with_events(beats.events(reply))


def _beat(call: Call, pulse: _Pulse) -> Callable[[], bytes]:
    if not call.stream:
        beat = b" "
    elif call.route.dialect is ANTHROPIC:
        beat = _PING
    elif call.route.dialect is OLLAMA:
        # Its clients decode every line, so a beat is a chunk with no text.
        nothing = {"message": {"role": "assistant", "content": ""}} if call.path == "/api/chat" else {"response": ""}
        beat = Event.line({"model": call.requested_model, **nothing, "done": False}).raw
    else:
        beat = pulse.comment
    return lambda: beat


@asynccontextmanager
async def _following_up(call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
    """A response that had to be announced before the backend had named it goes by an id of ours."""
    previous = call.get("previous_response_id")
    if isinstance(previous, str) and (real := await call.gateway.stores.memos.get(_alias_key(call, previous[:200]))):
        call = call.with_fields(previous_response_id=real.decode())
    async with call_next(call) as reply:
        yield reply


def _alias_key(call: Call, ours: str) -> str:
    return f"heartbeat/{json.dumps([call.caller.name, ours])}"
