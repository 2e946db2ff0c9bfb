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

_TOO_LARGE = re.compile(r"too (large|big|high)|at most|less than|above|exceed|maximum|range|<=|> \d", re.IGNORECASE)


class Concession(Enum):
    """A way to send a call to a model that refuses something which the gateway added."""

    NO_USAGE = auto()
    NEWER_CAP = auto()
    NO_CAP = auto()
    """The model's own limit is below ours. Unlike the others, this says nothing of the next call."""


Concessions = frozenset[Concession]
NONE: Concessions = frozenset()


def body_for(call: Call, backend: Backend, conceded: Concessions) -> tuple[Body, bool]:
    """The body, and whether it now asks for usage that the client did not."""
    body, route, theirs = call.body, call.route, backend.models.get(call.model, call.model)
    changes: dict[str, object] = {}
    if theirs and theirs != call.record.requested_model and (route.gated or route.model_field(body) in body):
        changes[route.model_field(body)] = theirs
    if conceded and call.added_cap and not conceded.isdisjoint((Concession.NO_CAP, Concession.NEWER_CAP)):
        if Concession.NO_CAP in conceded:
            changes[call.added_cap] = UNSET
        elif newer := route.operation.newer_cap:
            changes |= {call.added_cap: UNSET, newer: body.get(call.added_cap)}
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
    headers |= call.backend_headers.raw
    if call.route.gated:
        return http.request("POST", call.route.backend_path, call.query, headers, body.raw)
    query = _with_model(call.query, backend.models.get(call.model, call.model))
    return http.request(call.method, quote(call.path), query, headers, body.raw)


def concession_for(error: BackendError, call: Call, conceded: Concessions, *, asked_usage: bool) -> Concession | None:
    """What to give up, if the refusal names a field that the client never sent."""
    if error.failure is not Failure.REJECTED:
        return None
    said, found = f"{error.message} {(error.body or b'')[:4096].decode(errors='replace')}", None
    names_newer = (newer := call.route.operation.newer_cap) is not None and newer in said
    if asked_usage and ("stream_options" in said or "include_usage" in said):
        found = Concession.NO_USAGE
    elif call.added_cap and (call.added_cap in said or names_newer):
        if _TOO_LARGE.search(error.message):
            found = Concession.NO_CAP
        elif names_newer:  # A server that ignores it would have no cap at all.
            found = Concession.NEWER_CAP
    return None if found in conceded else found


def _with_model(query: bytes, model: str) -> bytes:
    """llama.cpp's router mode takes the model of a GET from the query."""
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    if all(name != "model" or value == model for name, value in pairs):
        return query
    return urlencode([(name, model if name == "model" else value) for name, value in pairs]).encode()
