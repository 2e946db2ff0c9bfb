"""The relay, innermost in `attempt`: sends a call to its backend, and yields the answer from its first event on."""

from collections.abc import Sequence
from time import monotonic
from typing import Any, Self
from urllib.parse import parse_qsl, quote, urlencode

from msgspec import Struct

from llmgate.backends.backend import Backend
from llmgate.backends.breaker import CircuitBreaker
from llmgate.call import Call
from llmgate.errors import BackendError, Failure
from llmgate.headers import Headers
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.events import Event, EventTooLargeError, Framer, LineFramer
from llmgate.protocol.stream import EventReader
from llmgate.protocol.template import TemplateReader
from llmgate.record import Attempt
from llmgate.reply import Reply
from llmgate.upstream import failures
from llmgate.upstream.client import UpstreamClient, decoded, read_whole, too_large
from llmgate.upstream.transports.base import UpstreamRequest, UpstreamResponse

# A list of what may pass, not of what may not: a backend sets no cookie, and none of the gateway's own headers.
_REPLY_HEADERS = frozenset({b"content-type", b"content-disposition", b"content-language", b"cache-control"})
_MOST_ERROR_BYTES = 1024 * 1024
_UNSET: Any = None


class Relay(Struct, eq=False):
    """A context manager, and the iterator of a streamed reply's events."""

    _forwarded_headers: frozenset[bytes]
    _call: Call
    # These are set on entering.
    _backend: Backend = _UNSET
    _http: UpstreamClient = _UNSET
    _breaker: CircuitBreaker = _UNSET
    _meter: Meter = _UNSET
    _attempt: Attempt = _UNSET
    _epoch: int = 0
    _began: float = 0.0

    _shown_model: str = ""
    _hides_usage: bool = False
    _response: UpstreamResponse | None = None
    _reader: EventReader | None = None
    """None for a stream with no events, such as audio."""
    _held: Sequence[Event] | None = None
    _failure: BackendError | None = None
    _over: bool = False
    _plain_bytes: int = 0

    async def __aenter__(self) -> Reply:
        call, lease = self._call, self._call.lease
        assert lease is not None
        self._backend = backend = lease.backend
        upstream = call.gateway.pool.upstream(backend)
        self._http, self._breaker, self._epoch = upstream.client, upstream.breaker, upstream.breaker.epoch
        self._meter = call.route.dialect.meter()
        self._began = monotonic()
        self._attempt = Attempt(backend.name, call.model, lease.reason, lease.waited, backend.shares, call.claim.task)
        call.record.attempts.append(self._attempt)
        self._http.acquire()
        try:
            request = self._request()
            request.call, request.attempt = call, self._attempt
            self._response = response = await self._http.transport.send(request)
            if b"content-encoding" in response.headers:
                self._response = response = decoded(response)
            return await self._open(response)
        except BaseException as error:
            if isinstance(error, BackendError):
                self._record_failure(error, "first_byte")
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        attempt, failure, call = self._attempt, self._failure, self._call
        attempt.duration = monotonic() - self._began
        attempt.prefill = self._meter.prefill
        finished = failure is None and (self._over or self._meter.ended)
        if call.route.gated and (failure is None or attempt.first_event is not None):
            attempt.usage = self._meter.usage(call.body, self._plain_bytes)
        if finished:
            attempt.outcome = "ok"
            self._breaker.succeeded()
            if len(call.record.attempts) > 1:
                _blame_earlier_failures(call, self._backend)
        self._failure = None  # Its traceback refers back to this object.
        self._over = True
        try:
            if self._response is not None:
                await self._response.aclose(finished)
        finally:
            await self._http.release()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sequence[Event]:
        if self._held is not None:
            held, self._held = self._held, None
            return held
        response, timeout = self._response, self._http.timeouts.silence
        assert response is not None
        try:
            while not self._over:
                try:
                    chunk = await response.read(timeout)
                except BackendError as error:
                    chunk = self._end_or_raise(error)
                if events := self._events_in(chunk):
                    return events
        except BackendError as error:
            self._record_failure(error)
            raise
        if self._failure is not None:
            raise self._failure
        raise StopAsyncIteration

    def _request(self) -> UpstreamRequest:
        call, body, backend, kind = self._call, self._call.body, self._backend, self._backend.server_kind
        theirs = backend.models.get(call.model, call.model)
        if call.requested_model != theirs or (not kind.echoes_model and backend.stated.get("models")):
            self._shown_model = call.requested_model
        if theirs and theirs != call.record.requested_model and (call.route.gated or "model" in body):
            body = body.edited({"model": theirs})
        metered = call.metered and call.stream and not kind.streams_usage_unasked
        if metered and (asking := call.route.dialect.asking_for_usage(body)):
            body, self._hides_usage = body.edited(asking), True
        headers = _picked(call.headers.raw, self._forwarded_headers)
        headers[b"x-request-id"] = call.record.id.encode()
        if body.content_type:
            headers[b"content-type"] = body.content_type
        headers |= call.backend_headers.raw
        if call.route.gated:
            return self._http.request("POST", call.route.backend_path, call.query, headers, body.raw)
        return self._http.request(call.method, quote(call.path), _with_model(call.query, theirs), headers, body.raw)

    async def _open(self, response: UpstreamResponse) -> Reply:
        http, limits = self._http, self._call.gateway.limits
        self._attempt.status = status = response.status
        if status >= 300:
            said = b""
            while len(said) < _MOST_ERROR_BYTES and (chunk := await response.read(http.timeouts.silence)):
                said += chunk
            said, wordings = http.redact(said), self._call.gateway.pool.wordings
            proxied = http.target.proxy is not None
            raise failures.status_failure(status, response.headers, said, wordings, proxied=proxied)
        headers = _picked(response.headers, _REPLY_HEADERS)
        unlabelled = self._call.stream and headers.get(b"content-type", b"text/plain").startswith(b"text/plain")
        if unlabelled and b"content-length" not in response.headers:
            headers[b"content-type"] = self._call.route.dialect.stream_type.encode()
        media = headers.get(b"content-type", b"application/json").partition(b";")[0].lower()
        if media == b"application/json":
            body = self._whole(await read_whole(response, http.timeouts, limits.reply_bytes))
            return Reply(status, Headers(headers), body, None, self._backend, self._attempt)
        if media == b"text/event-stream" or media.endswith((b"ndjson", b"jsonl")):
            framer = (Framer if media == b"text/event-stream" else LineFramer)(limits.event_bytes)
            dialect = self._call.route.dialect
            self._reader = TemplateReader(framer, self._meter, dialect, self._shown_model, self._hides_usage)
        elif media == b"text/html" and self._call.route.gated:
            raise BackendError(Failure.MISCONFIGURED, "it answered with a web page; check its URL")
        self._held = await self._up_to_first_event(response) or None
        self._attempt.first_event = monotonic() - self._began
        return Reply(status, Headers(headers), b"", self, self._backend, self._attempt)

    def _whole(self, body: bytes) -> bytes:
        route = self._call.route
        if route.gated:
            self._meter.see(body)
            if self._meter.error:
                raise failures.reported_failure(self._meter.error, self._call.gateway.pool.wordings)
            self._meter.deltas = 0
            self._plain_bytes = len(body)
        self._over = True
        self._attempt.first_event = monotonic() - self._began
        return route.dialect.rename(body, self._shown_model) if self._shown_model else body

    async def _up_to_first_event(self, response: UpstreamResponse) -> list[Event]:
        """Comments and pings are not yet an answer, so a failure after them can still be retried."""
        held: list[Event] = []
        deadline = self._began + self._http.timeouts.first_byte
        while not self._over:
            try:
                chunk = await response.read(max(deadline - monotonic(), 0.001))
            except BackendError as error:
                chunk = self._end_or_raise(error)
            events = self._events_in(chunk)
            if self._reader is None or any(event.data is not None and event.name != "ping" for event in events):
                return [*held, *events]
            held = [*held, *events][-100:]
        if self._failure is not None:
            raise self._failure
        return held

    def _end_or_raise(self, error: BackendError) -> bytes:
        if self._reader is None or not self._meter.finished:
            raise error
        return b""  # Everything but the end marker came.

    def _events_in(self, chunk: bytes) -> Sequence[Event]:
        meter, self._over = self._meter, not chunk
        if self._reader is None:
            return [Event(chunk)] if chunk else []
        try:
            events = self._reader.feed(chunk)
        except EventTooLargeError:
            raise too_large("an event", self._call.gateway.limits.event_bytes, "event_bytes") from None
        if meter.error:
            self._record_failure(failures.reported_failure(meter.error, self._call.gateway.pool.wordings))
        elif meter.ended:
            self._over = True
        elif not chunk and meter.marks_its_end and not meter.finished and self._call.route.gated:
            self._record_failure(BackendError(Failure.SERVER, "its stream ended before the answer was complete"))
        return events

    def _record_failure(self, error: BackendError, timeout: str = "silence") -> None:
        self._over = True
        if self._failure is not None:
            return
        http, attempt = self._http, self._attempt
        if error.failure is Failure.TIMEOUT:
            error.message += f" ({getattr(http.timeouts, timeout):g} s, timeouts.{timeout})"
        attempt.outcome, attempt.failure = "failed", error.failure
        # A backend's own words may quote the prompt, which a record must not hold.
        attempt.error = error.summary or error.message
        error.summary = f"Backend {self._backend.name!r}: {attempt.error}"
        error.message = f"Backend {self._backend.name!r}: {http.redact(error.message.encode()).decode()}"
        error.args = (error.message,)
        error.backend = self._backend
        self._failure = error
        self._breaker.failed(error, attempt.error, self._epoch)


def _picked(headers: dict[bytes, bytes], names: frozenset[bytes]) -> dict[bytes, bytes]:
    return {name: headers[name] for name in names.intersection(headers)}


def _blame_earlier_failures(call: Call, served_by: Backend) -> None:
    """A request that fails everywhere says nothing of a server. One that fails only there does, once."""
    pool, counted = call.gateway.pool, call.shared.setdefault("llmgate.blamed", set())
    failed = {a.backend for a in call.record.attempts if a.failure in (Failure.SERVER, Failure.TIMEOUT)}
    for backend in filter(None, map(pool.get, failed - counted - {served_by.name})):
        counted.add(backend.name)
        pool.upstream(backend).breaker.failed_where_another_succeeded()


def _with_model(query: bytes, model: str) -> bytes:
    """llama.cpp's router mode takes the model of a GET from the query."""
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    if all(name != "model" or value == model for name, value in pairs):
        return query
    return urlencode([(name, model if name == "model" else value) for name, value in pairs]).encode()
