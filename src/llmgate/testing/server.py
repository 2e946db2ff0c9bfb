import asyncio
import json
import random
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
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
from llmgate.testing.anthropic.answers import AnthropicMessages
from llmgate.testing.anthropic.prompt import MarkedCache, prompt_blocks
from llmgate.testing.anthropic.rules import messages_refusal
from llmgate.testing.anthropic.service import header_refusal, page_of_models
from llmgate.testing.engine import Engine, Tokens, encode
from llmgate.testing.formats import FORMATS, Chat, Job
from llmgate.testing.metadata import describe, error_body, overflow_message, vllm_metrics
from llmgate.testing.other_routes import other_route
from llmgate.testing.prompts import prompt_words, tokens, words
from llmgate.testing.script import Answer, Received, Refusal
from llmgate.testing.strict import chat_refusal, overflow_refusal

Step = Answer | Refusal | str
Pace = Callable[[int], Awaitable[None]]
"""Returns once that many tokens of the answer have been made."""
DEFAULT_ANSWER = "This is a simulated answer. No model was asked."
_COUNT = "/v1/messages/count_tokens"
_ROUTE_NAMES = {route.path: route.name for route in MODEL_ROUTES} | {"/api/show": "ollama", _COUNT: "messages"}
_PROBED = ("/props", "/api/version", "/health", "/ready", "/is_sleeping", "/is_paused", "/metrics", "/v1/loads")


class SimulatedServer:
    """A model server with no model, as an ASGI app. A token is a word, and a rate of None takes no time.

    It answers as scripted, then as `answer` says: one step for every call, or a function of the request's JSON.
    """

    def __init__(
        self,
        models: Sequence[str] = ("sim",),
        *,
        kind: Literal["llama.cpp", "vllm", "ollama", "sglang", "openai", "anthropic"] = "llama.cpp",
        routes: Sequence[str] | None = None,
        strict: bool = False,
        slots: int | None = 4,
        context: int = 32768,
        max_output: int = 64000,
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
        if unknown := set(routes or ()) - set(_ROUTE_NAMES.values()):
            raise ValueError(f"no route is named {min(unknown)!r}")
        self.routes = routes
        self.strict = strict
        self.max_output = max_output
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
        self.refusals: deque[Refusal] = deque(maxlen=10_000)
        """Each error status that it gave to a POST, scripted or not."""
        self.active = 0
        """The slots asked of it now, by running and waiting calls together."""
        self.peak = 0
        self.hang_ups = 0
        self.computed_tokens = 0
        """Prompt tokens that were not in its cache."""
        self._script: deque[Step] = deque()
        self._marked = MarkedCache()

    def script(self, *steps: Step) -> None:
        """What to do with the next calls, in order."""
        self._script.extend(steps)

    def count(self, request: dict[str, Any]) -> int:
        """The tokens in a request's prompt."""
        return len(self._prompt(request))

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
        if outcome is None and (request.method, path, self.kind) == ("GET", "/v1/models", "anthropic"):
            page = page_of_models(self.models, request.query_params, self.context, self.max_output)
            outcome = page if isinstance(page, Refusal) else JSONResponse(page)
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
            outcome = self._absent(request) or self._invalid(request, fields) or await self._work(request, fields, send)
        if isinstance(outcome, Refusal):
            if request.method == "POST":
                self.refusals.append(outcome)
            if outcome.hold is not None:
                await outcome.hold.wait()
            error = error_body(self.kind, outcome.status, outcome.message, outcome.code)
            outcome = JSONResponse(error, outcome.status, outcome.headers)
        if outcome is not None:
            await outcome(request.scope, request.receive, send)

    def _rendered(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Ollama drops messages from the front until the rest fits, but never the last."""
        messages = [list(words(message)) for message in fields["messages"]]
        while len(messages) > 1 and sum(map(len, messages)) > self.context:
            del messages[0]
        return {"_debug_info": {"rendered_template": " ".join(map(" ".join, messages))}}

    def _gatekeeper(self, request: Request) -> Response | Refusal | None:
        if self.loading:
            return Refusal(503, "Loading model")
        if self.kind == "anthropic":
            return header_refusal(request.headers, self.api_key)
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return Refusal(401, f"Incorrect API key: {request.headers.get('authorization')}")
        return None

    def _absent(self, request: Request) -> Response | Refusal | None:
        """The 404, if it has no such route."""
        path, posted = request.url.path, request.method == "POST"
        name = _ROUTE_NAMES.get(path)
        if self.kind == "anthropic":
            return None if posted and name == "messages" else Refusal(404, "Not found")
        if self.routes is None:
            return None if posted and path != _COUNT and (name or path == "/tokenize") else Refusal(404, "Not Found")
        if posted and (name in self.routes or (path == "/tokenize" and self.kind != "openai")):
            return None
        return JSONResponse({"detail": "Not Found"}, 404)

    def _invalid(self, request: Request, fields: dict[str, Any]) -> Refusal | None:
        path = request.url.path
        if self.kind == "anthropic":
            refusal = messages_refusal(fields, request.headers, self.max_output, counting=path == _COUNT)
            return refusal or (None if fields["model"] in self.models else Refusal(404, f"model: {fields['model']}"))
        return chat_refusal(fields) if self.strict and path == "/v1/chat/completions" else None

    def _prompt(self, fields: dict[str, Any]) -> Tokens:
        if self.kind == "anthropic":
            return encode(word for block in prompt_blocks(fields) for word in block.words)
        return encode(prompt_words(fields))

    async def _work(self, request: Request, fields: dict[str, Any], send: Send) -> Response | Refusal | None:
        path, rank = request.url.path, request.headers.get("x-data-parallel-rank", "")
        if not rank.isdecimal() or (self.kind, path) == ("vllm", "/v1/responses"):
            rank = ""
        elif int(rank) >= max(len(self.ranks), 1):
            return Refusal(400, f"data_parallel_rank {rank} is out of range [0, {max(len(self.ranks), 1)}).")
        prompt = self._prompt(fields)
        if path == _COUNT:
            return JSONResponse({"input_tokens": len(prompt)})
        if path == "/tokenize":
            ids = list(map(ord, prompt if self.kind == "vllm" else encode(tokens(fields.get("content", "")))))
            return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": self.context})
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
        if (
            self.strict
            and self.kind != "anthropic"
            and (refusal := overflow_refusal(fields, len(prompt), self.context))
        ):
            return refusal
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
                writer = (AnthropicMessages if self.kind == "anthropic" else FORMATS.get(path, Chat))(job)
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
        return JSONResponse(writer.whole()) if path in FORMATS else other_route(path, fields, job)

    def _job(self, fields: dict[str, Any], answer: Answer, count: int, prompt_tokens: int) -> Job:
        text = answer.text if answer.text is not None else "" if answer.tool_calls else DEFAULT_ANSWER
        last = (fields.get("messages") or [{}])[-1]
        if last.get("role") == "assistant" and (self.kind == "llama.cpp" or fields.get("continue_final_message")):
            text = text.removeprefix(str(last["content"]))
        limit = fields.get("max_tokens") or fields.get("max_output_tokens")
        limit = limit or (None if self.kind == "ollama" else fields.get("max_completion_tokens"))
        limit, prefix = (fields["max_tokens"], "toolu") if self.kind == "anthropic" else (limit, "call")
        seed = fields.get("seed") or 0
        texts = [tokens(text.replace("{seed}", str(seed + index))) for index in range(count)]
        calls = [
            (f"{prefix}_{random.getrandbits(64):x}", name, given if isinstance(given, str) else json.dumps(given))
            for name, given in answer.tool_calls
        ]
        truncated = limit is not None and len(texts[0]) > limit
        return Job(fields, self.kind, [t[:limit] for t in texts], calls, answer.reasoning, truncated, prompt_tokens)

    @asynccontextmanager
    async def _in_slot(self, model: str, job: Job, prompt: Tokens, width: int, answer: Answer) -> AsyncIterator[None]:
        async with self.engine.slot(model, prompt, width) as (slot, job.cached_tokens):
            if self.kind == "anthropic":
                job.cached_tokens, job.cache_written_tokens = self._marked.use(job.request)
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


def _joined(events: Iterable[Event]) -> bytes:
    return b"".join(event.raw for event in events)
