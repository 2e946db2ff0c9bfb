"""OpenAI's Responses."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from llmgate.errors import GatewayError
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Beats, Dialect, at_top
from llmgate.protocol.dialects.meter import ABORTED, Meter
from llmgate.protocol.dialects.operation import CAPS, CHOICES, Operation
from llmgate.protocol.dialects.response_editor import ResponsesEditor
from llmgate.protocol.dialects.response_events import response_events
from llmgate.protocol.dialects.response_object import response_object
from llmgate.protocol.events import Event, Framer
from llmgate.protocol.jsontext import Json
from llmgate.record import Usage

RESPONSE = Operation(
    preamble=("tools", "instructions"), messages=("input",), max_tokens=("max_output_tokens", *CAPS), choices=CHOICES
)
COMPACTION = replace(RESPONSE, beats=False)
_TEXT_STEPS = ("response.created", "response.queued", "response.in_progress", "response.output_text.delta")
_OPENINGS = ("response.created", "response.queued")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,18})')
# The SDKs' types allow few codes in a response. Codex compacts on this one, so it is sent too.
_OVERFLOW = "context_length_exceeded"


class _Response(Meter.Shape):
    status: Any = None


class ResponsesMeter(Meter):
    class Shape(_Response):
        type: str = ""
        response: _Response | None = None

    marks_its_end = True

    def _read(self, seen: Shape) -> None:
        if seen.type.endswith(".delta"):
            self.deltas += 1
        elif seen.type == "error":
            self.error = self.error or {"message": seen.message, "code": seen.code}
        elif seen.type == "response.failed":
            self.error = (seen.response and seen.response.error) or "The response failed."
        elif not seen.type and seen.status in ("cancelled", "failed"):
            self.error = self.error or ABORTED
        elif seen.type in ("response.completed", "response.incomplete"):
            self._read_end(seen.response or _Response())

    def _read_end(self, response: _Response) -> None:
        """llama.cpp takes `n` here too, and then streams that many responses at once."""
        if response.status in ("cancelled", "failed"):
            self.error = response.error or ABORTED
        self._read_usage(response.usage)
        self._count_apart()
        self._latest += 1
        self.finished, self.ended = True, self._latest >= self.expected


def _response(model: str, known: Json) -> Json:
    return response_object(model, Body()) | known | {"status": "in_progress", "output": []}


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
            self._snapshot = _response(self._model, {})
            kind, self._own_id = "response.created", self._snapshot["id"]
        return self._numbered({"type": kind, "response": self._snapshot}).raw

    def edit(self, event: Event) -> Event | None:
        data = event.json() if self._own_id is not None or self._snapshot is None else None
        if data is None or not isinstance(response := data.get("response"), dict):
            return event
        self._snapshot = self._snapshot or _response(self._model, response)
        if self._own_id is None:
            return event
        self.alias, response["id"] = (self._own_id, str(response.get("id"))), self._own_id
        return None if data.get("type") in _OPENINGS else event.with_data(data)

    def number(self, event: Event) -> Event:
        if self._next_number is not None and (data := event.json()) is not None:
            return self._numbered(data)
        if event.data is not None:
            self._sent, self._last = self._sent + 1, event
        return event

    def _numbered(self, data: Json) -> Event:
        number = self._next_number or 0
        self._next_number = number + 1
        return Event.sse(data | {"sequence_number": number}, data.get("type"))


class Responses(Dialect):
    name = "responses"
    operations = {"/v1/responses": RESPONSE, "/v1/responses/compact": COMPACTION}
    default_operation = RESPONSE
    meter = ResponsesMeter
    editor = ResponsesEditor
    envelope = "response"
    previous_id_field = "previous_response_id"
    settings = {
        **at_top("temperature", "top_p", "user", "safety_identifier", "parallel_tool_calls", "store", "metadata"),
        **at_top("service_tier", "prompt_cache_key", "prompt_cache_retention", "reasoning", "text", "truncation"),
        "reasoning_effort": ("reasoning", "effort"),
        "verbosity": ("text", "verbosity"),
    }
    reshaped = {"response_format": ("text", "format")}

    def with_usage(self, answer: Json, usage: Usage) -> Json:
        read, made = usage.prompt_tokens, usage.completion_tokens
        counts: Json = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
        counts["input_tokens_details"] = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        return answer | {"usage": counts | {"output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}}

    def text_in(self, event: Json) -> str | None:
        step, added = str(event.get("type")), event.get("item") or event.get("part") or {}
        if step in _TEXT_STEPS or (step.endswith(".added") and added.get("type") in ("message", "output_text")):
            return str(event.get("delta", ""))
        return None

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        return response_events(answer) if "output" in answer else None

    def beats(self, operation: Operation, model: str, comment: bytes) -> Beats:
        return ResponseBeats(model)

    def error_events(self, error: GatewayError, sent: bytes, opening: bytes = b"") -> list[Event]:
        # The Python SDK raises only for a top-level `error`; Codex reads the message only from `response.failed`.
        number = max(map(int, _SEQUENCE_NUMBER.findall(sent)), default=-1) + 1
        flat = {"type": "error", "sequence_number": number, "param": error.param, "message": error.message}
        flat["code"] = error.code or "server_error"
        opened = ((event.json() or {}).get("response") for event in Framer(len(opening)).feed(opening))
        response = _response("", next((known for known in opened if isinstance(known, dict)), {}))
        response |= {"status": "failed", "error": response_error(error)}
        failed = {"type": "response.failed", "sequence_number": number + 1, "response": response}
        return [Event.sse(flat | self.error_body(error), "error"), Event.sse(failed, "response.failed")]


def response_error(error: GatewayError) -> Json:
    """The `error` of a response that has failed."""
    usual = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt" if error.by_caller else "server_error"
    return {"code": error.code if error.code == _OVERFLOW else usual, "message": error.message}
