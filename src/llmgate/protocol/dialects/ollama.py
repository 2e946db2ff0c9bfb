"""Ollama's own API."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from llmgate.errors import GatewayError
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Beats, Dialect, at_top
from llmgate.protocol.dialects.editors import OllamaEditor
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.dialects.operation import ANY_PROMPT, Operation
from llmgate.protocol.events import NDJSON, Event
from llmgate.protocol.jsontext import Json
from llmgate.record import Usage

OLLAMA_CHAT = Operation(preamble=("tools",), messages=("messages",), max_tokens=("num_predict",), nested_in="options")
OLLAMA_GENERATE = replace(OLLAMA_CHAT, preamble=("system",), messages=(), text=("prompt",))
OLLAMA_EMBED = Operation()
OLLAMA_EMBEDDING = Operation()
_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "presence_penalty", "frequency_penalty"),
    *("repeat_penalty", "repeat_last_n", "num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread"),
)


class OllamaMeter(Meter):
    class Shape(Meter.Shape):
        done: bool = False
        prompt_eval_count: int | None = None
        prompt_eval_duration: int | None = None
        eval_count: int | None = None

    marks_its_end = True

    def _read(self, seen: Shape) -> None:
        self.ended = self.finished = seen.done
        self.deltas += not seen.done
        if seen.prompt_eval_count is not None:
            self.prompt_tokens, self.completion_tokens = seen.prompt_eval_count, seen.eval_count or 0
            self.prefill = seen.prompt_eval_duration / 1e9 if seen.prompt_eval_duration else None


class Ollama(Dialect):
    name = "ollama"
    operations = {
        "/api/chat": OLLAMA_CHAT,
        "/api/generate": OLLAMA_GENERATE,
        "/api/embed": OLLAMA_EMBED,
        "/api/embeddings": OLLAMA_EMBEDDING,
    }
    default_operation = replace(ANY_PROMPT, max_tokens=OLLAMA_CHAT.max_tokens, nested_in=OLLAMA_CHAT.nested_in)
    meter = OllamaMeter
    editor = OllamaEditor
    stream_type = NDJSON
    settings = {
        **at_top("think", "keep_alive", "format", "truncate", "dimensions"),
        **{name: ("options", name) for name in _OPTIONS},
        "repetition_penalty": ("options", "repeat_penalty"),
        "reasoning_effort": ("think", None),
    }
    reshaped = {"response_format": ("format", None)}

    def setting_changes(self, body: Body, name: str, value: Any) -> Json:
        value = [value] if name == "stop" and isinstance(value, str) else value
        return super().setting_changes(body, name, False if (name, value) == ("reasoning_effort", "none") else value)

    def with_usage(self, answer: Json, usage: Usage) -> Json:
        return answer | {"prompt_eval_count": usage.prompt_tokens, "eval_count": usage.completion_tokens}

    def text_in(self, event: Json) -> str | None:
        blocks = self.blocks_of(event)
        return None if event.get("done") or any(p.kind != "text" for p in blocks) else "".join(p.text for p in blocks)

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        return [Event.line(answer)]

    def beats(self, operation: Operation, model: str, comment: bytes) -> Beats:
        """Its clients decode every line, so a beat is a chunk with no text."""
        nothing = {"message": {"role": "assistant", "content": ""}} if operation is OLLAMA_CHAT else {"response": ""}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return Beats(Event.line({"model": model, "created_at": now, **nothing, "done": False}).raw)

    def error_body(self, error: GatewayError) -> Json:
        return {"error": error.message}

    def error_events(self, error: GatewayError, sent: bytes, opening: bytes = b"") -> list[Event]:
        return [Event.line(self.error_body(error))]
