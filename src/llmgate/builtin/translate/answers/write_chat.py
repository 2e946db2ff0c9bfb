"""Writes an answer as a chat completion."""

import secrets
import time

from llmgate import Call
from llmgate.builtin.translate.answers.writer import Block, Writer
from llmgate.builtin.translate.hub import REASONING, Hub
from llmgate.protocol import DONE, Event, Json, usage_object

_FIELDS = {"text": "content", "reasoning": REASONING}


class ChatWriter(Writer):
    def __init__(self, call: Call, hub: Hub, prompt_tokens: int) -> None:
        super().__init__(call, hub, prompt_tokens)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": "chat.completion.chunk"} | {
            "created": int(time.time()),
            "model": call.requested_model,
        }
        self._index = -1

    def begin(self) -> None:
        self._chunk({"role": "assistant"})

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text_of("text") or (None if self.calls else "")}
        more = {REASONING: self.text_of("reasoning"), "tool_calls": [_call(block, block.text) for block in self.calls]}
        message |= {"refusal": None} | {name: value for name, value in more.items() if value}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self.ending.reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage()}

    def _started(self, block: Block) -> None:
        if block.kind == "tool_call":
            self._index += 1
            self._chunk({"tool_calls": [{"index": self._index} | _call(block, "")]})

    def _added(self, block: Block, piece: str) -> None:
        if block.kind == "tool_call":
            self._chunk({"tool_calls": [{"index": self._index, "function": {"arguments": piece}}]})
        else:
            self._chunk({_FIELDS[block.kind]: piece})

    def _ended(self) -> None:
        self._chunk({}, self.ending.reason)
        if self._call.wants_usage:
            self.events.append(Event.sse(self._head | {"choices": [], "usage": self._usage()}))
        self.events.append(DONE)

    def _chunk(self, delta: Json, reason: str | None = None) -> None:
        self.events.append(Event.sse(self._head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}))

    def _usage(self) -> Json:
        return usage_object(self.usage, [{"prompt_tokens_details": {"cache_write_tokens": self.ending.cache_writes}}])


def _call(block: Block, arguments: str) -> Json:
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": arguments}}
