"""The deferred backend's transport: a request goes into a job, and its result comes back as any server's answer."""

from __future__ import annotations

import asyncio
import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec.json import encode

from llmgate import BackendError, Call, Failure, UpstreamRequest, UpstreamResponse, Usage
from llmgate.protocol import SSE, completion_events, loads
from llmgate_batch.deferred.batcher import Batcher, LineAssignment
from llmgate_batch.deferred.job import NOT_SUBMITTED
from llmgate_batch.deferred.provider import Result
from llmgate_batch.deferred.responses import response_events

# Tells the transport what a request does not: the route, and whose Idempotency-Key it has. It goes no further.
_CALL_HEADER = "x-llmgate-deferred"
_assignment: ContextVar[LineAssignment] = ContextVar("assignment")


def with_call_header(call: Call, backend: str) -> Call:
    sender = None
    if key := call.headers.get("idempotency-key", "").strip():
        # A vote's ballots may be the same to the byte, and each must still be a line of its own.
        copies: Counter[bytes] = call.shared.setdefault("deferred.copies", Counter())
        copies[call.body.raw] += 1
        sender = [backend, call.caller.name, key, copies[call.body.raw], call.notes.get("deferred_caps")]
    return call.with_backend_headers({_CALL_HEADER: json.dumps([call.route.path, call.max_tokens_fields, sender])})


@contextmanager
def tracking_line(call: Call) -> Iterator[Call]:
    """Records on the call's attempt which line of a job it got. An attempt that got none used no tokens."""
    mark, token = secrets.token_hex(8), _assignment.set(assignment := LineAssignment())
    try:
        yield call.with_claim(task=mark)
    finally:
        _assignment.reset(token)
        for attempt in call.record.attempts:
            if attempt.task == mark:
                attempt.task = call.claim.task or assignment.line
                if assignment.line is None:
                    attempt.usage = Usage()


class DeferredTransport:
    """It ignores timeouts: a job may take a day."""

    def __init__(self) -> None:
        self.batcher: Batcher | None = None

    async def send(self, request: UpstreamRequest) -> UpstreamResponse:
        header = request.headers.get(_CALL_HEADER.encode())
        if header is None or self.batcher is None:
            # It was waiting in the queue under another configuration when this backend came.
            raise BackendError(Failure.MISCONFIGURED, "it takes only calls that ask for a batch")
        parsed = await asyncio.to_thread(_DeferredRequest, header, request.body)
        result = await self.batcher.answer(parsed.path, parsed.model, parsed.body, parsed.key, _assignment.get())
        if result.status >= 300 or result.body.get("error"):
            raise _failure(result)
        return await asyncio.to_thread(parsed.answer, result.body)

    async def aclose(self) -> None:
        """The plugin closes the provider, whose jobs outlive their calls."""


class _DeferredRequest:
    def __init__(self, header: bytes, raw: bytes) -> None:
        self.path, caps, sender = json.loads(header)
        fields = loads(raw)
        self._stream, options = fields.pop("stream", False), fields.pop("stream_options", None)
        self._include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self.model, self.body = fields["model"], encode(fields)
        # With the body in it, a key that is used again for another request cannot get this one's answer.
        # A ledger sets the caps by what funds are left, so a retry's may differ. The client's own are in `sender`.
        uncapped = {name: value for name, value in fields.items() if name not in caps}
        identity = encode([sender, self.path, uncapped], order="sorted") if sender else None
        self.key = hashlib.sha256(identity).hexdigest()[:48] if identity else None

    def answer(self, body: dict[str, Any]) -> _BufferedResponse:
        if not self._stream or self.path == "/v1/embeddings":
            return _BufferedResponse("application/json", encode(body))
        try:
            if self.path == "/v1/responses":
                events = list(response_events(body))
            else:
                events = list(completion_events(body, include_usage=self._include_usage))
        except (TypeError, AttributeError):
            raise BackendError(Failure.REJECTED, "its result is malformed", status=502, code="batch_failed") from None
        return _BufferedResponse(SSE, b"".join(event.raw for event in events))


class _BufferedResponse:
    def __init__(self, content_type: str, body: bytes) -> None:
        self.status = 200
        self.headers = {b"content-type": content_type.encode()}
        self._body = body

    async def read(self, timeout: float) -> bytes:
        body, self._body = self._body, b""
        return body

    async def aclose(self, finished: bool = False) -> None:
        self._body = b""


def _failure(result: Result) -> BackendError:
    reported = result.body.get("error") or result.body
    fields = reported if isinstance(reported, dict) else {"message": reported}
    code = fields["code"] if isinstance(fields.get("code"), str) else "batch_failed"
    status, message = result.status, str(fields.get("message") or f"it answered {result.status}")[:2000]
    if status in (401, 402):  # The fault is not the caller's, and the words may quote our key.
        status, message = 502, f"it refused the gateway's credentials ({status})"
    error = BackendError(Failure.REJECTED, message, status=status if 400 <= status < 600 else 502, code=code)
    error.param = fields["param"] if isinstance(fields.get("param"), str) else None
    if code != NOT_SUBMITTED:
        error.summary = f"its batch answered {result.status}"  # The message may quote the prompt.
    return error
