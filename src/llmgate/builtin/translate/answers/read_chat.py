"""Reads a chat completion, whole or in chunks."""

from typing import Any

from llmgate import Usage
from llmgate.builtin.translate.answers.writer import Block, Ending, Reason, Writer, malformed
from llmgate.protocol import OPENAI, Json, encode

_REASONS: dict[str, Reason] = {"length": "length", "model_length": "length", "content_filter": "content_filter"}


class ChatReader:
    def __init__(self, writer: Writer, repeated: str = "") -> None:
        """`repeated` is the start of the answer that the request gave, if a whole answer would say that again."""
        self._writer, self._repeated = writer, repeated
        self._calls: dict[object, Block] = {}
        """The latest tool call at each index."""
        self._ids: dict[Block, object] = {}
        self._ending: Ending | None = None
        self._usage: Usage | None = None
        self._cache_writes = 0
        self._refused = False

    def read_whole(self, answer: Json) -> None:
        choice = answer["choices"][0]
        message = choice["message"]
        if isinstance(message.get("content"), str):
            message["content"] = message["content"].removeprefix(self._repeated)
        message["tool_calls"] = [call | {"index": n} for n, call in enumerate(message.get("tool_calls") or ())]
        self.read(
            answer | {"choices": [{**choice, "delta": message, "finish_reason": choice.get("finish_reason") or "stop"}]}
        )

    def read(self, chunk: Json) -> None:
        for choice in chunk.get("choices") or ():
            self._read_delta(choice.get("delta") or {})
            if reason := choice.get("finish_reason"):
                stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's and SGLang's names.
                self._ending = Ending(_REASONS.get(reason, "stop"), None, 0, stop if isinstance(stop, str) else None)
        if chunk.get("usage") or chunk.get("timings"):
            usage = OPENAI.usage_of(encode({name: chunk.get(name) for name in ("usage", "timings")}))
            self._usage = usage if usage.prompt_tokens or usage.completion_tokens else self._usage
            writes = ((chunk.get("usage") or {}).get("prompt_tokens_details") or {}).get("cache_write_tokens")
            self._cache_writes = writes if type(writes) is int else self._cache_writes

    def end(self) -> None:
        """Usage comes after the finish reason, so the answer ends only with the stream."""
        if (ending := self._ending) is None:
            raise malformed("ended with no finish reason")
        ending.usage, ending.cache_writes = self._usage, self._cache_writes
        ending.reason = "content_filter" if self._refused else ending.reason
        self._writer.end(ending)

    def _read_delta(self, delta: Json) -> None:
        writer = self._writer
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            writer.write("reasoning", reasoning)
        if isinstance(content := delta.get("content"), list):
            self._read_parts(content)
        elif content:
            writer.write("text", content)
        if refusal := delta.get("refusal"):
            self._refused = True
            writer.write("text", refusal)
        for piece in delta.get("tool_calls") or ():
            self._read_call(piece)

    def _read_parts(self, parts: list[Json]) -> None:
        """As Mistral writes them."""
        for part in parts:
            if part["type"] == "thinking":
                self._writer.write("reasoning", "".join(inner["text"] for inner in part["thinking"]))
            else:
                self._writer.write("text", part["text"])

    def _read_call(self, piece: Json) -> None:
        """Some servers give every call the index 0, or none. Then a new id, or a name after whole arguments, is one."""
        function, index, call_id = piece.get("function") or {}, piece.get("index"), piece.get("id")
        name, arguments = function.get("name") or "", _as_text(function.get("arguments"))
        block = self._calls.get(index)
        if block is not None and name:
            other_id = call_id and self._ids[block] and call_id != self._ids[block]
            block = None if other_id or (arguments.strip() and block.arguments() is not None) else block
        if block is None:
            block = self._calls[index] = self._writer.new("tool_call")
            self._ids[block] = call_id
        if block.sent < 0:
            block.id = block.id or str(call_id or "")
            block.name += name if name != block.name else ""
        block.extra = piece.get("extra_content") or block.extra
        self._writer.add(block, arguments)


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else "" if arguments is None else encode(arguments).decode()
