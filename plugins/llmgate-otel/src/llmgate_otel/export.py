"""Chooses the tracer provider: the host's, or one of the plugin's own that sends spans to a collector."""

import asyncio
import logging
import os
import re
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from llmgate import ConfigError
from llmgate_otel.propagation import IgnoreRemoteParent

logger = logging.getLogger("llmgate.otel")


@dataclass
class Export:
    endpoint: str | None
    headers: Mapping[str, str] = field(repr=False)
    service_name: str | None
    sample_ratio: float | None
    flush_seconds: float
    trust_clients: bool

    def __post_init__(self) -> None:
        if self.endpoint is not None:
            self.endpoint = _traces_url(self.endpoint)
        for name, value in self.headers.items():
            # The exporter would fail only later, and log the value.
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not re.fullmatch(r"[!-~][ -~]*", value):
                raise ConfigError("`headers` has a name or a value that is empty, or that a header cannot hold.")

    def warnings(self) -> list[str]:
        if self._has_own_provider():
            return []
        if not _host_has_provider():
            return ["no spans are sent. Set `endpoint` or OTEL_EXPORTER_OTLP_ENDPOINT, or give the host a provider."]
        if self.headers or self.service_name or self.sample_ratio is not None:
            return ["the host's provider is used, so `headers`, `service_name` and `sample_ratio` have no effect."]
        return []

    @asynccontextmanager
    async def provider(self) -> AsyncIterator[trace.TracerProvider]:
        if not self._has_own_provider():
            yield trace.get_tracer_provider()  # Until the host sets one, this is a proxy for it.
            return
        if not self.endpoint and _setting("PROTOCOL") not in (None, "http/protobuf"):
            raise ConfigError("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which is usually on port 4318.")
        sampler = None if self.sample_ratio is None else ParentBasedTraceIdRatio(self.sample_ratio)
        provider = TracerProvider(sampler, self._resource(), shutdown_on_exit=False)
        if not self.trust_clients:
            provider.sampler = IgnoreRemoteParent(provider.sampler)
        exporter = OTLPSpanExporter(self.endpoint, headers=self.headers)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        try:
            yield provider
        finally:
            # The SDK waits 30 s for a dead collector, and only a daemon thread lets the process end sooner.
            (flushing := threading.Thread(target=provider.shutdown, daemon=True)).start()
            await asyncio.to_thread(flushing.join, self.flush_seconds)
            if flushing.is_alive():
                logger.warning("The collector did not take the last spans in %g s (flush_seconds).", self.flush_seconds)
                exporter.shutdown()  # type: ignore[no-untyped-call]

    def _has_own_provider(self) -> bool:
        in_environment = _setting("ENDPOINT") and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
        return bool(self.endpoint or (in_environment and not _host_has_provider()))

    def _resource(self) -> Resource:
        resource = Resource.create()
        unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
        name = self.service_name or ("llmgate" if unnamed else None)
        return resource.merge(Resource({SERVICE_NAME: name})) if name else resource


def _host_has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None


def _traces_url(endpoint: str) -> str:
    url = urlsplit(endpoint)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ConfigError("`endpoint` must be a URL such as http://collector:4318.")
    if "@" in url.netloc or url.query:  # The exporter logs its URL when it fails.
        raise ConfigError("`endpoint` cannot have a login or a query. Put credentials in `headers`.")
    return endpoint if url.path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
