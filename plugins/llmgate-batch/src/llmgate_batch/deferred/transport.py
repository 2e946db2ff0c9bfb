"""The deferred backend's transport: a request goes into a job, and its result comes back as any server's answer."""

import asyncio
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.json import encode

from llmgate import Attempt, BackendError, Call, Failure, GatewayError, UpstreamRequest, UpstreamResponse, Usage
from llmgate.protocol import COMPACTION, OPENAI, RESPONSES, SSE, Event, Json, completion_events, loads
from llmgate_batch.deferred.batcher import Batcher, Waiter
from llmgate_batch.deferred.job import NOT_SUBMITTED
from llmgate_batch.deferred.provider import Request, Result, Traits
from llmgate_batch.recall import recalled_tasks

logger = logging.getLogger("llmgate.batch")

NOTE = "deferred"
LAST_WAIT = "deferred_last_wait"
"""The note with the deadline of a call that will not be retried once that has passed."""
_REFUSED = (400, 422)
_OUT_OF_FUNDS = ("insufficient_quota", "billing_hard_limit_reached")


class Submission(Waiter):
    """What the plugin tells its transport about one attempt, in the call's notes."""

    def __init__(self, call: Call, backend: str) -> None:
        def recalled() -> bool:
            deadline: asyncio.Timeout | None = call.notes.get(LAST_WAIT)
            return call.claim.task in recalled_tasks(call.gateway) or (deadline is not None and deadline.expired())

        super().__init__(call.caller.name, recalled)
        self.call = call
        """As it was before any translation."""
        self.attempt: Attempt | None = None
        self.left_out: Sequence[str] = ()
        self.failure: Result | None = None
        """What its last request got. Translation and the ledger may then send another."""
        self.sender: list[Any] | None = None
        """Whose Idempotency-Key the request has."""
        if key := call.headers.get("idempotency-key", "").strip():
            # A vote's ballots may be the same to the byte, and each must still be a line of its own.
            copies: Counter[bytes] = call.shared.setdefault("deferred.copies", Counter())
            copies[call.body.raw] += 1
            self.sender = [backend, call.caller.name, key, copies[call.body.raw], call.notes.get("deferred_caps")]

    def correct_attempt(self) -> None:
        """Records which line of a job the attempt got. One that got none used no tokens."""
        if self.attempt is not None:
            self.attempt.task = self.attempt.task or self.line
            if self.line is None:
                self.attempt.usage = Usage()


class DeferredTransport:
    """It ignores timeouts: a job may take a day."""

    def __init__(self, traits: Traits) -> None:
        self.batcher: Batcher | None = None
        self._traits = traits

    async def send(self, request: UpstreamRequest) -> UpstreamResponse:
        call = request.call
        if call is None or NOTE not in call.notes or self.batcher is None:
            # It was waiting in the queue under another configuration when this backend came.
            raise BackendError(Failure.MISCONFIGURED, "it takes only calls that ask for a batch")
        if call.route.operation is COMPACTION:  # `translate` then asks for a summary in chat.
            raise BackendError(Failure.NO_ROUTE, "a batch API has no route for compaction", code="route_not_found")
        submission: Submission = call.notes[NOTE]
        submission.attempt = request.attempt
        if (earlier := submission.failure) and earlier.status not in _REFUSED:
            raise _failure(call, earlier)  # It may have been paid for.
        submission.line = None
        parsed = await asyncio.to_thread(_DeferredRequest, call, submission, request, self._traits)
        submission.left_out = parsed.left_out
        if earlier and parsed.key:
            await self.batcher.forget(parsed.key, earlier)
        result = await self.batcher.answer(parsed.path, parsed.model, parsed.body, parsed.key, submission)
        if result.status >= 300 or result.body.get("error"):
            submission.failure = result
            raise _failure(call, result)
        return await asyncio.to_thread(parsed.answer, result.body)

    async def aclose(self) -> None:
        """The plugin closes the provider, whose jobs outlive their calls."""


class _DeferredRequest:
    def __init__(self, call: Call, submission: Submission, sent: UpstreamRequest, traits: Traits) -> None:
        self._dialect, fields = call.route.dialect, loads(sent.body)
        self._stream, options = fields.pop("stream", False), fields.pop("stream_options", None)
        self._include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self.model = fields["model"]
        self.key = _key(submission, call, fields) if submission.sender else None
        request = Request(call.route.backend_path, fields, sent.headers)
        try:
            request = traits.prepare(request) if traits.prepare else request
        except GatewayError as error:
            refusal = BackendError(Failure.REJECTED, error.message, status=error.status, code=error.code)
            refusal.param, refusal.summary = error.param, "it cannot take this request"  # The rest is the client's.
            raise refusal from None
        self.path, self.body, self.left_out = request.path, encode(request.fields), request.left_out

    def answer(self, body: dict[str, Any]) -> "_BufferedResponse":
        try:
            if self._stream and (events := self._events(body)):
                return _BufferedResponse(SSE, b"".join(event.raw for event in events))
        except (TypeError, AttributeError):
            raise BackendError(Failure.REJECTED, "its result is malformed", status=502, code="batch_failed") from None
        return _BufferedResponse("application/json", encode(body))

    def _events(self, body: dict[str, Any]) -> Iterable[Event] | None:
        """`as_events` alone makes no stream without `choices` or `output`, but such an answer is paid for too."""
        if self._dialect is OPENAI:
            return completion_events(body, include_usage=self._include_usage)
        return self._dialect.as_events({"output": []} | body if self._dialect is RESPONSES else body)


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


def _key(submission: Submission, sent: Call, fields: Json) -> str:
    """With the body in it, a key that is used again for another request cannot get this one's answer.

    A ledger sets the caps by what funds are left, so a retry's may differ. The client's own are in `sender`.
    """
    path = sent.route.backend_path
    if path == submission.call.route.backend_path:
        body = {name: value for name, value in fields.items() if name not in sent.max_tokens_fields}
    else:  # A translation depends on what its worker remembers, so a retry's may differ too.
        own = submission.call.without_max_tokens().without("stream", "stream_options").json()
        body = {name: value for name, value in own.items() if value != {}} | {"model": fields["model"]}
        path = f"{submission.call.route.backend_path} as {path}"
    return hashlib.sha256(encode([submission.sender, path, body], order="sorted")).hexdigest()[:48]


def _failure(call: Call, result: Result) -> BackendError:
    reported = result.body.get("error") or result.body
    fields = reported if isinstance(reported, dict) else {"message": reported}
    code = fields["code"] if isinstance(fields.get("code"), str) else "batch_failed"
    status, message = result.status, str(fields.get("message") or f"it answered {result.status}")[:2000]
    if status in (401, 402) or code in _OUT_OF_FUNDS:  # Not the caller's fault, and the words may quote our key.
        status, message = 502, f"it refused the gateway's {'credentials' if status == 401 else 'account'} ({status})"
        logger.error("A deferred call failed at the provider: %s, with the code %r.", message, code[:100])
    failure = Failure.REJECTED
    if status in _REFUSED and _is_overflow(call, f"{code} {message}"):
        failure, code = Failure.OVERFLOW, "context_length_exceeded"  # Agents then compact their conversation.
    error = BackendError(failure, message, status=status if 400 <= status < 600 else 502, code=code)
    error.param = fields["param"] if isinstance(fields.get("param"), str) else None
    if code != NOT_SUBMITTED:
        error.summary = f"its batch answered {result.status}"  # The message may quote the prompt.
    return error


def _is_overflow(call: Call, words: str) -> bool:
    kinds = call.gateway.pool.kinds.values()
    return any(re.search(wording, words, re.IGNORECASE) for kind in kinds for wording in kind.overflow_wordings)
