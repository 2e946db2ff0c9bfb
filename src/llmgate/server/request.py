"""Reads an HTTP request's headers and body, within the limits."""

import asyncio
import io
import zlib
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from llmgate.call import Call
from llmgate.config.settings import MIB
from llmgate.errors import GatewayError, invalid
from llmgate.headers import Headers
from llmgate.protocol.compression import ENCODINGS, Inflater
from llmgate.protocol.jsontext import loads
from llmgate.request import parse_json, too_large

_UNCOUNTED = 64 * 1024  # No more than the connection's own buffers hold.
_SLOWEST_BYTES_A_SECOND = 4096
_BODY_DROPPED = (
    "The ASGI server dropped the body, because the request offers an `Upgrade`. Have the client use HTTP/1.1 "
    "(in Java, HttpClient.Version.HTTP_1_1), or run uvicorn with `--http h11`."
)


def request_headers(scope: Scope) -> Headers:
    pairs = scope["headers"]
    raw = dict(pairs)
    if len(raw) != len(pairs):
        raw = {}
        for name, value in pairs:
            raw[name] = raw[name] + (b"; " if name == b"cookie" else b", ") + value if name in raw else value
    return Headers(raw)


def with_deadline(receive: Receive, seconds: float) -> Receive:
    """A client may be silent for that long in the middle of its body. Each byte that it sends earns a little back."""
    left, whole = seconds, False

    async def receiving() -> Message:
        nonlocal left, whole
        if whole:
            return await receive()
        began = monotonic()
        try:
            async with asyncio.timeout(left):
                message = await receive()
        except TimeoutError:
            problem = f"The body came too slowly ({seconds:g} s, timeouts.upload)."
            raise GatewayError(408, problem, code="client_too_slow", headers={"connection": "close"}) from None
        left = min(left - (monotonic() - began) + len(message.get("body", b"")) / _SLOWEST_BYTES_A_SECOND, seconds)
        whole = not message.get("more_body")
        return message

    return receiving


async def read_body(receive: Receive, headers: dict[bytes, bytes], limit: int, hold: Callable[[int], None]) -> bytes:
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and (len(declared) > 18 or int(declared) > limit):
        raise too_large(limit)
    message, encoding = await receive(), headers.get(b"content-encoding")
    body: bytes = message.get("body", b"")
    if 0 < len(body) <= min(_UNCOUNTED, limit) and encoding is None and not message.get("more_body"):
        return body
    inflater, whole, sent, held = _inflater(encoding), io.BytesIO(), 0, _UNCOUNTED
    with whole:  # Closed at once, since a traceback may keep this frame for a long time.
        while True:
            if message["type"] != "http.request":
                raise ClientDisconnect
            sent += len(chunk := message.get("body", b""))
            for piece in _inflated(inflater, chunk) if inflater else (chunk,):
                if max(sent, size := whole.tell() + len(piece)) > limit:
                    raise too_large(limit, "" if sent > limit else " once decompressed")
                if size > held:
                    hold(size - held)
                    held = size
                whole.write(piece)
                if inflater:
                    await asyncio.sleep(0)
            if sent > limit:
                raise too_large(limit)
            if not message.get("more_body"):
                break
            message = await receive()
        if inflater and not inflater.complete:
            raise invalid("The compressed body is cut short.")
        if not sent and b"upgrade" in headers and (declared.strip(b"0") or b"transfer-encoding" in headers):
            raise invalid(_BODY_DROPPED)
        return whole.getvalue()


async def read_json(request: Request, limit: int = MIB) -> dict[str, Any]:
    """A JSON object from a plugin's own route, decoded and checked as a call's body is. Raises `GatewayError`."""
    call: Call = request.state.call
    try:
        raw = await read_body(request.receive, call.headers.raw, limit, call.client.hold)
    except GatewayError as error:
        error.message = error.message.replace(" (limits.body_bytes)", "")
        raise
    try:
        document: dict[str, Any] = loads(parse_json(call, raw).raw)
    except ValueError:
        raise invalid("The body holds a number that is out of range.") from None
    return document


def _inflater(encoding: bytes | None) -> Inflater | None:
    if encoding is None or (encoding := encoding.lower()) in (b"identity", b"", b"utf-8"):  # Some put a charset here.
        return None
    if encoding not in ENCODINGS:
        message = f"Content-Encoding {encoding[:40].decode('latin-1')!r} is not supported. Use gzip, deflate or none."
        raise GatewayError(415, message, code="unsupported_media")
    return Inflater()


def _inflated(inflater: Inflater, chunk: bytes) -> Iterator[bytes]:
    try:
        yield from inflater.feed(chunk)
    except zlib.error:
        raise invalid("The body is not what its Content-Encoding says.") from None
