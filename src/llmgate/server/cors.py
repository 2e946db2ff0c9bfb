"""Keeps web pages on other origins from using the gateway, and lets in those that are listed."""

from urllib.parse import urlsplit

from starlette.types import Message, Send

from llmgate.errors import GatewayError
from llmgate.headers import Headers

_EXPOSED = ", ".join(
    ["x-request-id", "x-llmgate-backend", "x-llmgate-vote", "x-llmgate-vote-backends", "retry-after", "x-should-retry"]
    + [f"x-ratelimit-{what}-{unit}" for what in ("limit", "remaining", "reset") for unit in ("requests", "tokens")]
)


def foreign_origin(headers: Headers, method: str, origins: tuple[str, ...]) -> str | None:
    """The listed origin that a browser's request comes from, or None for our own. Any other is refused."""
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if site in ("same-origin", "none"):
        return None
    if origin is None:
        if method == "GET" and headers.get("sec-fetch-dest") == "document":
            return None  # Someone followed a link.
    elif "*" in origins or origin.lower() in origins:
        return str(origin)
    elif site is None and _authority(origin) == headers.get("host", "").lower():
        return None
    message = f"Pages on {(origin or 'other origins')[:100]} may not use this gateway. List the origin in `origins`."
    raise GatewayError(403, message, code="origin_not_allowed")


def with_cors(send: Send, origin: str, headers: Headers, origins: tuple[str, ...]) -> Send:
    added = {
        "access-control-allow-origin": origin,
        "access-control-expose-headers": _EXPOSED,
        "vary": "origin",
    }
    if origin.lower() in origins:  # "*" admits any page that has a key, but never a visitor's cookie.
        added["access-control-allow-credentials"] = "true"
    if "access-control-request-method" in headers:
        added["access-control-allow-methods"] = headers["access-control-request-method"]
        added["access-control-allow-headers"] = headers.get("access-control-request-headers", "")
        added["access-control-max-age"] = "600"

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *Headers.of(added).raw.items()]}
        await send(message)

    return sending


def _authority(origin: str) -> str | None:
    try:
        return urlsplit(origin).netloc.lower() or None
    except ValueError:
        return None
