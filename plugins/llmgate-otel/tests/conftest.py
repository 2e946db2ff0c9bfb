import asyncio
import contextlib
import os
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from llmgate.testing import rig, serve


class Collector:
    """An OTLP receiver."""

    def __init__(self):
        self.url, self.raw, self.headers, self.spans = "", b"", [], []
        self.app = Starlette(routes=[Route("/v1/traces", self._receive, methods=["POST"])])

    async def _receive(self, request):
        self.raw += (body := await request.body())
        self.headers.append(request.headers)
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = _plain(resource.resource.attributes)["service.name"]
            self.spans += [_span(span, service) for scope in resource.scope_spans for span in scope.spans]
        return Response(media_type="application/x-protobuf")

    def named(self, prefix):
        return sorted((span for span in self.spans if span.name.startswith(prefix)), key=lambda span: span.start)

    def root(self):
        """Fails unless the spans are one connected trace."""
        ids = {span.id for span in self.spans}
        (root,) = [span for span in self.spans if span.parent not in ids]
        assert {span.trace for span in self.spans} == {root.trace}
        return root

    @contextlib.asynccontextmanager
    async def rig(self, *servers, plugins=(), settings=(), **options):
        """Every span has arrived once its block has ended."""
        otel = {"use": "otel", "endpoint": self.url, **options}
        async with rig(*servers, plugins=[*plugins, otel], **dict(settings)) as test:
            yield test
            await test.idle()


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def _span(span, service):
    return SimpleNamespace(
        name=span.name,
        service=service,
        kind=span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        state=span.trace_state,
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        failed=span.status.code == span.status.STATUS_CODE_ERROR,
        message=span.status.message,
        attributes=_plain(span.attributes),
    )


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
async def collector():
    async with serve((collector := Collector()).app) as served:
        collector.url = served.url
        yield collector


@pytest.fixture
async def host_provider(collector, monkeypatch):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` works only once in a process.
    yield provider
    await asyncio.to_thread(provider.shutdown)
