import asyncio
import logging

import pytest
from llmgate_otel import Otel
from opentelemetry import trace

from llmgate import Backend, ConfigError, Gateway
from llmgate.testing import Answer, SimulatedServer, chat_body, rig, serve, until
from tests.support import raw_server

TRACE, PARENT = "a" * 16 + "0" * 15 + "1", "b" * 16  # Any sampler that goes by this id takes it.
AUTH = {"use": "auth", "keys": [{"name": "web", "key": "right"}]}


def from_client(flags):
    return {"traceparent": f"00-{TRACE}-{PARENT}-{flags}", "tracestate": "theirs=1", "baggage": "user=private"}


async def submit(gateway):
    async with gateway.submit("/v1/chat/completions", chat_body()):
        pass


async def test_a_client_cannot_hide_its_call_or_pass_on_its_state(collector):
    async with collector.rig(server := SimulatedServer()) as test:
        test.client.headers.update(from_client("00"))
        await test.chat()
    root, sent = collector.root(), server.requests[0].headers
    assert (root.trace, root.parent, root.state) == (TRACE, PARENT, "")
    assert sent["traceparent"] == f"00-{TRACE}-{collector.named('chat')[0].id}-01"
    assert not sent["tracestate"] and "baggage" not in sent and b"private" not in collector.raw


@pytest.mark.parametrize("by_variable", [False, True])
async def test_a_client_cannot_force_sampling(collector, monkeypatch, by_variable):
    if by_variable:
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
        monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "1e-15")
    async with collector.rig(server := SimulatedServer(), **({} if by_variable else {"sample_ratio": 1e-15})) as test:
        test.client.headers.update(from_client("01"))
        await test.chat()
    assert collector.spans == [] and "trace_id" not in test.records[0].notes
    assert server.requests[0].headers["traceparent"].endswith("-00")


async def test_a_trusted_client_decides(collector):
    async with collector.rig(server := SimulatedServer(), trust_clients=True, sample_ratio=0) as test:
        for flags in ("00", "01"):
            test.client.headers.update(from_client(flags))
            await test.chat()
    assert ["trace_id" in record.notes for record in test.records] == [False, True]
    assert collector.root().state == server.requests[1].headers["tracestate"] == "theirs=1"


async def test_a_client_with_no_key_or_a_bad_header_starts_a_new_trace(collector, caplog):
    async with collector.rig(SimulatedServer(), plugins=[AUTH]) as test:
        test.client.headers.update(from_client("01"))
        assert (await test.chat()).status_code == 401
        test.client.headers.update({"x-api-key": "right", "traceparent": "0" * 2000, "tracestate": "no state"})
        assert (await test.chat()).status_code == 200
    assert [(span.parent, span.trace == TRACE) for span in collector.named("llmgate")] == [("", False)] * 2
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_the_standard_variables_are_read_and_nothing_global_is_set(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-token=t")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    async with rig(SimulatedServer(), plugins=["otel"]) as test:
        await test.chat()
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    assert (collector.root().service, collector.headers[0]["x-token"]) == ("edge", "t")


@pytest.mark.parametrize("variable", [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")])
async def test_the_standard_variables_turn_it_off(collector, monkeypatch, variable):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(*variable)
    async with rig(server := SimulatedServer(), plugins=["otel"]) as test:
        test.client.headers.update(from_client("01"))
        assert (await test.chat()).status_code == 200
    assert collector.spans == [] and "trace_id" not in test.records[0].notes
    assert server.requests[0].headers["traceparent"] == from_client("01")["traceparent"]


async def test_check_warns_if_spans_go_nowhere():
    (warning,) = await Gateway([Backend(app=SimulatedServer())], ["otel"]).check()
    assert "no spans are sent" in warning


async def test_grpc_is_refused(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(ConfigError, match="http/protobuf"):
        await Gateway([], ["otel"]).start()


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint": "collector:4318"},
        {"endpoint": "http://me:secret@collector"},
        {"endpoint": "http://collector?key=secret"},
        {"headers": {"x-key": "secret\n"}},
        {"sample_ratio": 2},
    ],
)
def test_a_bad_option_is_named_and_not_quoted(options):
    with pytest.raises(ConfigError, match=next(iter(options))) as caught:
        Otel(**options)
    assert "secret" not in str(caught.value)


async def test_a_silent_collector_does_not_hold_up_a_stop(caplog, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
    async with raw_server(lambda wire: wire.closed()) as url:
        gateway = Gateway([Backend(app=SimulatedServer())], [Otel(url, flush_seconds=0.05)])
        await submit(gateway)
        async with asyncio.timeout(20):
            await gateway.stop()
    assert "did not take the last spans" in caplog.text


async def test_a_call_that_runs_across_a_reload_keeps_its_spans(collector, tmp_path):
    async with serve(server := SimulatedServer(), lifespan="off") as backend:

        def write(name):
            otel = f'use = "otel", endpoint = "{collector.url}", service_name = "{name}", headers.x-token = "{name}"'
            (tmp_path / "llmgate.toml").write_text(f'backends = ["{backend.url}"]\nplugins = [{{ {otel} }}]')

        write("old")
        server.script(Answer(hold=(hold := asyncio.Event())))
        async with (gateway := Gateway.from_toml(tmp_path / "llmgate.toml")).lifespan():
            await gateway.reload()
            running = asyncio.create_task(submit(gateway))
            await until(lambda: server.active)
            write("new")
            await gateway.reload()
            await submit(gateway)
            hold.set()
            await running
    assert [span.service for span in collector.named("")] == ["old", "old", "new", "new"]
    assert {headers["x-token"] for headers in collector.headers} == {"old", "new"}
