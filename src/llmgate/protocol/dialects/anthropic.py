"""Anthropic's Messages."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, Raw, Struct

from llmgate.errors import GatewayError
from llmgate.protocol import jsontext
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import ERROR_TYPES, Beats, Dialect, at_top
from llmgate.protocol.dialects.editors import MessagesEditor
from llmgate.protocol.dialects.message_events import message_events
from llmgate.protocol.dialects.meter import ABORTED, Meter, token_count
from llmgate.protocol.dialects.operation import CAPS, MOST_MESSAGES, Operation
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json
from llmgate.protocol.overflow import Overflow
from llmgate.record import Usage

MESSAGE = Operation(preamble=("tools", "system"), messages=("messages",), max_tokens=CAPS)
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_PING = Event.sse({"type": "ping"}, "ping").raw
_TOO_LONG = "prompt is too long"
BILLING_BLOCK = "x-anthropic-billing-header:"
"""How the first system block of Claude Code starts. The rest of it differs between conversations."""
_BILLING_BYTES = f'"{BILLING_BLOCK}'.encode()
_NO_CONTENT = Raw(b"0")
_NOT_PROMPT = ("cache_control", "type")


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
    operations = {"/v1/messages": MESSAGE}
    default_operation = MESSAGE
    meter = MessagesMeter
    editor = MessagesEditor
    envelope = "message"
    settings = {
        **at_top("temperature", "top_p", "top_k", "stop_sequences", "thinking", "output_config", "metadata"),
        **at_top("service_tier", "inference_geo", "cache_control", "context_management", "speed"),
        "stop": ("stop_sequences", None),
        "reasoning_effort": ("output_config", "effort"),
        "user": ("metadata", "user_id"),
    }
    reshaped = {
        "response_format": ("output_config", "format"),
        "parallel_tool_calls": ("tool_choice", "disable_parallel_tool_use"),
    }

    def setting(self, body: Body, name: str) -> Any:
        value = super().setting(body, name)
        return body.get("thinking") if value is None and name == "reasoning_effort" else value

    def setting_changes(self, body: Body, name: str, value: Any) -> Json:
        if name != "reasoning_effort":
            return super().setting_changes(body, name, [value] if name == "stop" and isinstance(value, str) else value)
        changes, off = super().setting_changes(body, name, None if value == "none" else value), {"type": "disabled"}
        if value == "none":
            return changes | {"thinking": off}
        return changes | {"thinking": UNSET} if value is None or body.get("thinking") == off else changes

    def prompt_parts(self, operation: Operation, body: Body) -> tuple[list[Any], int]:
        """From turn to turn, clients move their cache marks, and write a lone block of text as a string."""
        if not (messages := body.objects("messages")):
            return operation.prompt_parts(body)
        parts = [b"".join(_blocks(Raw(view), billed=True)) for view in body.views(operation.preamble)]
        preamble = len(parts)
        for message in messages[:MOST_MESSAGES]:
            parts.append(b"".join([message.get("role", b"{}"), *_blocks(message.get("content", _NO_CONTENT))]))
        return parts, preamble

    def with_usage(self, answer: Json, usage: Usage) -> Json:
        read, cached = usage.prompt_tokens, min(usage.cached_tokens, usage.prompt_tokens)
        counts = dict(zip(_INPUT_COUNTS, (read - cached, cached, 0), strict=True))
        return answer | {"usage": counts | {"output_tokens": usage.completion_tokens}}

    def text_in(self, event: Json) -> str | None:
        inner = event.get("content_block") or event.get("delta") or {}
        if inner.get("type") in ("text", "text_delta"):
            return str(inner.get("text", ""))
        return "" if event.get("type") in ("message_start", "ping") else None

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        return message_events(answer) if isinstance(answer.get("content"), list) else None

    def beats(self, operation: Operation, model: str, comment: bytes) -> Beats:
        return Beats(_PING)

    def error_body(self, error: GatewayError) -> Json:
        kinds = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}
        kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def error_events(self, error: GatewayError, sent: bytes, opening: bytes = b"") -> list[Event]:
        return [Event.sse(self.error_body(error), "error")]

    def overflow_message(self, message: str, counts: Overflow | None = None) -> str:
        if _TOO_LONG in message or "exceed context limit" in message:
            return message
        counts = counts or Overflow.of(message)
        if counts.prompt_tokens and counts.context and counts.prompt_tokens >= counts.context:
            return f"{_TOO_LONG}: {counts.prompt_tokens} tokens > {counts.context} maximum. {message}"
        return f"{_TOO_LONG}. {message}"


def _blocks(content: Raw, *, billed: bool = False) -> list[Raw]:
    """The values that a model reads. With `billed`, there may be a billing block among them."""
    blocks = jsontext.objects(content) if memoryview(content)[0] == ord("[") else None
    if blocks is None:
        return [content]
    if billed:
        blocks = [b for b in blocks if memoryview(b.get("text", b""))[: len(_BILLING_BYTES)] != _BILLING_BYTES]
    return [block[name] for block in blocks for name in sorted(block) if name not in _NOT_PROMPT]
