"""How a simulated answer is spelled in each dialect."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llmgate.protocol import DONE, NDJSON, SSE, Event, Json
from llmgate.testing.prompts import tokens


@dataclass
class Job:
    """One call, as it is worked on."""

    request: Json
    kind: str
    texts: list[list[str]]
    """The tokens of each choice."""
    tool_calls: list[tuple[str, str, str]]
    """Id, name and arguments."""
    reasoning: str
    truncated: bool
    prompt_tokens: int
    cached_tokens: int = 0
    cache_written_tokens: int = 0
    prefill: float = 0.0
    aborted: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    def text(self, index: int = 0) -> str:
        return "".join(self.texts[index])


class Chat:
    media_type = SSE

    def __init__(self, job: Job) -> None:
        self.job = job
        self.model = job.request.get("model")
        self._unsent = [len(job.text(index)) for index in range(len(job.texts))]
        # vLLM gives the reason with the last text, unless an end-of-text token came after it.
        self._ends_early = job.kind == "vllm" and job.truncated and not job.tool_calls

    def opening(self) -> Iterator[Event]:
        for index in range(len(self.job.texts)):
            reasoning = {"reasoning_content": self.job.reasoning} if self.job.reasoning else {}
            yield self._chunk(index, {"role": "assistant", "content": None, **reasoning})

    def delta(self, index: int, text: str) -> Event:
        self._unsent[index] -= len(text)
        return self._chunk(index, {"content": text}, "length" if self._ends_early and not self._unsent[index] else None)

    def closing(self) -> Iterator[Event]:
        job, wants_usage = self.job, (self.job.request.get("stream_options") or {}).get("include_usage")
        for index in range(len(job.texts)):
            for number, call in enumerate(self._tool_calls()):
                yield self._chunk(index, {"tool_calls": [call | {"index": number}]})
            if job.aborted or not self._ends_early:
                yield self._chunk(index, {}, self._finish(), {} if wants_usage else self._timings(index))
            if wants_usage and (job.kind == "llama.cpp" or index == len(job.texts) - 1):
                yield Event.sse(self._head(True) | {"choices": [], "usage": self._usage(index)} | self._timings(index))
        yield DONE

    def error(self, body: Json) -> Iterator[Event]:
        yield Event.sse(body if "error" in body else {"error": body})
        if self.job.kind in ("vllm", "sglang"):
            yield DONE

    def whole(self) -> Json:
        choices = [{"index": i, **self._said(i), "finish_reason": self._finish()} for i in range(len(self.job.texts))]
        return self._head(False) | {"choices": choices, "usage": self._usage(0)} | self._timings(0)

    def _said(self, index: int) -> Json:
        message: Json = {"role": "assistant", "content": self.job.text(index) or None}
        extras = {"tool_calls": self._tool_calls(), "reasoning_content": self.job.reasoning}
        return {"message": message | {key: value for key, value in extras.items() if value}}

    def _tool_calls(self) -> list[Json]:
        return [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in self.job.tool_calls
        ]

    def _finish(self) -> str:
        if self.job.aborted:
            return "abort"
        return "length" if self.job.truncated else "tool_calls" if self.job.tool_calls else "stop"

    def _head(self, chunk: bool) -> Json:
        kind = "chat.completion.chunk" if chunk else "chat.completion"
        return {"id": f"chatcmpl-{self.job.id}", "object": kind, "created": int(time.time()), "model": self.model}

    def _chunk(self, index: int, delta: Json, finish: str | None = None, more: Json | None = None) -> Event:
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return Event.sse(self._head(True) | {"choices": [choice]} | (more or {}))

    def _usage(self, index: int) -> Json:
        job = self.job
        made = len(job.texts[index]) if job.kind == "llama.cpp" else sum(map(len, job.texts))
        read = job.prompt_tokens
        counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        details = None if job.kind == "vllm" else {"cached_tokens": job.cached_tokens}  # It needs a flag to tell.
        return counts | {"prompt_tokens_details": details}

    def _timings(self, index: int) -> Json:
        job = self.job
        timings = {"cache_n": job.cached_tokens, "prompt_n": job.prompt_tokens - job.cached_tokens}
        spent = {"prompt_ms": job.prefill * 1000, "predicted_n": len(job.texts[index])}
        return {"timings": timings | spent} if job.kind == "llama.cpp" else {}


class Completions(Chat):
    def opening(self) -> Iterator[Event]:
        yield from ()

    def _said(self, index: int) -> Json:
        return {"text": self.job.text(index), "logprobs": None}

    def _head(self, chunk: bool) -> Json:
        return super()._head(chunk) | {"object": "text_completion"}

    def _chunk(self, index: int, delta: Json, finish: str | None = None, more: Json | None = None) -> Event:
        choice = {"index": index, "text": delta.get("content", ""), "finish_reason": finish}
        return Event.sse(self._head(True) | {"choices": [choice]} | (more or {}))


class LlamaCompletion(Completions):
    def delta(self, index: int, text: str) -> Event:
        return Event.sse({"index": index, "content": text, "stop": False})

    def closing(self) -> Iterator[Event]:
        yield Event.sse(self.whole() | {"content": ""})

    def whole(self) -> Json:
        return {"index": 0, "content": self.job.text(), "stop": True, "model": self.model} | self._timings(0)


class Messages(Chat):
    def opening(self) -> Iterator[Event]:
        message: Json = self.whole() | {"content": [], "stop_reason": None}
        yield self._event("message_start", message=message | {"usage": message["usage"] | {"output_tokens": 0}})
        if self.job.text():
            yield self._event("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def delta(self, index: int, text: str) -> Event:
        return self._event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self) -> Iterator[Event]:
        whole = self.whole()
        for index, block in enumerate(whole["content"]):
            if block["type"] == "tool_use":
                yield self._event("content_block_start", index=index, content_block=block | {"input": {}})
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                yield self._event("content_block_delta", index=index, delta=delta)
            yield self._event("content_block_stop", index=index)
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield self._event("message_delta", delta=stop, usage={"output_tokens": whole["usage"]["output_tokens"]})
        yield self._event("message_stop")

    def error(self, body: Json) -> Iterator[Event]:
        yield Event.sse(body.get("error", body), "error")

    def whole(self) -> Json:
        job = self.job
        content: list[Json] = [{"type": "text", "text": job.text()}] if job.text() else []
        content += [{"type": "tool_use", "id": i, "name": n, "input": json.loads(a)} for i, n, a in job.tool_calls]
        usage = {"input_tokens": job.prompt_tokens - job.cached_tokens, "cache_read_input_tokens": job.cached_tokens}
        return {
            "id": f"msg_{job.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}.get(self._finish()),
            "stop_sequence": None,
            "usage": usage | {"output_tokens": len(job.texts[0])},
        }

    def _event(self, kind: str, **fields: Any) -> Event:
        return Event.sse({"type": kind, **fields}, kind)


class Responses(Chat):
    _number = -1

    def opening(self) -> Iterator[Event]:
        begun: Json = self.whole() | {"status": "in_progress", "output": [], "usage": None}
        yield self._event("response.created", response=begun)
        yield self._event("response.in_progress", response=begun)
        if self.job.text():
            item = self._items()[0]
            yield self._event("response.output_item.added", output_index=0, item=item | {"content": []})
            yield self._event("response.content_part.added", **self._place(), part=item["content"][0] | {"text": ""})

    def delta(self, index: int, text: str) -> Event:
        return self._event("response.output_text.delta", **self._place(), delta=text, logprobs=[])

    def closing(self) -> Iterator[Event]:
        for index, item in enumerate(self._items()):
            if item["type"] == "message":
                yield self._event("response.output_text.done", **self._place(), text=self.job.text(), logprobs=[])
                yield self._event("response.content_part.done", **self._place(), part=item["content"][0])
            else:
                yield self._event("response.output_item.added", output_index=index, item=item | {"arguments": ""})
                place = {"item_id": item["id"], "output_index": index}
                yield self._event("response.function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("response.output_item.done", output_index=index, item=item)
        yield self._event("response.completed", response=self.whole())

    def whole(self) -> Json:
        job, made = self.job, len(self.job.texts[0])
        usage = {"input_tokens": job.prompt_tokens, "output_tokens": made, "total_tokens": job.prompt_tokens + made}
        return {
            "id": f"resp_{job.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if job.truncated and job.kind == "vllm" else "completed",
            "output": self._items(),
            "usage": usage | {"input_tokens_details": {"cached_tokens": job.cached_tokens}},
        }

    def _items(self) -> list[Json]:
        job, done = self.job, {"status": "completed"}
        part = {"type": "output_text", "text": job.text(), "annotations": []}
        message: Json = {"id": f"msg_{job.id}", "type": "message", "role": "assistant", "content": [part]}
        calls = [
            {"id": f"fc_{i}", "type": "function_call", "call_id": i, **self._named(name), "arguments": arguments}
            for i, name, arguments in job.tool_calls
        ]
        return [item | done for item in ([message] if job.text() else []) + calls]

    def _named(self, name: str) -> Json:
        """A script names a tool in a namespace as `namespace__tool`. The answer gives the two apart."""
        for space in self.job.request.get("tools") or ():
            for tool in space.get("tools", ()) if space.get("type") == "namespace" else ():
                if name == f"{space['name']}__{tool['name']}":
                    return {"name": tool["name"], "namespace": space["name"]}
        return {"name": name}

    def _place(self) -> Json:
        return {"item_id": f"msg_{self.job.id}", "output_index": 0, "content_index": 0}

    def _event(self, kind: str, **fields: Any) -> Event:
        self._number += 1
        fields["sequence_number"] = self._number
        if self.job.kind == "llama.cpp":
            fields = {k: v for k, v in fields.items() if k not in ("sequence_number", "output_index", "content_index")}
        return Event.sse({"type": kind, **fields}, kind)


class Ollama(Completions):
    media_type = NDJSON

    def opening(self) -> Iterator[Event]:
        for word in tokens(self._thinking()):
            yield Event.line(self._line("", done=False, thinking=word))

    def delta(self, index: int, text: str) -> Event:
        return Event.line(self._line(text, done=False))

    def closing(self) -> Iterator[Event]:
        for call in self._tool_calls():
            yield Event.line(self._line("", done=False, tool_calls=[call]))
        yield Event.line(self.whole() | self._line("", done=True))

    def error(self, body: Json) -> Iterator[Event]:
        yield Event.line({"error": body["error"]["message"]})

    def whole(self) -> Json:
        counts = {"prompt_eval_count": self.job.prompt_tokens, "eval_count": len(self.job.texts[0])}
        line = self._line(self.job.text(), done=True, thinking=self._thinking(), tool_calls=self._tool_calls())
        return line | {"done_reason": "stop"} | counts

    def _thinking(self) -> str:
        return (
            self.job.reasoning if "messages" in self.job.request and self.job.request.get("think") is not False else ""
        )

    def _tool_calls(self) -> list[Json]:
        return [
            {"id": call_id, "function": {"index": index, "name": name, "arguments": json.loads(arguments)}}
            for index, (call_id, name, arguments) in enumerate(self.job.tool_calls)
            if "messages" in self.job.request
        ]

    def _line(self, text: str, *, done: bool, **extras: Any) -> Json:
        message = {"role": "assistant", "content": text} | {key: value for key, value in extras.items() if value}
        said = {"message": message} if "messages" in self.job.request else {"response": text}
        return {"model": self.model, **said, "done": done}


FORMATS: dict[str, type[Chat]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
    "/completion": LlamaCompletion,
    "/infill": LlamaCompletion,
    "/api/chat": Ollama,
    "/api/generate": Ollama,
}
