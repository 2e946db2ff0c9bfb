"""Follows an answer as it passes: how much was made, whether it ended, and whether it failed."""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from llmgate.protocol import estimate, jsontext
from llmgate.protocol.body import Body
from llmgate.record import Usage

ABORTED = "it aborted the answer"
_LIST = msgspec.json.Decoder(list[msgspec.Raw])


class Meter(Struct, eq=False):
    """Knows OpenAI's usage and errors, which most routes share. Each subclass adds one dialect's own."""

    class Shape(Struct):
        """The only fields that are decoded."""

        object: Any = None
        message: Any = None
        code: Any = None
        error: Any = None
        usage: Any = None
        timings: Any = None

    decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(Shape)

    expected: int = 1
    """How many answers the request asks for."""
    ended: bool = False
    """The protocol's last event has come."""
    finished: bool = False
    """The answer would be whole if the stream closed now."""
    marks_its_end: ClassVar[bool] = False
    """Whether a stream that closes unfinished has failed."""
    error: Any = None
    garbled: bool = False
    """Something came that is no JSON object or list."""
    deltas: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    prefill: float | None = None
    _latest: int = 0
    """The answer that the last event was part of."""
    _begun: set[int] = set()
    _counts: dict[int, Usage] = {}
    """For a server that counts each of a request's answers apart, as llama.cpp does."""

    def __init_subclass__(cls) -> None:
        cls.decoder = msgspec.json.Decoder(cls.Shape)

    def see(self, data: bytes) -> None:
        """Takes the data of one event."""
        if data == b"[DONE]":
            return self._done()
        try:
            seen = self.decoder.decode(data)
        except (ValueError, RecursionError):
            if (seen := self._decode_leniently(data)) is None:
                return None
        if seen.error:
            self.error = seen.error
        elif seen.object == "error":  # SGLang's errors are flat.
            self.error = {"message": seen.message, "code": seen.code}
        self._read(seen)
        if seen.timings:
            self._read_timings(seen.timings)
        if seen.usage:
            self._read_usage(seen.usage)
        return None

    def see_whole(self, answer: bytes) -> None:
        """Takes a plain reply, which is a list if its dialect has no other place for several answers."""
        if answer[:1] != b"[" or self.expected == 1:
            self.see(answer)
        else:
            try:
                listed = _LIST.decode(answer)
            except (ValueError, RecursionError):
                listed, self.garbled = [], True
            for number, one in enumerate(listed):
                self._latest = number
                self.see(bytes(one))
                self._count_apart()
        self.deltas = 0

    def usage(self, sent: Body, answer: bytes = b"") -> Usage:
        """What the server reported, with an estimate for whatever it did not. `answer` is a plain one of text."""
        if self._counts and len(begun := self._begun | self._counts.keys()) > 1:
            return self._sum(len(begun))
        prompt, completion = self.prompt_tokens, self.completion_tokens
        if prompt is not None and completion is not None:
            return Usage(prompt, completion, self.cached_tokens, False, self.reasoning_tokens)
        if prompt is None:
            prompt = sent.tokens()
        if completion is None:
            completion = self.deltas or estimate.answer_tokens(answer)
        return Usage(prompt, completion, self.cached_tokens, estimated=True)

    def _sum(self, answers: int) -> Usage:
        total, counted = sum(self._counts.values(), Usage()), len(self._counts)
        if counted == answers:
            return total
        made = max(total.completion_tokens, self.deltas or total.completion_tokens * answers // counted)
        return Usage(total.prompt_tokens * answers // counted, made, total.cached_tokens * answers // counted, True)

    def _count_apart(self) -> None:
        if self.prompt_tokens is not None:
            made, reasoning = self.completion_tokens or 0, self.reasoning_tokens
            self._counts[self._latest] = Usage(self.prompt_tokens, made, self.cached_tokens, False, reasoning)

    def _decode_leniently(self, data: bytes) -> Any:
        try:
            if data[:1] == b"[" and jsontext.dense(data):  # A long list of vectors, which need only be well formed.
                _LIST.decode(data)
                return None
            value = jsontext.loads(data)
            self.garbled |= not isinstance(value, dict | list)
        except (ValueError, RecursionError):
            self.garbled = True
            return None
        try:
            return msgspec.convert(value, self.Shape)
        except ValueError:
            return None  # Not a shape that we know; the client may.

    def _done(self) -> None:
        self.ended = self.finished = True

    def _read(self, seen: Any) -> None:
        pass

    def _read_usage(self, usage: Any) -> None:
        prompt = token_count(usage, "prompt_tokens", "input_tokens", "total_tokens")
        made = token_count(usage, "completion_tokens", "output_tokens")
        if prompt is None or not (prompt or made):  # Ollama puts zeros in every chunk.
            return
        if details := usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
            self.cached_tokens = token_count(details, "cached_tokens") or 0
        if details := usage.get("completion_tokens_details") or usage.get("output_tokens_details"):
            self.reasoning_tokens = token_count(details, "reasoning_tokens") or 0
        if made is not None and (unlisted := (token_count(usage, "total_tokens") or 0) - prompt - made) > 0:
            # Gemini and xAI count reasoning only in the total.
            made, self.reasoning_tokens = made + unlisted, max(self.reasoning_tokens, unlisted)
        self.prompt_tokens, self.completion_tokens = prompt, made or 0

    def _read_timings(self, timings: Any) -> None:
        """llama.cpp reports these even on a stream that asked for no usage."""
        computed = token_count(timings, "prompt_n")
        if computed is not None:
            self.cached_tokens = token_count(timings, "cache_n") or 0
            self.prompt_tokens = computed + self.cached_tokens
            self.completion_tokens = token_count(timings, "predicted_n")
            spent = timings.get("prompt_ms")
            self.prefill = spent / 1000 if isinstance(spent, int | float) and 0 <= spent < 1e9 else None
            if self.expected > 1:
                self._count_apart()


def token_count(source: Any, *names: str) -> int | None:
    if isinstance(source, dict):
        for name in names:
            value = source.get(name)
            if type(value) is int and 0 <= value < 1 << 40:
                return value
    return None
