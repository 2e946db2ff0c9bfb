"""Follows an answer as it passes: how much was made, whether it ended, and whether it failed."""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from llmgate.protocol import jsontext
from llmgate.protocol.body import BYTES_PER_TOKEN, Body
from llmgate.record import Usage


class Meter(Struct, eq=False):
    """Knows OpenAI's usage and errors, which most routes share. Each subclass adds one dialect's own."""

    class Shape(Struct):
        """The only fields that are decoded."""

        error: Any = None
        usage: Any = None
        timings: Any = None

    decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(Shape)

    ended: bool = False
    """The protocol's last event has come."""
    finished: bool = False
    """The answer would be whole if the stream closed now."""
    marks_its_end: ClassVar[bool] = False
    """Whether a stream that closes unfinished has failed."""
    error: Any = None
    deltas: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    prefill: float | None = None

    def __init_subclass__(cls) -> None:
        cls.decoder = msgspec.json.Decoder(cls.Shape)

    def see(self, data: bytes) -> None:
        """Takes a plain reply, or the data of one event."""
        if data == b"[DONE]":
            self.ended = self.finished = True
            return
        try:
            seen = self.decoder.decode(data)
        except (ValueError, RecursionError):
            try:
                seen = msgspec.convert(jsontext.loads(data), self.Shape)
            except ValueError:
                return  # Not a shape that we know; the client may.
        if seen.error:
            self.error = seen.error
        self._note(seen)
        if seen.timings:
            self._note_timings(seen.timings)
        if seen.usage:
            self._note_usage(seen.usage)

    def usage(self, sent: Body, plain_bytes: int = 0) -> Usage:
        prompt, completion = self.prompt_tokens, self.completion_tokens
        if prompt is not None and completion is not None:
            return Usage(prompt, completion, self.cached_tokens)
        if prompt is None:
            prompt = sent.tokens()
        if completion is None:
            completion = self.deltas or plain_bytes // BYTES_PER_TOKEN
        return Usage(prompt, completion, self.cached_tokens, estimated=True)

    def _note(self, seen: Any) -> None:
        pass

    def _note_usage(self, usage: Any) -> None:
        prompt = _count(usage, "prompt_tokens", "input_tokens", "total_tokens")
        if prompt is not None:
            self.prompt_tokens = prompt
            self.completion_tokens = _count(usage, "completion_tokens", "output_tokens") or 0
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            if details:
                self.cached_tokens = _count(details, "cached_tokens") or 0

    def _note_timings(self, timings: Any) -> None:
        """llama.cpp reports these even on a stream that asked for no usage."""
        computed = _count(timings, "prompt_n")
        if computed is not None:
            self.cached_tokens = _count(timings, "cache_n") or 0
            self.prompt_tokens = computed + self.cached_tokens
            self.completion_tokens = _count(timings, "predicted_n")
            spent = timings.get("prompt_ms")
            self.prefill = spent / 1000 if isinstance(spent, int | float) and 0 <= spent < 1e9 else None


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

    def _note(self, seen: Shape) -> None:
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

    def _note_timings(self, timings: Any) -> None:
        super()._note_timings(timings)
        self._made[self._latest] = self.completion_tokens or 0


class MessagesMeter(Meter):
    class Shape(Meter.Shape):
        type: Any = None
        message: Any = None

    marks_its_end = True

    def _note(self, seen: Shape) -> None:
        if seen.type == "content_block_delta":
            self.deltas += 1
        elif seen.type == "message_start" and isinstance(seen.message, dict):
            self._note_usage(seen.message.get("usage"))
            self.completion_tokens = None  # Its count of output is a placeholder.
        elif seen.type == "message_stop":
            self.ended = self.finished = True

    def _note_usage(self, usage: Any) -> None:
        # Anthropic counts cached input apart from the rest.
        if computed := _count(usage, "input_tokens"):
            self.cached_tokens = _count(usage, "cache_read_input_tokens") or 0
            self.prompt_tokens = computed + self.cached_tokens + (_count(usage, "cache_creation_input_tokens") or 0)
        self.completion_tokens = _count(usage, "output_tokens")


class ResponsesMeter(Meter):
    class Shape(Meter.Shape):
        type: str = ""
        message: Any = None
        code: Any = None
        response: Meter.Shape | None = None

    marks_its_end = True

    def _note(self, seen: Shape) -> None:
        if seen.type.endswith(".delta"):
            self.deltas += 1
        elif seen.type == "error":
            self.error = self.error or {"message": seen.message, "code": seen.code}
        elif seen.type == "response.failed":
            self.error = (seen.response and seen.response.error) or "The response failed."
        elif seen.type in ("response.completed", "response.incomplete"):
            self.ended = self.finished = True
            self._note_usage(seen.response and seen.response.usage)


class LlamaMeter(Meter):
    class Shape(Meter.Shape):
        stop: Any = False

    marks_its_end = True

    def _note(self, seen: Shape) -> None:
        # With several choices each has its own `stop`, so only the connection can end the stream.
        self.finished = seen.stop is True
        self.deltas += not self.finished


class OllamaMeter(Meter):
    class Shape(Meter.Shape):
        done: bool = False
        prompt_eval_count: int | None = None
        prompt_eval_duration: int | None = None
        eval_count: int | None = None

    marks_its_end = True

    def _note(self, seen: Shape) -> None:
        self.ended = self.finished = seen.done
        self.deltas += not seen.done
        if seen.prompt_eval_count is not None:
            self.prompt_tokens, self.completion_tokens = seen.prompt_eval_count, seen.eval_count or 0
            self.prefill = seen.prompt_eval_duration / 1e9 if seen.prompt_eval_duration else None


def _count(source: Any, *names: str) -> int | None:
    if isinstance(source, dict):
        for name in names:
            value = source.get(name)
            if type(value) is int and 0 <= value < 1 << 40:
                return value
    return None
