"""OpenAI's chat completions and completions."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import replace

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.completions import choices_of, completion_events
from llmgate.protocol.dialects.editors import ChatEditor
from llmgate.protocol.dialects.meter import ABORTED, Meter
from llmgate.protocol.dialects.operation import ANY_WORK, CAPS, CHOICES, Operation
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json

COMPLETION = Operation(text=("prompt",), prompt_lists=("prompt",), max_tokens=CAPS, choices=CHOICES)
CHAT = replace(COMPLETION, preamble=("tools",), messages=("messages",), newer_cap="max_completion_tokens")
_FAILED = ("abort", "error", "insufficient_system_resource")


class _Delta(Struct, gc=False):
    role: Any = None
    content: Any = None


class _Choice(Struct, gc=False):
    index: int = 0
    finish_reason: str | None = None
    delta: _Delta | None = None


class CompletionMeter(Meter):
    class Shape(Meter.Shape):
        choices: list[_Choice] | None = None

    marks_its_end = True

    _finished: set[int] = set()

    def _done(self) -> None:
        self.ended = self.finished = True
        if not self._begun and self.prompt_tokens is None:
            self.error = "its stream had no answer"

    def _read(self, seen: Shape) -> None:
        for choice in seen.choices or ():
            self._latest = choice.index
            self._begun.add(choice.index)
            if choice.finish_reason in _FAILED:
                self.error = self.error or ABORTED
            elif choice.finish_reason:
                self._finished.add(choice.index)
            else:
                self.deltas += not (choice.delta and choice.delta.role and not choice.delta.content)
            self.finished = len(self._finished) == len(self._begun)

    def _decode_leniently(self, data: bytes) -> Any:
        if (seen := Meter._decode_leniently(self, data)) is None:
            self._begun.add(self._latest)  # It may have been an answer, in a shape of the server's own.
        return seen


class OpenAI(Dialect):
    name = "openai"
    operations = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETION}
    default_operation = CHAT
    meter = CompletionMeter
    editor = ChatEditor

    def asking_for_usage(self, body: Body, *, silent_stream: bool) -> Json | None:
        options = body.get("stream_options") or {} if silent_stream else None
        if not isinstance(options, dict) or options.get("include_usage"):
            return None
        return {"stream_options": options | {"include_usage": True}}

    def without_usage(self, data: bytes, body: Body) -> bytes | None:
        """Usage comes in a chunk with no choices, and OpenAI puts a null one in every other."""
        if b'"usage"' not in data or "usage" not in (chunk := Event(b"", data).json() or {}):
            return data
        return jsontext.replace_at(data, ("usage",), UNSET) if chunk.get("choices") or not chunk["usage"] else None

    def text_in(self, event: Json) -> str | None:
        text = ""
        for choice in choices_of(event):
            delta = choice.get("delta") or {}
            if choice.get("finish_reason") or any(delta[key] for key in delta.keys() - {"role", "content"}):
                return None
            text += delta["content"] if isinstance(delta.get("content"), str) else ""
        return text

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        return completion_events(answer, include_usage=include_usage) if answer.get("choices") else None


class Invocations(OpenAI):
    """SageMaker's one route, which vLLM and SGLang serve as whichever of OpenAI's the body suits."""

    name = "invocations"
    operations = {"/invocations": ANY_WORK}
    default_operation = ANY_WORK
