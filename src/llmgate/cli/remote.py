"""What the commands that ask a running gateway share."""

import os
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llmgate import ConfigError, GatewayError, printable
from llmgate.upstream.address import Address

KEY_VARIABLE = "LLMGATE_KEY"
DEFAULT_URL = "http://127.0.0.1:4000"


def add_output(parser: ArgumentParser) -> None:
    parser.epilog = f"If the gateway has an authenticator, put an admin's or a viewer's key in {KEY_VARIABLE}."
    parser.add_argument("--json", action="store_true", help="print the data as it came")


def fetch(url: str, path: str, params: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Raises `GatewayError` if the gateway refuses for a reason other than the key."""
    import httpx

    address = Address.parse(url.strip().partition("#")[0].rstrip("/").removesuffix("/status"))
    origin, key = f"{address.scheme}://{address.authority}", os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{KEY_VARIABLE} holds characters that no key has.")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        reply = httpx.get(origin + address.locate(path), params=params, headers=headers, timeout=30, trust_env=False)
    except httpx.HTTPError as error:
        raise ConfigError(f"no gateway answers at {origin}: {error}") from None
    if reply.status_code in (401, 403):
        raise ConfigError(f"the gateway answered {reply.status_code}. Put an admin's key in {KEY_VARIABLE}.")
    try:
        data = reply.json()
    except ValueError:
        data = None
    match data:
        case dict() if reply.status_code == 200 and "x-request-id" in reply.headers:
            return data
        case {"error": {"message": str(message), "code": str(code)}} if code != "route_not_found":
            raise GatewayError(reply.status_code, printable(message), code=code)
    fix = "If it is mounted, add its prefix. If not, the plugin that serves this route may be off."
    raise ConfigError(f"{origin} answered {reply.status_code} for {path}. {fix}")


def call_cells(call: dict[str, Any]) -> list[object]:
    """A call's row in a list, after its time."""
    return [call[name] or "-" for name in ("id", "status", "caller", "requested_model", "backend", "summary")]


def columns(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 40) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
