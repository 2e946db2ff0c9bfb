import asyncio
import json
import random
import re
import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from itertools import accumulate
from time import monotonic
from typing import Any, Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from llmgate.protocol import Event
from llmgate.routes import MODEL_ROUTES
from llmgate.testing import batching
from llmgate.testing.engine import Engine, Tokens, encode
from llmgate.testing.formats import FORMATS, Chat, Job
from llmgate.testing.metadata import describe, error_body, overflow_message, vllm_metrics
from llmgate.testing.script import Answer, Received, Refusal

Step = Answer | Refusal | str
Pace = Callable[[int], Awaitable[None]]
"""Returns once that many tokens of the answer have been made."""
DEFAULT_ANSWER = "This is a simulated answer. No model was asked."
_ROUTES = {route.path for route in MODEL_ROUTES} | {"/tokenize", "/api/show"}
_PROBED = ("/props", "/api/version", "/health", "/ready", "/is_sleeping", "/is_paused", "/metrics", "/v1/loads")
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


class SimulatedServer:
    """A model server with no model, as an ASGI app. A token is a word, and a rate of None takes no time.

    It answers as scripted, then as `answer` says: one step for every call, or a function of the request's JSON.
    """

    def __init__(
        self,
        models: Sequence[str] = ("sim",),
        *,
        kind: Literal["llama.cpp", "vllm", "ollama", "sglang", "openai"] = "llama.cpp",
        slots: int | None = 4,
        context: int = 32768,
        prefill_rate: float | None = None,
        decode_rate: float | None = None,
        tokens_per_event: int = 1,
        host_cache_tokens: int = 100_000,
        max_models: int | None = None,
        load_seconds: float = 0,
        api_key: str | None = None,
        answer: Step | Callable[[dict[str, Any]], Step] = DEFAULT_ANSWER,
        hardware: batching.Hardware | None = None,
        ranks: int = 1,
        metrics: bool = True,
    ) -> None:
        self.ranks = [batching.BatchingEngine(hardware) for _ in range(ranks)] if hardware else []
        """With `hardware` it batches continuously, and has no use for `slots`, the rates or the host cache."""
        self.metrics = metrics
        self.models = list(models)
        self.kind = kind
        self.slots = slots
        self.context = context
        self.prefill_rate = prefill_rate
        self.decode_rate = decode_rate
        self.tokens_per_event = tokens_per_event
        self.max_models = max_models or (1 if kind == "ollama" else None)
        self.api_key = api_key
        self.answer = answer
        self.loading = False
        """While set, every route answers 503."""
        self.engine = Engine(slots, host_cache_tokens, self.max_models, load_seconds)
        self.requests: deque[Received] = deque(maxlen=10_000)
        self.active = 0
        """The slots asked of it now, by running and waiting calls together."""
        self.peak = 0
        self.hang_ups = 0
        self.computed_tokens = 0
        """Prompt tokens that were not in its cache."""
        self._script: deque[Step] = deque()

    def script(self, *steps: Step) -> None:
        """What to do with the next calls, in order."""
        self._script.extend(steps)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        work, hang_up = asyncio.ensure_future(self._serve(request, body, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
            await asyncio.wait([work, hang_up])
        if not work.cancelled():
            work.result()

    async def _serve(self, request: Request, body: bytes, send: Send) -> None:
        path, outcome = request.url.path, self._gatekeeper(request)
        if outcome is None and request.method == "GET" and (about := describe(self, path, request.url.query)):
            outcome = JSONResponse(about)
        if path == "/metrics" and self.kind == "vllm" and self.ranks and self.metrics:
            outcome = PlainTextResponse(vllm_metrics(self.ranks, self.models[0]))
        if outcome is None and request.method == "GET" and path in _PROBED:
            outcome = Refusal(404, "File Not Found")
        if outcome is None:
            fields = json.loads(body) if body.lstrip().startswith(b"{") else {}
            if fields.get("_debug_render_only") and self.kind == "ollama":
                return await JSONResponse(self._rendered(fields))(request.scope, request.receive, send)
            if path != "/api/show" or "user-agent" in request.headers:
                self.requests.append(Received(path, request.url.query, dict(request.headers), body, fields))
            served = request.method == "POST" and path in _ROUTES
            outcome = await self._work(request, fields, send) if served else Refusal(404, "Not Found")
        if isinstance(outcome, Refusal):
            if outcome.hold is not None:
                await outcome.hold.wait()
            error = error_body(self.kind, outcome.status, outcome.message)
            outcome = JSONResponse(error, outcome.status, outcome.headers)
        if outcome is not None:
            await outcome(request.scope, request.receive, send)

    def _rendered(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Ollama drops messages from the front until the rest fits, but never the last."""
        messages = [list(_words(message)) for message in fields["messages"]]
        while len(messages) > 1 and sum(map(len, messages)) > self.context:
            del messages[0]
        return {"_debug_info": {"rendered_template": " ".join(map(" ".join, messages))}}

    def _gatekeeper(self, request: Request) -> Response | Refusal | None:
        if self.loading:
            return Refusal(503, "Loading model")
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return Refusal(401, f"Incorrect API key: {request.headers.get('authorization')}")
        return None

    async def _work(self, request: Request, fields: dict[str, Any], send: Send) -> Response | Refusal | None:
        path, rank = request.url.path, request.headers.get("x-data-parallel-rank", "")
        if not rank.isdecimal() or (self.kind, path) == ("vllm", "/v1/responses"):
            rank = ""
        elif int(rank) >= max(len(self.ranks), 1):
            return Refusal(400, f"data_parallel_rank {rank} is out of range [0, {max(len(self.ranks), 1)}).")
        prompt = encode(word for name in _PROMPT_FIELDS for word in _words(fields.get(name)))
        if path == "/tokenize":
            tokens = list(map(ord, prompt if self.kind == "vllm" else encode(_tokens(fields.get("content", "")))))
            return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": self.context})
        if path == "/api/show":
            return JSONResponse({"capabilities": ["completion", "tools"], "model_info": {}, "details": {}})
        step = self._script.popleft() if self._script else self.answer(fields) if callable(self.answer) else self.answer
        if isinstance(step, Refusal):
            return step
        model, count = fields.get("model", self.models[0]), 1 if self.kind == "ollama" else fields.get("n") or 1
        if (self.kind != "llama.cpp" or self.max_models) and not {model, f"{model}:latest"} & set(self.models):
            return Refusal(404, f"model '{model}' not found")
        messages = fields.get("messages", [])
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            return Refusal(400, "messages must be a list of objects")
        if "embed" in path and "input" not in fields:
            return Refusal(400, "input is required")
        if len(prompt) > self.context:
            return Refusal(400, overflow_message(self.kind, len(prompt), self.context))
        if self.kind == "vllm" and (fields.get("max_tokens") or 0) > self.context:
            return Refusal(
                400, f"max_tokens={fields['max_tokens']} cannot be greater than max_model_len={self.context}."
            )
        if self.kind == "vllm" and count > 1 and fields.get("temperature") == 0:
            return Refusal(400, f"n must be 1 when using greedy sampling, got {count}.")
        width = count if self.kind == "llama.cpp" else 1
        if width > (self.slots or width):
            return Refusal(400, "n_cmpl cannot be greater than the number of slots")
        answer = Answer(step) if isinstance(step, str) else step
        job = self._job(fields, answer, count, len(prompt))
        self.active += width
        self.peak = max(self.peak, self.active)
        try:
            reading = (
                self._batched(rank, job, prompt) if self.ranks else self._in_slot(model, job, prompt, width, answer)
            )
            async with reading as pace:
                writer = FORMATS.get(path, Chat)(job)
                streams = path in FORMATS and fields.get("stream", path.startswith("/api/"))
                closing = await self._generate(writer, answer, pace, send if streams else None)
        except asyncio.CancelledError:
            self.hang_ups += 1
            raise
        finally:
            self.active -= width
        if streams:  # Only now, so that a client that has the end finds the slot free.
            await send({"type": "http.response.body", "body": closing})
            return None
        if answer.fault and not job.aborted:
            return Refusal(500, "The simulated server failed.")
        return JSONResponse(writer.whole()) if path in FORMATS else _other_route(path, fields, job)

    def _job(self, fields: dict[str, Any], answer: Answer, count: int, prompt_tokens: int) -> Job:
        text = answer.text if answer.text is not None else "" if answer.tool_calls else DEFAULT_ANSWER
        last = (fields.get("messages") or [{}])[-1]
        if last.get("role") == "assistant" and (self.kind == "llama.cpp" or fields.get("continue_final_message")):
            text = text.removeprefix(str(last["content"]))
        limit = fields.get("max_tokens") or fields.get("max_output_tokens")
        limit = limit or (None if self.kind == "ollama" else fields.get("max_completion_tokens"))
        seed = fields.get("seed") or 0
        texts = [_tokens(text.replace("{seed}", str(seed + index))) for index in range(count)]
        calls = [
            (f"call_{random.getrandbits(64):x}", name, given if isinstance(given, str) else json.dumps(given))
            for name, given in answer.tool_calls
        ]
        truncated = limit is not None and len(texts[0]) > limit
        return Job(fields, self.kind, [t[:limit] for t in texts], calls, answer.reasoning, truncated, prompt_tokens)

    @asynccontextmanager
    async def _in_slot(self, model: str, job: Job, prompt: Tokens, width: int, answer: Answer) -> AsyncIterator[None]:
        async with self.engine.slot(model, prompt, width) as (slot, job.cached_tokens):
            await asyncio.sleep(answer.delay)
            computed = len(prompt) - job.cached_tokens
            self.computed_tokens += computed
            if self.prefill_rate:
                job.prefill = computed / self.prefill_rate
                async with self.engine.reading:
                    await asyncio.sleep(job.prefill)
            slot.tokens = prompt
            yield
            slot.tokens = prompt + encode(["assistant", *job.text().split()])

    @asynccontextmanager
    async def _batched(self, number: str, job: Job, prompt: Tokens) -> AsyncIterator[Pace]:
        rank = self.ranks[int(number)] if number else min(self.ranks, key=lambda rank: rank.calls)
        size = rank.hardware.block
        texts = [prompt[end - size : end] for end in range(size, len(prompt) + 1, size)]
        salt: Hashable = job.request.get("cache_salt")
        blocks = list(accumulate(texts, lambda before, text: hash((before, text)), initial=salt))[1:]
        sequence = batching.Sequence(blocks, len(prompt), max(*map(len, job.texts), 1))
        rank.submit(sequence)
        try:
            await sequence.first.wait()
            job.cached_tokens = sequence.cached
            self.computed_tokens += len(prompt) - sequence.cached
            yield partial(rank.wait_for, sequence)
        finally:
            rank.abort(sequence)

    async def _generate(self, writer: Chat, answer: Answer, pace: Pace | None, send: Send | None) -> bytes:
        """Returns what ends the stream."""
        job = writer.job
        started, opening = False, list(writer.opening()) if answer.after or not answer.fault else []
        async with aclosing(self._decode(writer, answer, pace)) as batches:
            async for events in batches:
                if send is not None and not started:
                    headers = [(b"content-type", writer.media_type.encode())]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    events, started = [*opening, *events], True
                if send is not None and events:
                    await send({"type": "http.response.body", "body": _joined(events), "more_body": True})
        if answer.fault == "error":
            return _joined(writer.error(error_body(self.kind, 500, "The simulated server failed.")))
        if answer.fault == "abort":
            job.aborted, job.texts = True, [text[: answer.after] for text in job.texts]
        return b"" if answer.fault == "stop" else _joined(writer.closing())

    async def _decode(self, writer: Chat, answer: Answer, pace: Pace | None) -> AsyncGenerator[list[Event], None]:
        texts, began = writer.job.texts, monotonic()
        length = max(map(len, texts))
        cuts = sorted({0, min(1, length), *range(1, length, self.tokens_per_event), min(answer.after, length), length})
        for start, end in zip(cuts, [*cuts[1:], length], strict=True):
            if start == min(answer.after, length):
                if answer.hold is not None:
                    await answer.hold.wait()
                    began = monotonic() - start / (self.decode_rate or 1)
                if answer.fault == "die":
                    raise ConnectionResetError
                if answer.fault:
                    yield []
                    return
            if pace is not None:
                await pace(end)
            elif self.decode_rate:
                await asyncio.sleep(began + end / self.decode_rate - monotonic())
            yield [writer.delta(index, "".join(text[start:end])) for index, text in enumerate(texts) if text[start:end]]


def _other_route(path: str, fields: dict[str, Any], job: Job) -> Response:
    if path == "/v1/audio/speech":
        return Response(job.text().encode(), media_type="audio/wav")
    if path not in ("/v1/embeddings", "/api/embed"):
        return JSONResponse({"text": job.text()})
    inputs = fields["input"] if isinstance(fields["input"], list) else [fields["input"]]
    vectors = [[zlib.crc32(f"{axis}{text}".encode()) / 2**32 for axis in range(8)] for text in inputs]
    if path == "/api/embed":
        return JSONResponse({"model": fields["model"], "embeddings": vectors, "prompt_eval_count": job.prompt_tokens})
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
    return JSONResponse({"object": "list", "model": fields["model"], "data": data, "usage": usage})


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.split()
    elif isinstance(value, dict):
        for key in sorted(value.keys() - {"type", "cache_control"}, key=lambda key: key != "role"):
            yield from _words(value[key])
    elif isinstance(value, list):
        for item in value:
            yield from _words(item)


def _tokens(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


def _joined(events: Iterable[Event]) -> bytes:
    return b"".join(event.raw for event in events)
