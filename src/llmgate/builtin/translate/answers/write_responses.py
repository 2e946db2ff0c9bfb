"""Writes an answer as OpenAI's Responses API does."""

import time

from llmgate import Call
from llmgate.builtin.translate import opaque
from llmgate.builtin.translate.answers.writer import Block, Writer, malformed, new_id
from llmgate.builtin.translate.hub import Hub
from llmgate.builtin.translate.tools import CUSTOM_FIELD
from llmgate.protocol import COMPACTION, RESPONSES, SUMMARY_PREFIX, Event, Json, response_object

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of text: the prefix of its item's id, the names of its events, and the field that places its part.
# Reasoning is written as a summary, which is the form that every client shows.
_TEXTS = {
    "text": ("msg", "content_part", "output_text", "content_index"),
    "reasoning": ("rs", "reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}


class ResponsesWriter(Writer):
    def __init__(self, call: Call, hub: Hub, prompt_tokens: int) -> None:
        super().__init__(call, hub, prompt_tokens)
        self._response = response_object(call.requested_model, call.body)
        self._output: list[Json] = []
        self._number = self._index = -1
        self._place: Json = {}
        """Where the deltas of the open block belong. Empty if it is written only once it is whole."""

    def begin(self) -> None:
        self._event("created", response=self._response)
        self._event("in_progress", response=self._response)

    def resume(self, sent: list[Event], text: str) -> None:
        events = [event.json() or {} for event in sent]
        self._response["id"] = next((e["response"]["id"] for e in events if "response" in e), self._response["id"])
        self._number = max((event.get("sequence_number", 0) for event in events), default=-1)
        if item := next((event["item"] for event in events if "item" in event), None):
            block = self.new("text")
            block.pieces, block.sent = [text], 1
            self._index, self._place = 0, {"item_id": item["id"], "output_index": 0, "content_index": 0}
            if not any("part" in event for event in events):
                self._event("content_part.added", **self._place, part=_part(block, ""))

    def whole(self) -> Json:
        reason = _INCOMPLETE.get(self.ending.reason)
        end = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {"status": "completed"}
        response = self._response | end | {"completed_at": None if reason else int(time.time()), "output": self._output}
        response = RESPONSES.with_usage(response, self.usage)
        response["usage"]["input_tokens_details"]["cache_write_tokens"] = self.ending.cache_writes
        return response

    def _started(self, block: Block) -> None:
        self._place = {}
        if block.kind != "tool_call":
            prefix, part, _, position = _TEXTS[block.kind]
            self._add_item(self._item(block, new_id(prefix), None))
            self._place[position] = 0
            self._event(f"{part}.added", **self._place, part=_part(block, ""))
        elif self._hub.tools.named(block.name).kind == "function":
            self._add_item(self._item(block, new_id("fc"), None))

    def _added(self, block: Block, piece: str) -> None:
        if block.kind == "text":
            self._event("output_text.delta", **self._place, delta=piece, logprobs=[])
        elif self._place:
            step = "reasoning_summary_text" if block.kind == "reasoning" else "function_call_arguments"
            self._event(f"{step}.delta", **self._place, delta=piece)

    def _stopped(self, block: Block) -> None:
        if block.kind != "tool_call":
            _, part, step, _ = _TEXTS[block.kind]
            self._event(
                f"{step}.done", **self._place, text=block.text, **({"logprobs": []} if block.kind == "text" else {})
            )
            self._event(f"{part}.done", **self._place, part=_part(block, block.text))
        elif not self._place:
            return None if block.cut else self._write_whole_call(block)
        elif not block.cut:
            name = self._hub.tools.named(block.name).name
            self._event("function_call_arguments.done", **self._place, name=name, arguments=block.text)
        item = self._item(block, self._place["item_id"], block.text)
        self._end_item(item | {"status": "incomplete"} if block.cut else item, keep=not block.cut)
        return None

    def _ended(self) -> None:
        self._event("incomplete" if self.ending.reason in _INCOMPLETE else "completed", response=self.whole())

    def _item(self, block: Block, item_id: str, text: str | None) -> Json:
        """`text` is None while it is in progress."""
        parts, status = ([], "in_progress") if text is None else ([_part(block, text)], "completed")
        if block.kind == "text":
            return {"id": item_id, "type": "message", "status": status, "role": "assistant", "content": parts}
        if block.kind == "reasoning":
            # The text is only in the summary, where plugins can see it.
            signature = block.signed and {name: value for name, value in block.signed.items() if name != "thinking"}
            kept = {} if text is None else {"encrypted_content": opaque.pack(signature)}
            return {"id": item_id, "type": "reasoning", "summary": parts} | kept
        call = {"id": item_id, "type": "function_call", "status": status, "arguments": text or ""}
        return call | self._named(block)

    def _named(self, block: Block) -> Json:
        tool = self._hub.tools.named(block.name)
        return {"call_id": block.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})

    def _write_whole_call(self, block: Block) -> None:
        if self._hub.tools.named(block.name).kind == "tool_search":
            item = {"id": new_id("tsc"), "type": "tool_search_call", "call_id": block.id, "execution": "client"}
            self._add_item(item | {"status": "in_progress", "arguments": {}})
            return self._end_item(item | {"status": "completed", "arguments": block.valid_arguments()})
        item, text = {"id": new_id("ctc"), "type": "custom_tool_call"} | self._named(block), _custom_input(block)
        self._add_item(item | {"status": "in_progress", "input": ""})
        self._event("custom_tool_call_input.delta", **self._place, delta=text)
        self._event("custom_tool_call_input.done", **self._place, input=text)
        return self._end_item(item | {"status": "completed", "input": text})

    def _add_item(self, item: Json) -> None:
        self._index += 1
        self._place = {"item_id": item["id"], "output_index": self._index}
        self._event("output_item.added", output_index=self._index, item=item)

    def _end_item(self, item: Json, *, keep: bool = True) -> None:
        self._event("output_item.done", output_index=self._index, item=item)
        self._output += [item] if keep else []

    def _event(self, step: str, **fields: object) -> None:
        self._number += 1
        name = f"response.{step}"
        self.events.append(Event.sse({"type": name, "sequence_number": self._number, **fields}, name))


class CompactionWriter(ResponsesWriter):
    """Writes the model's summary as exactly one item."""

    def whole(self) -> Json:
        response = super().whole()
        if self._call.route.operation is not COMPACTION:
            return response
        return {name: response[name] for name in ("id", "created_at", "output", "usage")} | {
            "object": "response.compaction"
        }

    def _started(self, block: Block) -> None:
        pass

    def _added(self, block: Block, piece: str) -> None:
        pass

    def _stopped(self, block: Block) -> None:
        pass

    def _ended(self) -> None:
        if self.ending.reason != "stop" or not (summary := self.text_of("text").strip()):
            raise malformed("is no whole summary, and the client would lose its conversation to it")
        item = {"id": new_id("cmp"), "type": "compaction", "encrypted_content": SUMMARY_PREFIX + summary}
        self._add_item(item)
        self._end_item(item)
        self._event("completed", response=self.whole())


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(block: Block) -> str:
    """A model may give the one argument another name, or write the text with no JSON around it."""
    arguments = block.arguments() or {}
    texts = [arguments[CUSTOM_FIELD]] if CUSTOM_FIELD in arguments else list(arguments.values())
    return texts[0] if len(texts) == 1 and isinstance(texts[0], str) else block.text
