"""OpenAI's chat completions and completions."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, Struct

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.completions import completion_events
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.dialects.operation import Operation
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json
from llmgate.record import Usage

# llama.cpp reads its own `n_predict` and `n_cmpl` on these routes too, and prefers them.
CHAT = Operation(
    preamble=("tools",),
    messages=("messages",),
    text=("prompt",),
    max_tokens=("max_tokens", "max_completion_tokens", "n_predict"),
    choices=("n_cmpl", "n"),
)
COMPLETION = Operation(text=("prompt",), max_tokens=("max_tokens", "n_predict"), choices=CHAT.choices)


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

    _open: dict[int, bool] = {}
    _made: dict[int, int] = {}
    _latest: int = 0

    def usage(self, sent: Body, plain_bytes: int = 0) -> Usage:
        usage = Meter.usage(self, sent, plain_bytes)
        if len(self._open) < 2 or not self._made:
            return usage
        # llama.cpp counts each choice apart: a stream reports them all, and a plain reply only the first.
        made = sum(self._made.values()) * len(self._open) // len(self._made)
        return Usage(usage.prompt_tokens, made, usage.cached_tokens, len(self._made) < len(self._open))

    def _read(self, seen: Shape) -> None:
        for choice in seen.choices or ():
            self._latest = choice.index
            if choice.finish_reason:
                self._open[choice.index] = False
                self.finished = not any(self._open.values())
            else:
                self.deltas += not (choice.delta and choice.delta.role and not choice.delta.content)
                if choice.index not in self._open:
                    self._open[choice.index] = True
                    self.finished = False

    def _read_timings(self, timings: Any) -> None:
        super()._read_timings(timings)
        self._made[self._latest] = self.completion_tokens or 0


class OpenAI(Dialect):
    name = "openai"
    operations = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETION}
    default_operation = CHAT
    meter = CompletionMeter

    def asking_for_usage(self, body: Body) -> Json | None:
        options = body.get("stream_options") or {}
        if not isinstance(options, dict) or options.get("include_usage"):
            return None
        return {"stream_options": options | {"include_usage": True}}

    def without_usage(self, events: list[Event]) -> list[Event]:
        """Usage comes in a chunk with no choices, and OpenAI puts a null one in every other."""
        shown = []
        for event in events:
            if event.data is None or b'"usage"' not in event.data or "usage" not in (chunk := event.json() or {}):
                shown.append(event)
            elif chunk.get("choices") or not chunk["usage"]:
                shown.append(event.with_data(jsontext.replace_at(event.data, ("usage",), UNSET)))
        return shown

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        return completion_events(answer, include_usage=include_usage) if answer.get("choices") else None
