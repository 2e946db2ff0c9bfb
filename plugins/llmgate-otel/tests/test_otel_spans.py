import asyncio
import logging
from contextlib import asynccontextmanager

import pytest
from llmgate_otel import Otel

from llmgate import Backend, Claim, Gateway, GatewayError, Stage, State, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, check_plugin, until
from tests.dialects import PATHS, ask, request
from tests.support import hang_up, off, queue_reaches, read_until

AUTH = {"use": "auth", "keys": [{"name": "web", "key": "right"}]}


def said(span, *names):
    return tuple(span.attributes.get(name) for name in names)


@pytest.mark.parametrize("stream", [False, True])
async def test_each_dialect_gives_a_call_and_an_attempt(collector, stream):
    async with collector.rig(server := SimulatedServer(answer="One two three")) as test:
        for dialect in PATHS:
            assert (await ask(test.url, dialect, stream=stream)).text == "One two three"
    assert len(collector.spans) == 8
    calls, attempts = collector.named("llmgate "), collector.named("chat sim")
    for dialect, call, attempt, record, sent in zip(PATHS, calls, attempts, test.records, server.requests, strict=True):
        assert (call.name, call.kind, call.parent, call.service) == (f"llmgate {dialect}", "SERVER", "", "llmgate")
        assert said(call, "llmgate.request_id", "llmgate.outcome", "url.path") == (record.id, "ok", PATHS[dialect])
        assert record.notes["trace_id"] == call.trace
        assert (attempt.kind, attempt.parent) == ("CLIENT", call.id)
        assert call.start <= attempt.start < attempt.end <= call.end
        assert sent.headers["traceparent"].startswith(f"00-{call.trace}-{attempt.id}-")
        assert {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "llama.cpp",
            "gen_ai.request.model": "sim",
            "gen_ai.request.max_tokens": 100,
            "gen_ai.usage.input_tokens": record.usage.prompt_tokens,
            "gen_ai.usage.output_tokens": 3,
            "server.address": "127.0.0.1",
        }.items() <= attempt.attributes.items()
        assert ("gen_ai.response.time_to_first_chunk" in attempt.attributes) == stream
    assert b"Hello" not in collector.raw and b"two three" not in collector.raw


async def test_operations_have_the_conventions_names(collector):
    bodies = {"/v1/completions": "prompt", "/api/generate": "prompt", "/v1/embeddings": "input", "/api/embed": "input"}
    async with collector.rig(SimulatedServer()) as test:
        for path, field in bodies.items():
            assert (await test.client.post(path, json={"model": "sim", field: "Hi"})).status_code == 200
    assert (len(collector.named("text_completion sim")), len(collector.named("embeddings sim"))) == (2, 2)


async def test_a_wait_ends_where_its_attempt_begins_or_with_a_hang_up(collector):
    async with collector.rig(server := SimulatedServer(slots=1)) as test:
        server.script(Answer(hold=(hold := asyncio.Event())))
        first = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        leaves = asyncio.create_task(test.chat())
        await queue_reaches(test.gateway, 1)
        await hang_up(leaves)
        await until(lambda: test.records)
        stays = asyncio.create_task(test.chat())
        await queue_reaches(test.gateway, 1)
        hold.set()
        await asyncio.gather(first, stays)
    (_, left, stayed), (in_vain, wait) = collector.named("llmgate"), collector.named("wait")
    assert (in_vain.parent, wait.parent) == (left.id, stayed.id)
    assert said(left, "llmgate.outcome", "llmgate.status") == ("cancelled", 499) and not left.failed
    assert said(in_vain, "llmgate.wait.reason", "llmgate.wait.admitted") == ("slot", False)
    assert said(wait, "llmgate.wait.reason", "llmgate.wait.admitted") == ("slot", True)
    assert wait.attributes["llmgate.wait.detail"] and in_vain.attributes["llmgate.wait.detail"]
    assert wait.start < wait.end == pytest.approx(collector.named("chat")[-1].start, abs=1000)


async def test_a_refused_call_has_a_span_and_its_trace_id_is_logged(collector, caplog):
    caplog.set_level(logging.INFO, "llmgate.calls")
    async with collector.rig(SimulatedServer(), plugins=[AUTH]) as test:
        await test.chat()
        test.client.headers.update({"authorization": "Bearer right", "x-request-id": "ticket-7"})
        await test.client.post(PATHS["chat"], content=b"{")
        await test.chat(model="missing")
    calls = collector.named("")
    assert [call.attributes["llmgate.status"] for call in calls] == [401, 400, 404]
    assert said(calls[0], "error.type", "llmgate.caller") == ("invalid_api_key", None)
    assert said(calls[2], "llmgate.client_request_id", "llmgate.caller") == ("ticket-7", "web")
    assert all(f'trace_id="{call.trace}"' in caplog.text for call in calls)
    assert b"right" not in collector.raw


async def test_a_stream_that_breaks_fails_and_one_that_is_left_does_not(collector):
    async with collector.rig(server := SimulatedServer()) as test:
        server.script(Answer("a b c", after=2, hold=asyncio.Event()), Answer("a b c", after=2, fault="error"))
        async with test.stream() as reply:
            await read_until(reply.aiter_lines(), "b")
        await until(lambda: test.records)
        await test.chat(stream=True)
    for left, broken in (collector.named("llmgate"), collector.named("chat")):
        assert (left.attributes["llmgate.outcome"], left.failed) == ("cancelled", False)
        assert (broken.attributes["llmgate.outcome"], broken.failed) == ("failed", True)
        assert broken.message and broken.attributes["error.type"]


async def test_a_fallback_names_both_models(collector):
    servers = SimulatedServer(answer=Refusal(500)), SimulatedServer(["small"])
    async with collector.rig(*servers, plugins=[{"use": "failover", "fallbacks": {"sim": ["small"]}}]) as test:
        await test.chat()
    assert [(span.name, span.failed) for span in collector.named("chat")] == [("chat sim", True), ("chat small", False)]
    assert said(collector.root(), "gen_ai.request.model", "llmgate.notes.fallback") == ("sim", "small")


async def test_a_call_that_is_translated_after_a_404_shows_both_requests(collector):
    async with collector.rig(SimulatedServer(kind="openai", routes=["chat"])) as test:
        reply = await test.client.post(PATHS["messages"], json=request("messages"))
    refused, served = sorted(collector.named("chat"), key=lambda span: span.attributes["llmgate.attempt"])
    assert said(refused, "http.response.status_code", "error.type", "llmgate.backend") == (404, "no_route", "a")
    way = reply.headers["x-llmgate-translation"]
    assert served.attributes["llmgate.translation"] == collector.root().attributes["llmgate.notes.translate.way"] == way


async def test_a_hedge_is_in_its_calls_trace(collector):
    stuck = SimulatedServer(answer=Answer(hold=asyncio.Event()))
    plugins = [*off("health"), {"use": "failover", "grace": 0.01}]
    known = {"models": ["sim"]}
    async with collector.rig((stuck, known), (other := SimulatedServer(), known), plugins=plugins) as test:
        call = asyncio.create_task(test.chat())
        await until(lambda: stuck.active)
        test.gateway.pool.set_state(test.gateway.pool.get("a"), State.DOWN)
        await call
    lost, won = collector.named("chat")
    assert (lost.message, won.failed) == ("another backend answered first", False)
    assert lost.parent == won.parent == collector.root().id
    assert won.id in other.requests[0].headers["traceparent"]


async def test_each_part_has_a_span(collector):
    async with collector.rig(server := SimulatedServer(kind="ollama")) as test:
        await test.chat(n=3)
    assert [span.parent for span in collector.named("chat")] == [collector.root().id] * 3
    sent = {each.headers["traceparent"].split("-")[2] for each in server.requests}
    assert sent == {span.id for span in collector.named("chat")}


async def test_a_call_that_a_plugin_submits_is_a_child_and_a_plugins_refusal_fails_the_attempt(collector):
    class Judge:
        @hookimpl
        def attempt(self, call, call_next):
            if call.claim.background:
                return call_next(call)
            return self

        async def __aenter__(self):
            async with gateway.submit(PATHS["chat"], chat_body(), claim=Claim(background=True)):
                raise GatewayError(403, "No.", code="judged")

        async def __aexit__(self, *exc_info):
            pass

    gateway = Gateway([Backend(app=SimulatedServer())], [Otel(collector.url), Judge()])
    async with gateway.lifespan():
        with pytest.raises(GatewayError):
            async with gateway.submit(PATHS["chat"], chat_body()):
                pass
    (outer, inner), (refused, served) = collector.named("llmgate"), collector.named("chat")
    assert outer == collector.root() and (outer.kind, inner.parent) == ("INTERNAL", refused.id)
    assert (refused.failed, refused.attributes["error.type"]) == (True, "judged")
    assert inner.attributes["llmgate.background"] is True and "server.address" not in served.attributes


async def test_a_background_response_continues_the_clients_trace(collector):
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    async with collector.rig(SimulatedServer()) as test:
        await test.client.post(PATHS["responses"], json=request("responses", background=True), headers=headers)
        await until(lambda: len(test.records) == 2)
    assert [span.trace for span in collector.spans] == ["a" * 32] * 3


async def test_odd_values_lose_no_span_and_export_no_text(collector, caplog):
    body = b'{"model":"sim","messages":[{"role":"user","content":"\\ud800"}],"seed":%d,"top_p":"private"}' % 2**70
    async with collector.rig(SimulatedServer()) as test:
        await test.client.post(PATHS["chat"], content=body)
        await test.client.post(PATHS["chat"], content=b'{"model":"\\ud800%b"}' % (b"m" * 1000))
    _, unknown = collector.named("llmgate")
    assert len(unknown.attributes["gen_ai.request.model"]) == 512
    assert b"private" not in collector.raw
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_a_call_that_is_handled_twice_has_one_span_with_the_notes_of_later_observers(collector, tmp_path):
    class Twice:
        stage = Stage.GUARD.before

        @hookimpl
        @asynccontextmanager
        async def handle(self, call, call_next):
            async with call_next(call), call_next(call) as reply:
                yield reply

    ledger = {"use": "ledger", "prices": {"sim": {"input": 0, "output": 1_000_000}}}
    settings = {"directory": tmp_path}
    async with collector.rig(SimulatedServer(answer="a b"), plugins=[Twice(), ledger], settings=settings) as test:
        await test.chat()
    assert [span.parent for span in collector.named("chat")] == [collector.root().id] * 2
    assert float(collector.root().attributes["llmgate.notes.cost.amount"]) == 4


async def test_it_keeps_the_contract(collector):
    await check_plugin(Otel(collector.url, content=True))
    assert collector.named("chat")
