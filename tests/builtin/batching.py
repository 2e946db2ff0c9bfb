"""A gateway in front of simulated servers that batch, in virtual time."""

import asyncio
import contextlib
import functools
import time
from types import SimpleNamespace

from llmgate import Backend, Caller, Gateway
from llmgate.testing import Hardware, Recorder, SimulatedServer, run_in_virtual_time

BACKGROUND = {"x-llmgate-priority": "background"}
SLOW = {"prefill_rate": 2000, "kv_tokens": 100_000}


def virtual(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        run_in_virtual_time(test(*arguments, **named))

    return run


def server(kind="vllm", ranks=1, metrics=True, **hardware):
    def answer(body):
        return "word " * body.get("max_tokens", 5)

    hardware = Hardware(**SLOW | hardware)
    options = {"context": 1 << 20, "tokens_per_event": 10, "answer": answer}
    return SimulatedServer(kind=kind, hardware=hardware, ranks=ranks, metrics=metrics, **options)


def text(topic, tokens):
    return f"{topic} " + "abc " * (tokens - 1)


@contextlib.asynccontextmanager
async def pool(*servers, plugins=(), **settings):
    entries = [entry if isinstance(entry, tuple) else (entry, {}) for entry in servers]
    backends = [Backend(app=app, name=chr(ord("a") + i), **options) for i, (app, options) in enumerate(entries)]
    recorder = Recorder()
    gateway = Gateway(backends, [*plugins, recorder], open=True, **settings)

    async def ask(*texts, caller="ann", headers=None, stream=True, path="/v1/chat/completions", **fields):
        """Returns the attempt, and the seconds to the first event and to the end."""
        messages = [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(texts)]
        prompt = {"input": texts[0]} if path in ("/v1/embeddings", "/v1/responses") else {"messages": messages}
        body, began = {"model": "sim", "stream": stream, **prompt, **fields}, time.monotonic()
        caller = Caller(caller) if isinstance(caller, str) else caller
        async with gateway.submit(path, body, caller=caller, headers=headers or {}) as reply:
            first = time.monotonic() - began
            async for _ in reply.events():
                pass
        return SimpleNamespace(
            attempt=reply.attempt, on=reply.backend.name, first=first, whole=time.monotonic() - began
        )

    def flood(count, tokens=2000, topic="flood", **options):
        return asyncio.gather(*(ask(text(f"{topic}{number}", tokens), **options) for number in range(count)))

    async with gateway.lifespan():
        yield SimpleNamespace(gateway=gateway, ask=ask, flood=flood, records=recorder.records)
        status = (await gateway.status())["slots"]
        assert not status["waiting"]
        assert not any(status["in_use"].values())
