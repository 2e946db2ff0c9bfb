"""How Anthropic's API spells an answer."""

import json
from collections.abc import Iterator

from llmgate.protocol import Event, Json
from llmgate.testing.anthropic.signatures import sign
from llmgate.testing.formats import Job, Messages
from llmgate.testing.prompts import tokens

_DEFAULT_THOUGHT = "This is simulated thinking."
_PIECE = 7
"""Characters of a tool's arguments in each event, so that pieces end inside keys and strings."""


class AnthropicMessages(Messages):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        thinking = job.request.get("thinking") or {"type": "disabled"}
        # With a budget the model always thinks, and the next request needs that block.
        thought = job.reasoning or (_DEFAULT_THOUGHT if thinking["type"] == "enabled" else "")
        self._thought = "" if thinking["type"] == "disabled" else thought
        shown = "" if thinking.get("display") == "omitted" else self._thought
        self._thinking: list[Json] = [{"type": "thinking", "thinking": shown, "signature": sign(shown)}]
        self._thinking *= bool(self._thought)

    def opening(self) -> Iterator[Event]:
        begun: Json = {"content": [], "stop_reason": None, "usage": self._counts() | {"output_tokens": 1}}
        yield self._event("message_start", message=self.whole() | begun)
        yield self._event("ping")
        for block in self._thinking:
            yield self._start(0, block | {"thinking": "", "signature": ""})
            for word in tokens(block["thinking"]):
                yield self._delta(0, type="thinking_delta", thinking=word)
            yield self._delta(0, type="signature_delta", signature=block["signature"])
            yield self._event("content_block_stop", index=0)
        if self.job.text():
            yield self._start(len(self._thinking), {"type": "text", "text": ""})

    def delta(self, index: int, text: str) -> Event:
        return self._delta(len(self._thinking), type="text_delta", text=text)

    def closing(self) -> Iterator[Event]:
        whole = self.whole()
        for index, block in enumerate(whole["content"]):
            if block["type"] == "tool_use":
                yield self._start(index, block | {"input": {}})
                yield self._event("ping")
                arguments = json.dumps(block["input"]) if block["input"] else ""
                for piece in ["", *(arguments[at : at + _PIECE] for at in range(0, len(arguments), _PIECE))]:
                    yield self._delta(index, type="input_json_delta", partial_json=piece)
            if block["type"] != "thinking":
                yield self._event("content_block_stop", index=index)
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield self._event("message_delta", delta=stop, usage=self._counts())
        yield self._event("message_stop")

    def error(self, body: Json) -> Iterator[Event]:
        yield Event.sse(body, "error")

    def whole(self) -> Json:
        whole = super().whole()
        said = [block for block in whole["content"] if block["type"] == "text" or not self.job.truncated]
        return whole | {"content": [*self._thinking, *said], "usage": self._counts()}

    def _counts(self) -> Json:
        job = self.job
        called = sum(1 + len(arguments.split()) for _, _, arguments in job.tool_calls if not job.truncated)
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens - job.cache_written_tokens,
            "cache_creation_input_tokens": job.cache_written_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "output_tokens": len(self._thought.split()) + len(job.texts[0]) + called,
        }

    def _start(self, index: int, block: Json) -> Event:
        return self._event("content_block_start", index=index, content_block=block)

    def _delta(self, index: int, **delta: str) -> Event:
        return self._event("content_block_delta", index=index, delta=delta)
