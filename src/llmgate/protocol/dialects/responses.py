"""OpenAI's Responses."""

import re
import secrets
import time
from collections.abc import Iterable
from typing import Any

from llmgate.errors import GatewayError
from llmgate.protocol.dialects.base import Beats, Dialect
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.dialects.operation import Operation
from llmgate.protocol.dialects.response_events import response_events
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json

RESPONSE = Operation(
    preamble=("tools", "instructions"), messages=("input",), max_tokens=("max_output_tokens", "max_tokens", "n_predict")
)
_OPENINGS = ("response.created", "response.queued")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,18})')


class ResponsesMeter(Meter):
    class Shape(Meter.Shape):
        type: str = ""
        message: Any = None
        code: Any = None
        response: Meter.Shape | None = None

    marks_its_end = True

    def _read(self, seen: Shape) -> None:
        if seen.type.endswith(".delta"):
            self.deltas += 1
        elif seen.type == "error":
            self.error = self.error or {"message": seen.message, "code": seen.code}
        elif seen.type == "response.failed":
            self.error = (seen.response and seen.response.error) or "The response failed."
        elif seen.type in ("response.completed", "response.incomplete"):
            self.ended = self.finished = True
            self._read_usage(seen.response and seen.response.usage)


class ResponseBeats(Beats):
    """Its clients notice only real events, and want them numbered. With no beat, the stream is untouched."""

    edits_events = True

    def __init__(self, model: str) -> None:
        self._model = model
        self._snapshot: Json | None = None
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

    def edit(self, event: Event) -> Event | None:
        if event.data is None:
            return event
        data = event.json() if self._next_number is not None or self._snapshot is None else None
        response = data.get("response") if data else None
        if isinstance(response, dict):
            self._snapshot = self._snapshot or self._response(response)
            if self._own_id is not None:
                self.alias = self._own_id, str(response.get("id"))
                response["id"] = self._own_id
        if self._next_number is None or data is None:
            self._sent, self._last = self._sent + 1, event
            return event
        return self._numbered(data) if self._own_id is None or data.get("type") not in _OPENINGS else None

    def _response(self, known: Json) -> Json:
        required = {"object": "response", "created_at": int(time.time()), "model": self._model, "tools": []}
        required |= {"parallel_tool_calls": True, "tool_choice": "auto"}
        return required | known | {"status": "in_progress", "output": []}

    def _numbered(self, data: Json) -> Event:
        number = self._next_number or 0
        self._next_number = number + 1
        return Event.sse(data | {"sequence_number": number}, data.get("type"))


class Responses(Dialect):
    name = "responses"
    default_operation = RESPONSE
    meter = ResponsesMeter
    envelope = "response"
    previous_id_field = "previous_response_id"

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        return response_events(answer) if "output" in answer else None

    def beats(self, operation: Operation, model: str, comment: bytes) -> Beats:
        return ResponseBeats(model)

    def error_events(self, error: GatewayError, sent: bytes) -> list[Event]:
        # The Python SDK raises only for a top-level `error`; Codex reads the message only from `response.failed`.
        number = max(map(int, _SEQUENCE_NUMBER.findall(sent)), default=-1) + 1
        cause = {"code": error.code or "server_error", "message": error.message}
        flat = {"type": "error", "sequence_number": number, "param": error.param, **cause}
        response = {"object": "response", "status": "failed", "output": [], "error": cause}
        failed = {"type": "response.failed", "sequence_number": number + 1, "response": response}
        return [Event.sse(flat | self.error_body(error), "error"), Event.sse(failed, "response.failed")]
