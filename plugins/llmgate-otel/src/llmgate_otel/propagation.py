"""What is taken from a client's trace headers, and what a backend is sent. Baggage is neither read nor sent."""

from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Sampler, SamplingResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from llmgate import Call

_W3C = TraceContextTextMapPropagator()
_LONGEST_TRACEPARENT = 128  # The propagator logs each one that is far too long.


def parent_of(call: Call, *, trusted: bool) -> Context:
    """The host's current span, or else the client's. One who was not authenticated cannot add to a trace."""
    current = trace.get_current_span().get_span_context()
    if call.record.caller is None and (current.is_remote or not current.is_valid):
        return Context()
    if current.is_valid:
        return context.get_current()
    headers = {"traceparent": call.headers.get("traceparent", "")[:_LONGEST_TRACEPARENT]}
    if trusted and (state := call.headers.get("tracestate")):
        headers["tracestate"] = state
    return _W3C.extract(headers)


def with_trace_headers(call: Call, span: trace.Span) -> Call:
    # The core forwards the client's `tracestate` unless it is replaced.
    headers = {"tracestate": ""} if "tracestate" in call.headers else {}
    _W3C.inject(headers, trace.set_span_in_context(span))
    return call.with_backend_headers(headers)


class IgnoreRemoteParent(Sampler):
    """Samples a client's trace as if it were new, since a client can choose both its flag and its trace id."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._ids = RandomIdGenerator()

    def should_sample(self, parent_context: Context | None, trace_id: int, *args: Any, **kwargs: Any) -> SamplingResult:
        parent = trace.get_current_span(parent_context).get_span_context()
        if parent.is_valid and not parent.is_remote:
            # This follows the parent. A sampler that goes by the trace id alone could drop part of a call.
            return DEFAULT_ON.should_sample(parent_context, trace_id, *args, **kwargs)
        if parent.is_valid:
            parent_context, trace_id = Context(), self._ids.generate_trace_id()
        return self._sampler.should_sample(parent_context, trace_id, *args, **kwargs)

    def get_description(self) -> str:
        return f"IgnoreRemoteParent{{{self._sampler.get_description()}}}"
