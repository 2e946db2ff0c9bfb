"""What each span says. The `gen_ai` names are those of OpenTelemetry's GenAI conventions."""

import json
from collections.abc import Mapping
from typing import Any

from opentelemetry.util.types import AttributeValue

from llmgate import Attempt, Backend, Call
from llmgate.protocol import OLLAMA_CHAT, OLLAMA_EMBED, OLLAMA_EMBEDDING, OLLAMA_GENERATE

Attributes = Mapping[str, Any]

_LONGEST_TEXT = 512
_SETTINGS = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_OPERATIONS = {"messages": "chat", "responses": "chat", "completions": "text_completion"}
_OLLAMA_OPERATIONS = (
    (OLLAMA_CHAT, "chat"),
    (OLLAMA_GENERATE, "text_completion"),
    (OLLAMA_EMBED, "embeddings"),
    (OLLAMA_EMBEDDING, "embeddings"),
)
_PROVIDERS = {"azure": "azure.ai.openai", "bedrock": "aws.bedrock", "gemini": "gcp.gemini", "vertex": "gcp.vertex_ai"}


def operation_name(call: Call) -> str:
    route = call.route
    usual = _OPERATIONS.get(route.name, route.name)
    return next((name for operation, name in _OLLAMA_OPERATIONS if operation is route.operation), usual)


def of_call(call: Call) -> Attributes:
    record, usage = call.record, call.record.usage
    found = {
        "url.path": record.path,
        "gen_ai.request.model": record.requested_model,
        "error.type": (record.code or str(record.status)) if record.outcome == "failed" else None,
        "llmgate.request_id": record.id,
        "llmgate.client_request_id": call.headers.get("x-request-id"),
        "llmgate.caller": record.caller,
        "llmgate.team": record.team,
        "llmgate.background": call.claim.background or None,
        "llmgate.model": record.model,
        "llmgate.backend": record.backend,
        "llmgate.status": record.status,
        "llmgate.outcome": record.outcome,
        "llmgate.error": record.error,
        "llmgate.first_event": record.first_event,
        # Not `gen_ai.usage`, or a sum over spans would count each token twice.
        "llmgate.usage.input_tokens": usage.prompt_tokens,
        "llmgate.usage.output_tokens": usage.completion_tokens,
    }
    for name, note in record.notes.items():
        if isinstance(note, dict):
            found |= {f"llmgate.notes.{name}.{key}": value for key, value in note.items()}
        elif name != "trace_id":
            found[f"llmgate.notes.{name}"] = note
    return found


def of_wait(model: str, reason: str, detail: str, *, admitted: bool) -> Attributes:
    return {
        "llmgate.model": model,
        "llmgate.wait.reason": reason,
        "llmgate.wait.detail": detail,
        "llmgate.wait.admitted": admitted,
    }


def of_backend(backend: Backend) -> Attributes:
    kind, address = backend.server_kind.name, backend.address
    found = {"gen_ai.provider.name": _PROVIDERS.get(kind, kind), "llmgate.backend": backend.name}
    if address.authority == "localhost":  # What a backend with no URL has, such as one in this process.
        return found
    return found | {"server.address": address.host, "server.port": address.port}


def of_request(call: Call, backend: Backend) -> Attributes:
    found = {**of_backend(backend), "gen_ai.request.stream": call.stream or None}
    if call.generates:
        numbers = {name: call.route.dialect.setting(call.body, name) for name in _SETTINGS}
        numbers |= {"max_tokens": call.max_tokens, "choice.count": call.choices if call.choices > 1 else None}
        # Anything but a number is the client's own text.
        found |= {f"gen_ai.request.{name}": value for name, value in numbers.items() if type(value) in (int, float)}
    return found


def of_attempt(attempt: Attempt, index: int, *, stream: bool) -> Attributes:
    usage, failure = attempt.usage, attempt.failure.name.lower() if attempt.failure else "_OTHER"
    return {
        "gen_ai.response.time_to_first_chunk": attempt.first_event if stream else None,
        "gen_ai.usage.input_tokens": usage.prompt_tokens or None,
        "gen_ai.usage.output_tokens": usage.completion_tokens or None,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "http.response.status_code": attempt.status,
        "error.type": failure if attempt.outcome == "failed" else None,
        "llmgate.attempt": index + 1,
        "llmgate.reason": attempt.reason,
        "llmgate.outcome": attempt.outcome,
        "llmgate.usage.estimated": usage.estimated or None,
    }


def exportable(found: Attributes) -> dict[str, AttributeValue]:
    """Leaves out what is empty, and bounds the rest. One value that OTLP cannot encode may lose a whole batch."""
    return {name: _value(value) for name, value in found.items() if value not in (None, "", [])}


def valid_text(text: str, most: int | None = _LONGEST_TEXT) -> str:
    """JSON can hold half a surrogate pair, and OTLP cannot."""
    return text[:most].encode(errors="replace").decode()


def _value(value: Any) -> AttributeValue:
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return valid_text(json.dumps(value, default=str) if isinstance(value, list | tuple | dict) else str(value))
