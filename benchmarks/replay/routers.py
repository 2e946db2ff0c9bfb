"""The routers. Each published policy is written from its description, and sees each server's true state at once."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope
from starlette.types import Send as SendMessage

from benchmarks.replay.workloads import BLOCK, Job, Send
from llmgate import Backend, Caller, Gateway, GatewayError
from llmgate.protocol import DONE, Event
from llmgate.testing.batching import BatchingEngine, Sequence
from llmgate.testing.metadata import vllm_metrics

Engines = list[BatchingEngine]
Policy = Callable[[Engines, Sequence], BatchingEngine]
Router = Callable[[Engines], AbstractAsyncContextManager[Send]]

_SECONDS_BETWEEN_CHUNKS = 4  # A chunk for each token would only make the run slower.


def _cache_aware(engines: Engines, call: Sequence) -> BatchingEngine:
    """vllm-router's and SGLang's, with their command-line defaults."""
    loads, best = [e.calls for e in engines], max(engines, key=lambda e: (e.cached(call), -e.calls))
    uneven = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
    return best if not uneven and best.cached(call) > 0.3 * call.prompt else min(engines, key=lambda e: e.calls)


def _llm_d(engines: Engines, call: Sequence) -> BatchingEngine:
    """The Kubernetes endpoint picker's default weights: prefix 3, queue 2, cache use 2."""
    low, high = min(len(e.waiting) for e in engines), max(len(e.waiting) for e in engines)

    def score(e: BatchingEngine) -> float:
        queue = (high - len(e.waiting)) / max(high - low, 1)
        return 3 * e.cached(call) / call.prompt + 2 * queue - 2 * e.used_tokens / e.hardware.kv_tokens

    return max(engines, key=score)


POLICIES: dict[str, Policy] = {
    "least connections": lambda engines, call: min(engines, key=lambda e: e.calls),
    "cache aware": _cache_aware,
    "llm-d": _llm_d,
    "Dynamo": lambda engines, call: min(engines, key=lambda e: e.backlog - e.cached(call) + e.used_tokens),
    "LMetric": lambda engines, call: min(
        engines, key=lambda e: (e.backlog + call.prompt - e.cached(call)) * (e.calls + 1)
    ),
}


def by_policy(choose: Policy) -> Router:
    @asynccontextmanager
    async def router(engines: Engines) -> AsyncIterator[Send]:
        shuffled, now = random.Random(0).sample, asyncio.get_running_loop().time

        async def send(job: Job) -> None:
            call = Sequence(list(job.blocks), job.prompt, job.output)
            choose(shuffled(engines, len(engines)), call).submit(call)
            await call.first.wait()
            job.first_token = now()
            await call.done.wait()
            job.ended = now()

        yield send

    return router


@asynccontextmanager
async def through_llmgate(engines: Engines) -> AsyncIterator[Send]:
    """The whole gateway, with default settings. It sees only what a default vLLM shows over HTTP."""
    jobs: list[Job] = []
    backends = [Backend(app=_vllm(engine, jobs), name=f"s{number}") for number, engine in enumerate(engines)]
    gateway, now = Gateway(backends, [{"use": "log", "enabled": False}], open=True), asyncio.get_running_loop().time

    async def send(job: Job) -> None:
        jobs.append(job)
        messages = messages_of(job, lambda block: f"{block:15} " * (BLOCK // 4))
        body = {"model": "m", "seed": len(jobs) - 1, "stream": True, "messages": messages}
        with suppress(GatewayError):  # It counts as lost.
            async with gateway.submit("/v1/chat/completions", body, caller=Caller(job.caller)) as reply:
                async for _ in reply.events():
                    job.first_token = job.first_token or now()
            job.ended = now()

    async with gateway.lifespan():
        yield send


def messages_of(job: Job, text_of: Callable[[int], str]) -> list[dict[str, str]]:
    """A message for each block."""
    system = [text_of(block) for block in job.blocks if block < 0]
    rest = [text_of(block) for block in job.blocks[len(system) :]] or [f"Question {job.arrived}"]
    messages = [{"role": "system", "content": "".join(system)}] if system else []
    return messages + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(rest)]


def _vllm(engine: BatchingEngine, jobs: list[Job]) -> ASGIApp:
    """It finds a call's blocks by its `seed`, and so need not read the prompt."""

    async def app(scope: Scope, receive: Receive, send: SendMessage) -> None:
        async def write(*events: Event, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"".join(e.raw for e in events), "more_body": more})

        if scope["path"] != "/v1/chat/completions":
            return await _page(engine, scope["path"])(scope, receive, send)
        body = (await receive())["body"]
        fields = dict(re.findall(rb'"(seed|cache_salt)": ?"?(\w+)', body[:200] + body[-200:]))
        job = jobs[int(fields[b"seed"])]
        blocks: list[Hashable] = [(fields.get(b"cache_salt"), block) for block in job.blocks]
        engine.submit(call := Sequence(blocks, job.prompt, job.output))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await call.first.wait()
        sent = 0
        while sent < job.output:
            if (made := job.output if call.done.is_set() else engine.made(call)) > sent:
                await write(_chunk({"content": "word" * (made - sent)}))
                sent = made
            with suppress(TimeoutError):
                await asyncio.wait_for(call.done.wait(), _SECONDS_BETWEEN_CHUNKS)
        usage = {"prompt_tokens": job.prompt, "completion_tokens": job.output}
        counted = Event.sse({"choices": [], "usage": usage})
        return await write(_chunk({}, "stop"), counted, DONE, more=False)

    return app


def _page(engine: BatchingEngine, path: str) -> Response:
    if path == "/v1/models":
        return JSONResponse({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 262_144}]})
    if path == "/metrics":
        return PlainTextResponse(vllm_metrics([engine], "m"))
    return Response(status_code=200 if path == "/health" else 404)


def _chunk(delta: dict[str, Any], finish: str | None = None) -> Event:
    return Event.sse({"model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


ROUTERS: dict[str, Router] = {name: by_policy(each) for name, each in POLICIES.items()} | {"llmgate": through_llmgate}
