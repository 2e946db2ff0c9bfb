import asyncio
import re
from pathlib import Path

import pytest
from fastapi import FastAPI
from opentelemetry import trace
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

from llmgate import Backend, Gateway
from llmgate.testing import Refusal, SimulatedServer, chat_body, loopback_client, serve

PAGE = Path(__file__).parents[3] / "docs/otel.md"


async def ask_mounted(provider, servers, body, *, instrumented=True):
    gateway = Gateway([Backend(name=name, app=server) for name, server in servers.items()], ["otel", "vote"])
    app = FastAPI(lifespan=gateway.lifespan)
    app.mount("/llm", gateway)
    if instrumented:
        FastAPIInstrumentor.instrument_app(app)
    await ask(app, provider, body)
    assert await gateway.check() == []


async def ask(app, provider, body):
    async with serve(app) as host, loopback_client(host.url) as client:
        assert (await client.post("/llm/v1/chat/completions", json=body)).status_code == 200
    await asyncio.to_thread(provider.force_flush)


@pytest.mark.parametrize("instrumented", [True, False], ids=["the instrumentation", "FastAPI's own spans"])
async def test_a_mounted_call_with_a_retry_is_one_trace(collector, host_provider, instrumented):
    servers = {"a": SimulatedServer(answer=Refusal(500, "It quotes the prompt.")), "b": SimulatedServer()}
    await ask_mounted(host_provider, servers, chat_body(stream=True), instrumented=instrumented)
    root, (call,), attempts = collector.root(), collector.named("llmgate"), collector.named("chat sim")
    assert (root.kind, call.kind, call.parent, call.failed) == ("SERVER", "INTERNAL", root.id, False)
    assert [(span.parent, span.failed) for span in attempts] == [(call.id, True), (call.id, False)]
    for span, server in zip(attempts, servers.values(), strict=True):
        assert server.requests[0].headers["traceparent"].startswith(f"00-{root.trace}-{span.id}-")
    assert b"quotes the prompt" not in collector.raw


async def test_a_mounted_vote_is_one_trace(collector, host_provider):
    servers = {name: SimulatedServer(answer=text) for name, text in zip("abc", ("Yes", "No", "Yes"), strict=True)}
    await ask_mounted(host_provider, servers, chat_body(redundancy=3))
    (call,), ballots = collector.named("llmgate"), collector.named("chat sim")
    assert call.parent == collector.root().id
    assert {span.attributes["llmgate.backend"]: span.parent for span in ballots} == dict.fromkeys("abc", call.id)
    assert (call.attributes["llmgate.notes.vote.asked"], call.attributes["llmgate.notes.vote.agreed"]) == (3, 2)


async def test_submit_joins_the_hosts_span_and_leaves_it_current(collector, host_provider):
    gateway = Gateway([Backend(app=SimulatedServer())], ["otel"])
    async with gateway.lifespan():
        with host_provider.get_tracer("host").start_as_current_span("nightly") as span:
            async with gateway.submit("/v1/chat/completions", chat_body(stream=True)) as reply:
                assert {trace.get_current_span() async for _ in reply.events()} == {span}
    await asyncio.to_thread(host_provider.force_flush)
    assert (collector.root().name, len(collector.spans)) == ("nightly", 3)


async def test_the_example_on_the_page_runs(collector, host_provider, tmp_path, monkeypatch):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    monkeypatch.chdir(tmp_path)
    async with serve(SimulatedServer(), lifespan="off") as backend:
        Path("llmgate.toml").write_text(f'backends = ["{backend.url}"]')
        exec(code, names := {})
        await ask(names["app"], host_provider, chat_body())
    assert collector.named("llmgate")[0].parent == collector.root().id
