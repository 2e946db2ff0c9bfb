"""The options and the hooks."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from msgspec import Meta
from opentelemetry import trace

from llmgate import Call, CallNext, Count, Reply, Seconds, Stage, checked, hookimpl
from llmgate_otel.export import Export
from llmgate_otel.propagation import parent_of, with_trace_headers
from llmgate_otel.spans import CallSpans

_NAME = "llmgate"


class Otel:
    """Traces each call, its waits and its attempts with OpenTelemetry."""

    stage = Stage.GUARD.before  # Before `log` observes, and outside the plugins that edit a reply.

    @checked
    def __init__(
        self,
        endpoint: str | None = None,
        headers: Mapping[str, str] | None = None,
        service_name: str | None = None,
        sample_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None,
        flush_seconds: Seconds = 3,
        trust_clients: bool = False,
        content: bool = False,
        content_chars: Count = 16_000,
    ) -> None:
        self._export = Export(endpoint, headers or {}, service_name, sample_ratio, flush_seconds, trust_clients)
        self._trust_clients = trust_clients
        self._content_chars = content_chars if content else 0
        self._tracer = trace.get_tracer(_NAME)
        self._key = f"otel.{id(self)}"

    @hookimpl
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._export.provider() as provider:
            self._tracer = provider.get_tracer(_NAME)
            yield

    @hookimpl
    def check(self) -> list[str]:
        return self._export.warnings()

    @hookimpl
    @asynccontextmanager
    async def handle(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        spans = self._spans_of(call)
        if spans.content:
            spans.content.begin(call)
        async with AsyncExitStack() as stack:
            reply = await _enter(stack, spans.span, call, call_next)
            yield spans.content.watched(call, reply) if spans.content else reply

    @hookimpl
    @asynccontextmanager
    async def attempt(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as stack:
            attempt = stack.enter_context(self._spans_of(call).attempt(call))
            reply = await _enter(stack, attempt.span, with_trace_headers(call, attempt.span), call_next)
            attempt.translation = reply.headers.get("x-llmgate-translation")
            yield reply

    @hookimpl
    def observe(self, call: Call) -> None:
        # The spans end once the other observers have left their notes, such as the cost.
        asyncio.get_running_loop().call_soon(self._spans_of(call).end, call, time.time())

    def _spans_of(self, call: Call) -> CallSpans:
        """They begin with the first hook that sees the call. For one that is refused early, that is `observe`."""
        spans: CallSpans | None = call.shared.get(self._key)
        if spans is None:
            parent = parent_of(call, trusted=self._trust_clients)
            spans = call.shared[self._key] = CallSpans(self._tracer, call, parent, self._content_chars)
        return spans


async def _enter(stack: AsyncExitStack, span: trace.Span, call: Call, call_next: CallNext) -> Reply:
    """The span is current only until the reply begins, because the code that reads it may be the host's."""
    # An exception's message may quote the prompt.
    with trace.use_span(span, record_exception=False, set_status_on_exception=False):
        return await stack.enter_async_context(call_next(call))
