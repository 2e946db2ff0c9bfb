"""The spans of one call. They all end when it does, because only then is its record final."""

import time
from typing import Self

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from llmgate import Attempt, Call, GatewayError
from llmgate_otel import attributes
from llmgate_otel.attributes import Attributes, exportable
from llmgate_otel.content import Content


class AttemptSpan:
    """A context manager around the use of one lease."""

    def __init__(self, span: Span, call: Call, started: float) -> None:
        assert call.lease is not None
        self.span, self.lease, self.model, self.started = span, call.lease, call.model, started
        self.ended: float | None = None
        self.translation: str | None = None
        self.error_type: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.ended = time.time()
        if isinstance(error, Exception):
            self.error_type = (error.code if isinstance(error, GatewayError) else None) or type(error).__name__


class CallSpans:
    def __init__(self, tracer: Tracer, call: Call, parent: Context, content_chars: int) -> None:
        self._tracer = tracer
        self._attempts: list[AttemptSpan] = []
        above = trace.get_current_span(parent).get_span_context()
        serves = call.scope.get("type") == "http" and (above.is_remote or not above.is_valid)
        name, kind = f"llmgate {call.requested_route.name}", SpanKind.SERVER if serves else SpanKind.INTERNAL
        self.span = tracer.start_span(name, parent, kind, start_time=_nanoseconds(call.record.started))
        self._context = trace.set_span_in_context(self.span, parent)
        self.content = Content(call.id, content_chars) if content_chars and self.span.is_recording() else None
        if self.span.is_recording() and (own := self.span.get_span_context()).trace_flags.sampled:
            call.record.notes["trace_id"] = trace.format_trace_id(own.trace_id)

    def attempt(self, call: Call) -> AttemptSpan:
        assert call.lease is not None
        started = time.time()
        span = self._start_attempt(call, call.model, started)
        if span.is_recording():
            span.set_attributes(exportable(attributes.of_request(call, call.lease.backend)))
        self._attempts.append(attempt := AttemptSpan(span, call, started))
        return attempt

    def end(self, call: Call, ended: float) -> None:
        if not self.span.is_recording() and not any(each.span.is_recording() for each in self._attempts):
            return
        record = call.record
        self._end_attempts(call, ended)
        for wait in record.waits_in_vain:
            found = attributes.of_wait(wait.model, wait.waited_for, wait.wait_detail, admitted=False)
            self._add_wait(wait.started, wait.waited, found)
        if self.content:
            self.span.set_attributes(self.content.attributes(call.error_texts.get(None)))
        if record.outcome == "failed" and not record.by_caller:
            _fail(self.span, record.error)
        _end(self.span, attributes.of_call(call), ended)

    def _end_attempts(self, call: Call, ended: float) -> None:
        rest = {id(attempt): (index, attempt) for index, attempt in enumerate(call.record.attempts)}
        for each in self._attempts:
            lease, found = each.lease, {"llmgate.translation": each.translation}
            if lease.waited:
                detail = lease.attempt.wait_detail if lease.attempt else ""
                why = attributes.of_wait(each.model, lease.waited_for, detail, admitted=True)
                self._add_wait(each.started - lease.waited, lease.waited, why)
            if sent := rest.pop(id(lease.attempt), None):
                self._describe(each.span, call, *sent)
            elif each.error_type:  # A plugin ended it before anything was sent.
                found |= {"llmgate.outcome": "failed", "error.type": each.error_type}
                _fail(each.span, None)
            _end(each.span, found, each.ended or ended)
        # A plugin may send twice on one lease, as `translate` does when it finds that a route is missing.
        for index, attempt in rest.values():
            span = self._start_attempt(call, attempt.model, attempt.started)
            self._describe(span, call, index, attempt)
            backend = call.gateway.pool.get(attempt.backend)
            _end(span, attributes.of_backend(backend) if backend else {}, attempt.started + attempt.duration)

    def _start_attempt(self, call: Call, model: str, started: float) -> Span:
        operation = attributes.operation_name(call)
        known = exportable({"gen_ai.operation.name": operation, "gen_ai.request.model": model})
        name = " ".join(map(str, known.values()))
        return self._tracer.start_span(name, self._context, SpanKind.CLIENT, known, start_time=_nanoseconds(started))

    def _describe(self, span: Span, call: Call, index: int, attempt: Attempt) -> None:
        span.set_attributes(exportable(attributes.of_attempt(attempt, index, stream=call.stream)))
        if self.content:
            span.set_attributes(self.content.error_attributes(call.error_texts.get(index)))
        if attempt.outcome == "failed":
            _fail(span, attempt.error)

    def _add_wait(self, started: float, seconds: float, found: Attributes) -> None:
        _end(self._tracer.start_span("wait", self._context, start_time=_nanoseconds(started)), found, started + seconds)


def _fail(span: Span, summary: str | None) -> None:
    span.set_status(StatusCode.ERROR, summary and attributes.valid_text(summary))


def _end(span: Span, found: Attributes, ended: float) -> None:
    span.set_attributes(exportable(found))
    span.end(_nanoseconds(ended))


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
