"""One attempt on a backend. It yields the answer from its first event on."""

import logging
from collections.abc import Callable, Sequence
from time import monotonic, time
from typing import Any, Self

from llmgate.backends.backend import Backend
from llmgate.backends.breaker import CircuitBreaker
from llmgate.call import Call
from llmgate.claim import Lease
from llmgate.errors import BackendError, Failure
from llmgate.headers import Headers
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.events import Event, EventTooLargeError, Framer, LineFramer
from llmgate.protocol.template import TemplateReader
from llmgate.record import Attempt
from llmgate.relay import outgoing
from llmgate.reply import PushingStream, Reply, Write
from llmgate.upstream import failures
from llmgate.upstream.client import UpstreamClient, decoded, read_whole, too_large
from llmgate.upstream.transports.base import UpstreamResponse
from llmgate.upstream.transports.connection import Connection

logger = logging.getLogger("llmgate")

# A list of what may pass, not of what may not: a backend sets no cookie, and none of the gateway's own headers.
_REPLY_HEADERS = frozenset({b"content-type", b"content-disposition", b"content-language", b"cache-control"})
_MOST_ERROR_BYTES = 1024 * 1024
_EMPTY = "its answer is empty"
_UNSET: Any = None
_JSON, _SSE = b"application/json", b"text/event-stream"


class Relay(PushingStream):
    """A context manager, and the iterator of a streamed reply's events."""

    _forwarded_headers: frozenset[bytes]
    _call: Call
    # These are set on entering.
    _backend: Backend = _UNSET
    _http: UpstreamClient = _UNSET
    _breaker: CircuitBreaker = _UNSET
    _meter: Meter = _UNSET
    _attempt: Attempt = _UNSET
    _index: int = 0
    _epoch: int = 0
    _began: float = 0.0

    _shown_model: str = ""
    _hides_usage: bool = False
    _response: UpstreamResponse | None = None
    _reader: TemplateReader | None = None
    """None for a stream with no events, such as audio."""
    _held: Sequence[Event] | None = None
    _failure: BackendError | None = None
    _over: bool = False
    _plain: bytes = b""
    _on_first_token: Callable[[], None] | None = None

    async def __aenter__(self) -> Reply:
        call, lease = self._call, self._call.lease
        assert lease is not None
        self._backend = backend = lease.backend
        upstream = call.gateway.pool.upstream(backend)
        self._http, self._breaker, self._epoch = upstream.client, upstream.breaker, upstream.breaker.epoch
        self._meter = call.route.dialect.meter()
        if call.claim.slots > 1:
            self._meter.expected = call.choices * call.prompts
        self._began = monotonic()
        self._on_first_token, self._index = lease.on_first_token, len(call.record.attempts)
        self._attempt = begin_attempt(call, lease, time())
        self._http.acquire()
        try:
            return await self._open(await self._send(upstream.concessions))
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
            attempt.usage = self._meter.usage(call.body, self._plain if call.route.operation.max_tokens else b"")
        if finished:
            attempt.outcome = "ok"
            self._breaker.succeeded(call.model)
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
                self._backend.heard = True
                if events := self._events_in(chunk):
                    return events
        except BackendError as error:
            self._record_failure(error)
            raise
        if self._failure is not None:
            raise self._failure
        raise StopAsyncIteration

    async def push(self, write: Write) -> None:
        backend, reader = self._backend, self._reader
        if reader is None or not isinstance(self._response, Connection) or self._over or self._held:
            return

        def take(pieces: list[bytes]) -> bool:
            backend.heard = True
            if len(pieces) == 1 and reader.template and (event := reader.template.fill(pieces[0])):
                return write((event,))  # One more delta, which changes nothing else.
            return self._take(pieces, write)

        await self._response.push(take, self._http.timeouts.silence)

    def _take(self, pieces: list[bytes], write: Write) -> bool:
        events: list[Event] = []
        try:
            for piece in pieces:
                events += () if self._over else self._events_in(piece)
        except BackendError as error:
            self._record_failure(error)
        return (not events or write(events)) and not self._over

    async def _send(self, known: dict[str, Any]) -> UpstreamResponse:
        """Returns a response whose status is a success. `known` has the concessions that each model needs."""
        call, backend, http = self._call, self._backend, self._http
        number, conceded = self._index + 1, known.get(call.model, outgoing.NONE)
        while True:
            body, self._hides_usage = outgoing.body_for(call, backend, conceded)
            headers = _picked(call.headers.raw, self._forwarded_headers)
            request = outgoing.request_for(call, backend, body, http, headers, number)
            request.call, request.attempt = call, self._attempt
            self._response = response = await http.transport.send(request)
            if b"content-encoding" in response.headers:
                self._response = response = decoded(response)
            self._attempt.status, backend.heard = response.status, True
            if response.status < 300:
                if conceded:
                    if outgoing.Concession.NO_SALT in conceded - known.get(call.model, outgoing.NONE):
                        logger.warning("Backend %r takes no cache salt, so callers share its cache.", backend.name)
                    known[call.model] = conceded
                return response
            error = await self._refusal(response)
            if lower := outgoing.with_lower_cap(error, call):
                call = lower
            elif concession := outgoing.concession_for(error, call, conceded, asked_usage=self._hides_usage):
                conceded |= {concession}
            else:
                raise error
            self._response = None
            await response.aclose()

    async def _refusal(self, response: UpstreamResponse) -> BackendError:
        http, said = self._http, b""
        while len(said) < _MOST_ERROR_BYTES and (chunk := await response.read(http.timeouts.silence)):
            said += chunk
        wordings, proxied = self._call.gateway.pool.wordings, http.target.proxy is not None
        status, sent = response.status, self._call.body.raw
        return failures.status_failure(status, response.headers, http.redact(said), wordings, sent, proxied=proxied)

    async def _open(self, response: UpstreamResponse) -> Reply:
        call, backend, limits = self._call, self._backend, self._call.gateway.limits
        theirs = backend.models.get(call.model, call.model)
        if call.requested_model != theirs or (not backend.server_kind.echoes_model and backend.stated.get("models")):
            self._shown_model = call.requested_model
        headers = _picked(response.headers, _REPLY_HEADERS)
        if (media := headers.get(b"content-type")) != _JSON:
            media = self._media_type(headers, sized=b"content-length" in response.headers)
        if media == _JSON:
            hold = call.client.wait_to_hold
            body = self._whole(await read_whole(response, self._http.timeouts, limits.reply_bytes, hold))
            return Reply(response.status, Headers(headers), body, None, backend, self._attempt)
        if media == _SSE or media.endswith((b"ndjson", b"jsonl")):
            framer = (Framer if media == _SSE else LineFramer)(limits.event_bytes)
            asked = call.body if self._hides_usage else None
            self._reader = TemplateReader(framer, self._meter, call.route.dialect, self._shown_model, asked)
        self._held = await self._up_to_first_event(response) or None
        if self._held is None and call.route.gated and not self._meter.ended:
            raise BackendError(Failure.SERVER, _EMPTY)
        self._attempt.first_event = monotonic() - self._began
        return Reply(response.status, Headers(headers), b"", self, backend, self._attempt)

    def _media_type(self, headers: dict[bytes, bytes], *, sized: bool) -> bytes:
        """Corrects the label where the route knows better, so that no answer passes unchecked and uncounted."""
        call, route = self._call, self._call.route
        media = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        if media == b"text/html" and route.gated:
            raise BackendError(Failure.MISCONFIGURED, "it answered with a web page; check its URL")
        if media in (_JSON, _SSE) or media.endswith((b"ndjson", b"jsonl")):
            return media
        if call.stream and (route.operation.answers_json or (media in (b"", b"text/plain") and not sized)):
            media = headers[b"content-type"] = route.dialect.stream_type.encode() if media or not sized else _JSON
        elif route.operation.answers_json:
            media = headers[b"content-type"] = _JSON
        return media or _JSON

    def _whole(self, body: bytes) -> bytes:
        route, meter = self._call.route, self._meter
        if route.gated:
            meter.see_whole(body)
            if not body or (meter.garbled and route.operation.answers_json):
                raise BackendError(Failure.SERVER, "its answer is not valid JSON" if body else _EMPTY)
            self._plain = body
        elif len(body) < _MOST_ERROR_BYTES and b'"error"' in body[:16]:
            meter.see_whole(body)  # LM Studio answers a path that it lacks with a 200.
        if meter.error:
            raise failures.reported_failure(meter.error, self._call.gateway.pool.wordings)
        self._over = True
        self._attempt.first_event = monotonic() - self._began
        if self._hides_usage and not self._call.stream:
            body = route.dialect.without_usage(body, self._call.body) or body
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
        if self._on_first_token is not None and (meter.deltas or meter.completion_tokens):
            self._on_first_token()
            self._on_first_token = None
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
        said = http.redact(error.message.encode()).decode()
        self._call.error_texts[self._index] = error.withheld or said
        error.message = f"Backend {self._backend.name!r}: {said}"
        error.args = (error.message,)
        error.backend = self._backend
        self._failure = error
        self._breaker.failed(error, attempt.error, self._epoch, self._call.model, self._call.route.backend_path)


def begin_attempt(call: Call, lease: Lease, started: float) -> Attempt:
    backend, claim, placed = lease.backend, call.claim, (lease.waited_for, lease.rank, lease.tokens_in_use)
    lease.attempt = attempt = Attempt(
        backend.name, call.model, lease.reason, lease.waited, backend.shares, claim.task, *placed
    )
    attempt.started, attempt.loads_model = started, lease.loads_model
    if claim.wait is not None:
        attempt.wait_detail = claim.wait.wait_detail
    call.record.attempts.append(attempt)
    return attempt


def record_refusal(call: Call, lease: Lease, error: BackendError, started: float) -> None:
    """An `attempt` hook has ruled the backend out, and nothing was sent."""
    call.error_texts[len(call.record.attempts)] = error.message
    attempt = begin_attempt(call, lease, started)
    attempt.outcome, attempt.failure, attempt.duration = "failed", error.failure, time() - started
    attempt.error = error.summary or error.message


def _picked(headers: dict[bytes, bytes], names: frozenset[bytes]) -> dict[bytes, bytes]:
    return {name: headers[name] for name in names.intersection(headers)}


def _blame_earlier_failures(call: Call, served_by: Backend) -> None:
    """A request that fails everywhere says nothing of a server. One that fails only there does, once."""
    pool, counted = call.gateway.pool, call.shared.setdefault("llmgate.blamed", set())
    failed = {a.backend for a in call.record.attempts if a.failure in (Failure.SERVER, Failure.TIMEOUT)}
    for backend in filter(None, map(pool.get, failed - counted - {served_by.name})):
        counted.add(backend.name)
        pool.upstream(backend).breaker.failed_where_another_succeeded()
