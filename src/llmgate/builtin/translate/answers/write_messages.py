"""Writes an answer as Anthropic's Messages API does."""

from llmgate import Call
from llmgate.builtin.translate.answers.writer import Block, Writer, new_id
from llmgate.builtin.translate.hub import Hub
from llmgate.builtin.translate.opaque import safe_id
from llmgate.protocol import ANTHROPIC, Event, Json

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(Writer):
    def __init__(self, call: Call, hub: Hub, prompt_tokens: int) -> None:
        super().__init__(call, hub, prompt_tokens)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": call.requested_model}
        self._index = -1

    def begin(self) -> None:
        """The prompt's size is an estimate here. `message_delta` replaces it."""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        self._event("message_start", message=self._head | empty)

    def resume(self, sent: list[Event], text: str) -> None:
        if any((event.json() or {}).get("type") == "content_block_start" for event in sent):
            self._index, self.new("text").sent = 0, 0

    def whole(self) -> Json:
        blocks = [block for block in self.blocks if not block.cut]
        content = [self._block(b, b.text, b.valid_arguments() if b.kind == "tool_call" else {}) for b in blocks]
        return self._head | {"content": content} | self._stop() | {"usage": self._usage()}

    def _started(self, block: Block) -> None:
        self._index += 1
        self._event("content_block_start", index=self._index, content_block=self._block(block, "", {}))

    def _added(self, block: Block, piece: str) -> None:
        kind, field = _DELTAS[block.kind]
        self._event("content_block_delta", index=self._index, delta={"type": kind, field: piece})

    def _stopped(self, block: Block) -> None:
        if block.kind == "tool_call" and not block.cut:
            block.valid_arguments()  # An agent runs a call as soon as its block stops.
        self._event("content_block_stop", index=self._index)

    def _ended(self) -> None:
        self._event("message_delta", delta=self._stop(), usage=self._usage())
        self._event("message_stop")

    def _block(self, block: Block, text: str, arguments: Json) -> Json:
        if block.kind == "tool_call":
            name = self._hub.tools.named(block.name).name
            return {"type": "tool_use", "id": safe_id(block.id), "name": name, "input": arguments}
        return (
            {"type": "text", "text": text}
            if block.kind == "text"
            else {"type": "thinking", "thinking": text, "signature": ""}
        )

    def _stop(self) -> Json:
        reason, text = self.ending.reason, self.ending.stop_text
        if reason == "stop" and text in (self._hub.fields.get("stop") or ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": text}
        return {"stop_reason": _REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage: Json = ANTHROPIC.with_usage({}, self.usage)["usage"]
        writes = min(self.ending.cache_writes, usage["input_tokens"])
        return usage | {"input_tokens": usage["input_tokens"] - writes, "cache_creation_input_tokens": writes}

    def _event(self, step: str, **fields: object) -> None:
        self.events.append(Event.sse({"type": step, **fields}, step))
