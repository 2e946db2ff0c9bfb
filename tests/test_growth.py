import asyncio
import gc
import itertools
import json
import logging
import sys

import pytest

from llmgate import Backend, Gateway
from llmgate.builtin.slots.ranks import conversations, rank
from llmgate.stores.memory import LocalHints


class Canned:
    """A transport and its response, with none of a simulated server's cost."""

    def __init__(self, status=200):
        self.status, self.headers, self.pieces = status, {}, [b"", b'{"choices":[]}']

    async def send(self, request):
        await asyncio.sleep(0)
        return Canned(500 if b"fail" in request.body else 200)

    async def read(self, timeout):
        return self.pieces.pop()

    async def aclose(self, finished=False):
        pass


@pytest.mark.parametrize("kind", ["llama.cpp", pytest.param("vllm", marks=pytest.mark.slow)])
async def test_memory_levels_off_over_unique_prompts_failures_and_hang_ups(kind, caplog, monkeypatch):
    caplog.set_level(logging.ERROR, "llmgate")
    backends = [Backend(transport=Canned(), models=["sim"], slots=4, kind=kind) for _ in range(2)]
    numbers, statuses = itertools.count(), set()

    async def call(number):
        model = f"absent-{number}" if number % 101 == 0 else "sim"
        body = json.dumps({"model": model, "prompt": f"{number} {'fail' * (number % 17 == 0)}"}).encode()
        messages = [{"type": "http.disconnect"}] * (number % 13 == 0) + [{"type": "http.request", "body": body}]

        async def receive():
            return messages.pop() if messages else await asyncio.Event().wait()

        async def send(message):
            statuses.add(message.get("status"))

        headers = [(b"x-session-id", b"%d" % number)]
        await gateway({"type": "http", "method": "POST", "path": "/completions", "headers": headers}, receive, send)

    async def client(until):
        while (number := next(numbers)) < until:
            await call(number)

    async def blocks_after(calls):
        await asyncio.gather(*(client(calls) for _ in range(24)))
        for _ in range(3):
            await asyncio.sleep(0)
        gc.collect()
        return sys.getallocatedblocks(), len(asyncio.all_tasks())

    plugins = [{"use": "failover", "pause": 0}, {"use": "log", "batch_seconds": 0}]
    # Each of these bounded tables is full within the first round.
    monkeypatch.setattr(conversations, "MOST_TURNS", 2000)
    monkeypatch.setattr(rank, "KV_TOKENS_GUESS", 5000)
    gateway = Gateway(backends, [*plugins, {"use": "calls", "most_bytes": 1 << 20}], open=True)
    gateway.stores.hints = LocalHints(2000)
    async with gateway.lifespan():
        assert [backend.token_scheduled for backend in backends] == [kind == "vllm"] * 2
        (early, early_tasks), (late, late_tasks) = await blocks_after(10_000), await blocks_after(50_000)
    assert statuses == {200, 404, 500, None}
    # A leak of one object a call would be 40,000.
    assert late - early < 10_000
    assert late_tasks == early_tasks
