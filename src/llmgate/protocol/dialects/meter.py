"""Follows an answer as it passes: how much was made, whether it ended, and whether it failed."""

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
    reasoning_tokens: int = 0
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
        self._read(seen)
        if seen.timings:
            self._read_timings(seen.timings)
        if seen.usage:
            self._read_usage(seen.usage)

    def usage(self, sent: Body, plain_bytes: int = 0) -> Usage:
        """What the server reported, with an estimate for whatever it did not."""
        prompt, completion = self.prompt_tokens, self.completion_tokens
        if prompt is not None and completion is not None:
            return Usage(prompt, completion, self.cached_tokens, False, self.reasoning_tokens)
        if prompt is None:
            prompt = sent.tokens()
        if completion is None:
            completion = self.deltas or plain_bytes // BYTES_PER_TOKEN
        return Usage(prompt, completion, self.cached_tokens, estimated=True)

    def _read(self, seen: Any) -> None:
        pass

    def _read_usage(self, usage: Any) -> None:
        prompt = token_count(usage, "prompt_tokens", "input_tokens", "total_tokens")
        if prompt is not None:
            self.prompt_tokens = prompt
            self.completion_tokens = token_count(usage, "completion_tokens", "output_tokens") or 0
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            if details:
                self.cached_tokens = token_count(details, "cached_tokens") or 0
            if details := usage.get("completion_tokens_details") or usage.get("output_tokens_details"):
                self.reasoning_tokens = token_count(details, "reasoning_tokens") or 0

    def _read_timings(self, timings: Any) -> None:
        """llama.cpp reports these even on a stream that asked for no usage."""
        computed = token_count(timings, "prompt_n")
        if computed is not None:
            self.cached_tokens = token_count(timings, "cache_n") or 0
            self.prompt_tokens = computed + self.cached_tokens
            self.completion_tokens = token_count(timings, "predicted_n")
            spent = timings.get("prompt_ms")
            self.prefill = spent / 1000 if isinstance(spent, int | float) and 0 <= spent < 1e9 else None


def token_count(source: Any, *names: str) -> int | None:
    if isinstance(source, dict):
        for name in names:
            value = source.get(name)
            if type(value) is int and 0 <= value < 1 << 40:
                return value
    return None
