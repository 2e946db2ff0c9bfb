"""Anthropic's Messages."""

import re
from typing import Any

from msgspec import Struct

from llmgate.errors import GatewayError
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import ERROR_TYPES, Beats, Dialect
from llmgate.protocol.dialects.meter import ABORTED, Meter, token_count
from llmgate.protocol.dialects.operation import CAPS, Operation
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json

_MESSAGE = Operation(preamble=("tools", "system"), messages=("messages",), max_tokens=CAPS)
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_PING = Event.sse({"type": "ping"}, "ping").raw
# Clients move this marker to the newest block on every turn.
_CACHE_CONTROL = re.compile(rb',\s*"cache_control"\s*:\s*\{[^{}]*\}')


class _Delta(Struct, gc=False):
    stop_reason: Any = None


class MessagesMeter(Meter):
    class Shape(Meter.Shape):
        type: Any = None
        stop_reason: Any = None
        delta: _Delta | None = None

    marks_its_end = True

    _input: dict[str, int] = {}
    _has_reason: bool | None = None
    """vLLM ends an aborted answer as it does a whole one, but with no stop reason."""

    def _read(self, seen: Shape) -> None:
        if seen.type == "content_block_delta":
            self.deltas += 1
        elif seen.type == "message_start" and isinstance(seen.message, dict):
            self._read_usage(seen.message.get("usage"))
            self.completion_tokens = None  # Its count of output is a placeholder.
        elif seen.type == "message_delta" and seen.delta is not None:
            self._has_reason = self._has_reason or bool(seen.delta.stop_reason)
        elif seen.type == "message_stop":
            self.ended = self.finished = True
            self.error = ABORTED if self._has_reason is False else self.error
        elif seen.type == "message" and not seen.stop_reason:
            self.error = ABORTED

    def _read_usage(self, usage: Any) -> None:
        # Anthropic counts cached input apart from the rest.
        if any(token_count(usage, name) for name in _INPUT_COUNTS):
            # A later report replaces only the counts that it has.
            self._input |= {name: usage[name] for name in _INPUT_COUNTS if token_count(usage, name) is not None}
            self.prompt_tokens, self.cached_tokens = sum(self._input.values()), self._input.get(_INPUT_COUNTS[1], 0)
        self.completion_tokens = token_count(usage, "output_tokens")


class Anthropic(Dialect):
    name = "anthropic"
    operations = {"/v1/messages": _MESSAGE}
    default_operation = _MESSAGE
    meter = MessagesMeter
    envelope = "message"

    def prompt_parts(self, operation: Operation, body: Body) -> tuple[list[Any], int]:
        parts, preamble = operation.prompt_parts(body)
        return [_CACHE_CONTROL.sub(b"", part) for part in parts], preamble

    def beats(self, operation: Operation, model: str, comment: bytes) -> Beats:
        return Beats(_PING)

    def error_body(self, error: GatewayError) -> Json:
        kinds = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}
        kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def error_events(self, error: GatewayError, sent: bytes, opening: bytes = b"") -> list[Event]:
        return [Event.sse(self.error_body(error), "error")]

    def overflow_message(self, message: str) -> str:
        return f"prompt is too long. {message}"
