"""How a reply or an error is spelled for an HTTP client."""

import functools
import math

from llmgate.errors import BackendError, GatewayError
from llmgate.headers import Headers, header_value
from llmgate.protocol import jsontext
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.events import NDJSON, SSE, Event
from llmgate.reply import Reply

UNBUFFERED = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
EVENT_TYPES = (SSE.encode(), NDJSON.encode())
_backend_header = functools.lru_cache(1024)(header_value)


def headers_of(reply: Reply, ours: dict[bytes, bytes]) -> dict[bytes, bytes]:
    headers = reply.headers.raw | ours
    if reply.backend is not None:
        headers[b"x-llmgate-backend"] = _backend_header(reply.backend.name)
    return headers


def as_events(reply: Reply, dialect: Dialect) -> bytes:
    """For a plain reply that comes after beats have promised something else."""
    answer = Event(b"", reply.body).json() or {}
    if reply.status >= 400:
        said = answer.get("error")
        message = said.get("message") if isinstance(said, dict) else said
        raise GatewayError(reply.status, str(message or f"The call failed with status {reply.status}."))
    if events := dialect.as_events(answer):
        return b"".join(event.raw for event in events)
    raise GatewayError(502, "The backend answered a streaming call with a plain reply.", code="backend_server")


def late_error(error: GatewayError, dialect: Dialect, media: bytes, opening: bytes, last: bytes) -> bytes:
    """What ends a body whose status has gone out. Audio has no way to say it, so its connection is cut short."""
    if media.startswith(EVENT_TYPES):
        return b"".join(event.raw for event in dialect.error_events(error, last, opening))
    if media == b"application/json":
        # Under a 200, SDKs would take an error object for an answer. What is not JSON makes them raise.
        return b"llmgate error %d: %b\n" % (error.status, jsontext.encode(dialect.error_body(error)))
    return b""


def error_reply(error: GatewayError, dialect: Dialect) -> Reply:
    headers = {"content-type": "application/json"} | error.headers
    if error.retry_after is not None or error.status in (429, 503):
        headers["retry-after"] = str(max(math.ceil(error.retry_after or 1), 1))
    if isinstance(error, BackendError):
        body = error.body or jsontext.encode(dialect.error_body(error))
        return Reply(error.status, Headers.of(headers), body, backend=error.backend)
    return Reply(error.status, Headers.of(headers), jsontext.encode(dialect.error_body(error)))
