"""The request that a backend gets: the client's, with what the gateway adds. Nothing added may cause a refusal."""

import re
from enum import Enum, auto
from urllib.parse import parse_qsl, quote, urlencode

from msgspec import UNSET

from llmgate.backends.backend import Backend
from llmgate.call import Call
from llmgate.errors import BackendError, Failure
from llmgate.protocol.body import Body
from llmgate.upstream.client import UpstreamClient
from llmgate.upstream.transports.base import UpstreamRequest

_LIMIT = re.compile(r"(?<![\w.-])\d{3,9}(?![\w-])")


class Concession(Enum):
    """A way to send a call to a model that refuses something which the gateway added."""

    NO_USAGE = auto()
    NEWER_CAP = auto()
    NO_SALT = auto()


Concessions = frozenset[Concession]
NONE: Concessions = frozenset()


def body_for(call: Call, backend: Backend, conceded: Concessions) -> tuple[Body, bool]:
    """The body, and whether it now asks for usage that the client did not."""
    body, route, theirs = call.body, call.route, backend.models.get(call.model, call.model)
    changes: dict[str, object] = dict(call.backend_fields)
    if Concession.NO_SALT in conceded:
        changes.pop(backend.server_kind.salt_field or "", None)
    if theirs and theirs != call.record.requested_model and (route.gated or route.model_field(body) in body):
        changes[route.model_field(body)] = theirs
    if newer := route.operation.newer_cap:
        usual = route.operation.max_tokens[0]
        if call.added_cap and Concession.NEWER_CAP in conceded:
            changes |= {usual: UNSET, newer: body.get(usual)}
        elif newer in backend.server_kind.ignored_fields and body.get(newer) is not None and body.get(usual) is None:
            changes[usual] = body.get(newer)
    silent = call.stream and not backend.server_kind.streams_usage_unasked and Concession.NO_USAGE not in conceded
    asking = route.dialect.asking_for_usage(body, silent_stream=silent) if route.gated else None
    if asking:
        changes |= asking
    return body.edited(changes) if changes else body, bool(asking)


def request_for(
    call: Call, backend: Backend, body: Body, http: UpstreamClient, headers: dict[bytes, bytes], number: int
) -> UpstreamRequest:
    """`number` counts the call's attempts. Older vLLM refuses an id that one of its running requests has."""
    headers[b"x-request-id"] = (call.record.id if number == 1 else f"{call.record.id}-{number}").encode()
    if body.content_type:
        headers[b"content-type"] = body.content_type
    if call.lease and call.lease.rank is not None and backend.server_kind.rank_header:
        headers[backend.server_kind.rank_header.encode()] = b"%d" % call.lease.rank
    headers |= call.backend_headers.raw
    if call.route.gated:
        return http.request("POST", call.route.backend_path, call.query, headers, body.raw)
    query = _with_model(call.query, backend.models.get(call.model, call.model))
    return http.request(call.method, quote(call.path), query, headers, body.raw)


def concession_for(error: BackendError, call: Call, conceded: Concessions, *, asked_usage: bool) -> Concession | None:
    """What to change, if the refusal names a field that the client never sent."""
    said, newer, found = _said(error), call.route.operation.newer_cap, None
    if asked_usage and ("stream_options" in said or "include_usage" in said):
        found = Concession.NO_USAGE
    elif call.added_cap and newer and newer in said:  # A server that ignores it would have no cap at all.
        found = Concession.NEWER_CAP
    elif any(f"Parameter '{name}' is not supported" in said for name in call.backend_fields):  # vLLM's engine V0.
        found = Concession.NO_SALT
    return None if found in conceded else found


def with_lower_cap(error: BackendError, call: Call) -> Call | None:
    """For a model whose own limit is below our cap. The cap is never removed, since a caller can provoke a refusal."""
    if call.added_cap and any(name in _said(error) for name in call.max_tokens_fields):
        lower = [limit for limit in map(int, _LIMIT.findall(error.message)) if 0 < limit < (call.max_tokens or 0)]
        return call.with_max_tokens(max(lower)) if lower else None
    return None


def _said(error: BackendError) -> str:
    body = (error.body or b"")[:4096].decode(errors="replace")
    return f"{error.message} {body}" if error.failure is Failure.REJECTED else ""


def _with_model(query: bytes, model: str) -> bytes:
    """llama.cpp's router mode takes the model of a GET from the query."""
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    if all(name != "model" or value == model for name, value in pairs):
        return query
    return urlencode([(name, model if name == "model" else value) for name, value in pairs]).encode()
