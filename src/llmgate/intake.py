"""Reads a request's body within the limits, and makes a checked call of it."""

from __future__ import annotations

import asyncio
import zlib
from typing import Any
from urllib.parse import parse_qsl

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from llmgate.call import Call
from llmgate.claim import Claim
from llmgate.errors import GatewayError
from llmgate.headers import Headers
from llmgate.protocol.body import Body, JsonBody, invalid
from llmgate.protocol.compression import ENCODINGS, Inflater
from llmgate.protocol.dialects import LLAMA, OPENAI
from llmgate.protocol.jsontext import loads
from llmgate.protocol.multipart import MultipartBody, content_type_parameter
from llmgate.settings import MIB

_LONGEST_MODEL_NAME = 1024
PARSE_IN_THREAD_ABOVE = 2 * MIB


def request_headers(scope: Scope) -> Headers:
    pairs = scope["headers"]
    raw = dict(pairs)
    if len(raw) != len(pairs):
        raw = {}
        for name, value in pairs:
            raw[name] = raw[name] + (b"; " if name == b"cookie" else b", ") + value if name in raw else value
    return Headers(raw)


async def read_body(receive: Receive, headers: dict[bytes, bytes], limit: int) -> bytes:
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and (len(declared) > 18 or int(declared) > limit):
        raise too_large(limit)
    chunks, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            raise too_large(limit)
        if not message.get("more_body"):
            break
    encoding = headers.get(b"content-encoding")
    return b"".join(chunks) if encoding is None else await _inflate(chunks, encoding.lower(), limit)


async def read_json(request: Request, limit: int = MIB) -> dict[str, Any]:
    """A JSON object from a plugin's own route, mended and checked as a call's body is. Raises `GatewayError`."""
    call: Call = request.state.call
    try:
        raw = await read_body(request.receive, call.headers.raw, limit)
    except GatewayError as error:
        error.message = error.message.replace(" (limits.body_bytes)", "")
        raise
    try:
        document: dict[str, Any] = loads(JsonBody.parse(raw, call.gateway.limits.nesting).raw)
    except ValueError:
        raise invalid("The body holds a number that is out of range.") from None
    return document


async def _inflate(chunks: list[bytes], encoding: bytes, limit: int) -> bytes:
    if encoding in (b"identity", b"", b"utf-8"):  # Some clients put a charset here.
        return b"".join(chunks)
    if encoding not in ENCODINGS:
        message = f"Content-Encoding {encoding[:40].decode('latin-1')!r} is not supported. Use gzip, deflate or none."
        raise GatewayError(415, message, code="unsupported_media")
    inflater, pieces, size = Inflater(), [], 0
    try:
        for chunk in chunks:
            for piece in inflater.feed(chunk):
                pieces.append(piece)
                size += len(piece)
                if size > limit:
                    raise too_large(limit, " once decompressed")
                await asyncio.sleep(0)
    except zlib.error:
        raise invalid("The body is not what its Content-Encoding says.") from None
    if not inflater.complete:
        raise invalid("The compressed body is cut short.")
    return b"".join(pieces)


def too_large(limit: int, when: str = "") -> GatewayError:
    return GatewayError(413, f"The body is larger than {limit} bytes{when} (limits.body_bytes).", code="limit_exceeded")


def parse_body(call: Call, raw: bytes) -> Body:
    """curl and PowerShell label JSON as a form or as text, so the label decides only for multipart."""
    content_type, wanted = call.headers.raw.get(b"content-type", b""), call.route.body
    if content_type[:19].lower() == b"multipart/form-data":
        if wanted == "json":
            raise GatewayError(415, f"{call.path} takes JSON, not a form.", code="unsupported_media")
        return MultipartBody(raw, content_type)
    if wanted == "form":
        raise GatewayError(415, f"{call.path} takes multipart/form-data.", code="unsupported_media")
    if not call.route.gated and raw.lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe")[:1] != b"{":
        return Body(raw, content_type)
    charset = content_type_parameter(content_type, "charset") if b";" in content_type and not raw.isascii() else ""
    return JsonBody.parse(raw, call.gateway.limits.nesting, charset)


def with_body(call: Call, body: Body) -> Call:
    route, record = call.route, call.record
    model = body.get("model") if route.gated else _passthrough_model(call, body)
    if not model and (route.needs_model or model not in (None, "")):
        raise invalid("The body must name a `model`, as a string.", param="model")
    model = model or ""
    if type(model) is not str or len(model) > _LONGEST_MODEL_NAME:
        raise invalid(f"`model` must be a string of at most {_LONGEST_MODEL_NAME} characters.", param="model")
    stream = body.get("stream")
    if stream is None:
        stream = route.streams
    elif type(stream) is not bool:
        raise invalid("`stream` must be true or false.", param="stream")
    record.requested_model = record.model = model
    record.stream = stream
    if model and not call.caller.may_use(model):
        raise GatewayError(
            403, f"This caller may not use the model {model!r}.", code="model_not_allowed", param="model"
        )
    claim: Claim = call.claim
    call = replace(call, body=body, model=model, requested_model=model, stream=stream)
    if not route.gated:
        claim.slots = 0
    elif route.dialect in (OPENAI, LLAMA) and ("n" in body or "n_cmpl" in body or "prompt" in body):
        _check_choices(body, call.gateway.limits.choices)
        claim.slots = call.choices * call.prompts
    return call


def _passthrough_model(call: Call, body: Body) -> object:
    named = [value for name, value in parse_qsl(call.query.decode("latin-1")) if name.casefold() == "model"]
    if "model" in body:
        named.append(body.get("model"))
    if len(named) > 1:
        raise invalid("The request must name `model` only once.", param="model")
    return named[0] if named else None


def _check_choices(body: Body, limit: int) -> None:
    for name in ("n", "n_cmpl"):
        count = body.get(name)
        if count is not None and (type(count) is not int or count < 1):
            raise invalid(f"`{name}` must be a positive integer.", param=name)
        if count is not None and count > limit:
            raise invalid(f"`{name}` is above {limit} (limits.choices).", code="limit_exceeded", param=name)
    if len({body.get("n"), body.get("n_cmpl")} - {None}) > 1:
        raise invalid("`n` and `n_cmpl` differ, and servers disagree on which counts.", param="n")
