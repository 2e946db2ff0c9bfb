"""Writes an answer as Ollama's /api/chat and /api/generate do."""

import time
from datetime import UTC, datetime

from llmgate import Call
from llmgate.builtin.translate.answers.writer import Block, Writer
from llmgate.builtin.translate.hub import Hub
from llmgate.protocol import NDJSON, OLLAMA, OLLAMA_CHAT, OLLAMA_EMBED, Event, Json


class OllamaWriter(Writer):
    content_type = NDJSON

    def __init__(self, call: Call, hub: Hub, prompt_tokens: int) -> None:
        super().__init__(call, hub, prompt_tokens)
        self._began = time.time()

    def whole(self) -> Json:
        calls = list(map(self._tool_call, self.calls))
        return (
            _line(self._call, self.text_of("text"), thinking=self.text_of("reasoning"), tool_calls=calls) | self._end()
        )

    def _added(self, block: Block, piece: str) -> None:
        if block.kind != "tool_call":
            said = _line(self._call, piece) if block.kind == "text" else _line(self._call, thinking=piece)
            self.events.append(Event.line(said))

    def _stopped(self, block: Block) -> None:
        if block.kind == "tool_call" and not block.cut:
            self.events.append(Event.line(_line(self._call, tool_calls=[self._tool_call(block)])))

    def _ended(self) -> None:
        self.events.append(Event.line(_line(self._call) | self._end()))

    def _tool_call(self, block: Block) -> Json:
        function = {"index": self.calls.index(block), "name": self._hub.tools.named(block.name).name}
        return {"id": block.id, "function": function | {"arguments": block.valid_arguments()}}

    def _end(self) -> Json:
        """The times are the gateway's own. Clients divide by them, so none is 0."""
        now, started = time.time(), self._call.record.started
        seconds = {"total": now - started, "prompt_eval": self._began - started, "eval": now - self._began}
        times = {f"{name}_duration": max(int(spent * 1e9), 1) for name, spent in seconds.items()}
        reason = "stop" if self.ending.reason == "tool_calls" else self.ending.reason
        return OLLAMA.with_usage({"done": True, "done_reason": reason} | times, self.usage)


def load_answer(call: Call) -> Json:
    """For a request that only loads or unloads the model, which other servers do by themselves."""
    if not call.generates:
        return {
            "model": call.requested_model,
            "embeddings" if call.route.operation is OLLAMA_EMBED else "embedding": [],
        }
    return _line(call) | {"done": True, "done_reason": "unload" if call.get("keep_alive") in (0, "0", "0s") else "load"}


def _line(call: Call, text: str = "", **more: object) -> Json:
    said = {name: value for name, value in more.items() if value}
    if call.route.operation is OLLAMA_CHAT:
        said = {"message": {"role": "assistant", "content": text} | said}
    else:
        said["response"] = text
    return {"model": call.requested_model, "created_at": datetime.now(UTC), **said, "done": False}
