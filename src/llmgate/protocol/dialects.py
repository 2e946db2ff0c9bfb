"""How each family of routes spells an error and names its model."""

from __future__ import annotations

import re
from typing import Any

from llmgate.errors import GatewayError
from llmgate.protocol import jsontext, meters
from llmgate.protocol.events import NDJSON, SSE, Event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,18})')


class Dialect:
    """OpenAI's ways, which the others vary."""

    stream_type = SSE
    model_holder: str | None = None
    """The member under which some events name the model."""

    def __init__(self, name: str, meter: type[meters.Meter]) -> None:
        self.name = name
        self.meter = meter

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    def error_body(self, error: GatewayError) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_events(self, error: GatewayError, sent: bytes) -> list[Event]:
        """Ends a stream in a way that the dialect's SDK raises. `sent` is the last thing written to it."""
        return [Event.sse(self.error_body(error))]

    def rename(self, data: bytes, model: str) -> bytes:
        """Shows `model` in a plain reply or an event's data."""
        if b'"model"' not in data:
            return data
        if self.model_holder:
            data = jsontext.replace_at(data, (self.model_holder, "model"), model)
        return jsontext.replace_at(data, ("model",), model)


class _Anthropic(Dialect):
    model_holder = "message"

    def error_body(self, error: GatewayError) -> dict[str, Any]:
        kinds = _ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}
        kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def error_events(self, error: GatewayError, sent: bytes) -> list[Event]:
        return [Event.sse(self.error_body(error), "error")]


class _Responses(Dialect):
    model_holder = "response"

    def error_events(self, error: GatewayError, sent: bytes) -> list[Event]:
        # The Python SDK raises only for a top-level `error`; Codex reads the message only from `response.failed`.
        number = max(map(int, _SEQUENCE_NUMBER.findall(sent)), default=-1) + 1
        cause = {"code": error.code or "server_error", "message": error.message}
        flat = {"type": "error", "sequence_number": number, "param": error.param, **cause}
        response = {"object": "response", "status": "failed", "output": [], "error": cause}
        failed = {"type": "response.failed", "sequence_number": number + 1, "response": response}
        return [Event.sse(flat | self.error_body(error), "error"), Event.sse(failed, "response.failed")]


class _Ollama(Dialect):
    stream_type = NDJSON

    def error_body(self, error: GatewayError) -> dict[str, Any]:
        return {"error": error.message}

    def error_events(self, error: GatewayError, sent: bytes) -> list[Event]:
        return [Event.line(self.error_body(error))]


OPENAI = Dialect("openai", meters.CompletionMeter)
"""Chat completions and completions."""
GENERIC = Dialect("generic", meters.Meter)
"""Routes with OpenAI's errors and no end marker that we know: embeddings, audio, images."""
LLAMA = Dialect("llama.cpp", meters.LlamaMeter)
ANTHROPIC = _Anthropic("anthropic", meters.MessagesMeter)
RESPONSES = _Responses("responses", meters.ResponsesMeter)
OLLAMA = _Ollama("ollama", meters.OllamaMeter)
