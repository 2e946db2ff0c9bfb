"""Reads an HTTP request's headers and body, within the limits."""

import asyncio
import zlib
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from llmgate.call import Call
from llmgate.config.settings import MIB
from llmgate.errors import GatewayError, invalid
from llmgate.headers import Headers
from llmgate.protocol.compression import ENCODINGS, Inflater
from llmgate.protocol.jsontext import loads
from llmgate.request import parse_json, too_large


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
    """A JSON object from a plugin's own route, decoded and checked as a call's body is. Raises `GatewayError`."""
    call: Call = request.state.call
    try:
        raw = await read_body(request.receive, call.headers.raw, limit)
    except GatewayError as error:
        error.message = error.message.replace(" (limits.body_bytes)", "")
        raise
    try:
        document: dict[str, Any] = loads(parse_json(call, raw).raw)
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
