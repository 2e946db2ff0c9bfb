"""Reads an answer of Anthropic's Messages API, whole or as events."""

from llmgate.builtin.translate.answers.writer import CUT, Block, Ending, Reason, Writer, malformed
from llmgate.builtin.translate.requests.to_messages import ANSWER_TOOL
from llmgate.protocol import ANTHROPIC, Json, encode

_REASONS: dict[str, Reason] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "refusal": "content_filter",
}


class MessagesReader:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._blocks: dict[int, Block] = {}
        self._usage: Json = {}
        self._stop: Json = {}

    def read_whole(self, answer: Json) -> None:
        content = answer["content"]
        if _REASONS.get(answer["stop_reason"]) in CUT and content and content[-1]["type"] == "tool_use":
            content.pop()  # Even half a call has an object as its input.
        for event in ANTHROPIC.as_events(answer) or ():
            self.read(event.json() or {})

    def read(self, event: Json) -> None:
        step = event.get("type")
        if step == "content_block_start":
            self._start(event["index"], event["content_block"])
        elif step == "content_block_delta":
            self._add(event["index"], event["delta"])
        elif step == "content_block_stop" and (block := self._blocks.get(event["index"])):
            if block.signed and "thinking" in block.signed:
                block.signed["thinking"] = block.text
            if block.kind == "text" and not block.pieces:  # The tool that stands in for a format had no arguments.
                self._writer.add(block, "{}")
            # A call with no whole arguments yet may have been cut, which only the stop reason tells.
            if block.kind != "tool_call" or block.arguments() is not None:
                self._writer.stop(block)
        elif step in ("message_start", "message_delta"):
            usage = event.get("message", event).get("usage") or {}
            self._usage |= {name: count for name, count in usage.items() if count is not None}
            self._stop |= event.get("delta") or {}

    def end(self) -> None:
        if (reason := self._stop.get("stop_reason")) not in _REASONS:
            raise malformed(f"ended with the stop reason {reason!r}")
        usage, writes = (
            ANTHROPIC.usage_of(encode({"usage": self._usage})),
            self._usage.get("cache_creation_input_tokens"),
        )
        self._writer.end(Ending(_REASONS[reason], usage if usage.prompt_tokens else None, writes or 0))

    def _start(self, index: int, content: Json) -> None:
        kind, writer = content["type"], self._writer
        if kind == "tool_use":
            for earlier in self._blocks.values():
                writer.stop(earlier)
            is_answer = content["name"] == ANSWER_TOOL
            block = writer.new("text") if is_answer else writer.new("tool_call", content["id"], content["name"])
            self._blocks[index] = block
            writer.add(block, encode(content["input"]).decode() if content.get("input") else "")
        elif kind in ("thinking", "redacted_thinking"):
            self._blocks[index] = block = writer.new("reasoning")
            block.signed = dict(content)
            writer.add(block, content.get("thinking", ""))
        elif kind == "text":
            self._add(index, content)
        else:
            raise malformed(f"has a {kind!r} block, which no tool of the request explains")

    def _add(self, index: int, delta: Json) -> None:
        block = self._blocks.get(index)
        if block is None:
            if delta.get("text"):
                self._writer.write("text", delta["text"])
        elif "signature" in delta and block.signed:
            block.signed["signature"] = block.signed.get("signature", "") + delta["signature"]
        else:
            self._writer.add(block, delta.get("thinking") or delta.get("partial_json") or "")
