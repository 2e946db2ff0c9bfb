"""Beats for the Responses API, whose clients notice only real events and want them numbered."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from llmgate import Reply
from llmgate.protocol import Event

_OPENINGS = ("response.created", "response.queued")


class ResponseBeats:
    """Beats, and the backend's events mended to fit around them. With no beat, the stream is untouched."""

    def __init__(self, model: str, on_alias: Callable[[str, str], Awaitable[None]]) -> None:
        self._model = model
        self._on_alias = on_alias
        self._snapshot: dict[str, Any] | None = None
        self._own_id: str | None = None
        self._sent = 0
        self._last = Event(b"")
        self._next_number: int | None = None

    def beat(self) -> bytes:
        if self._next_number is None:
            number = (self._last.json() or {}).get("sequence_number")
            self._next_number = number + 1 if isinstance(number, int) else self._sent
        kind = "response.in_progress"
        if self._snapshot is None:
            kind, self._own_id = "response.created", f"resp_{secrets.token_hex(24)}"
            self._snapshot = self._response({"id": self._own_id})
        return self._numbered({"type": kind, "response": self._snapshot}).raw

    async def events(self, reply: Reply) -> AsyncIterator[Event]:
        async for event in reply.events():
            if event.data is None:
                yield event
                continue
            data = event.json() if self._next_number is not None or self._snapshot is None else None
            response = data.get("response") if data else None
            if isinstance(response, dict):
                self._snapshot = self._snapshot or self._response(response)
                if self._own_id is not None:
                    await self._on_alias(self._own_id, str(response.get("id")))
                    response["id"] = self._own_id
            if self._next_number is None or data is None:
                self._sent, self._last = self._sent + 1, event
                yield event
            elif self._own_id is None or data.get("type") not in _OPENINGS:
                yield self._numbered(data)

    def _response(self, known: dict[str, Any]) -> dict[str, Any]:
        required = {"object": "response", "created_at": int(time.time()), "model": self._model, "tools": []}
        required |= {"parallel_tool_calls": True, "tool_choice": "auto"}
        return required | known | {"status": "in_progress", "output": []}

    def _numbered(self, data: dict[str, Any]) -> Event:
        number = self._next_number or 0
        self._next_number = number + 1
        return Event.sse(data | {"sequence_number": number}, data.get("type"))
