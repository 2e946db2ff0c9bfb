"""The operator's routes: bans, quarantines and audits."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from llmgate import Endpoint, GatewayError, invalid, read_json
from llmgate_mesh.gateway.audit import MAX_SAMPLE_BYTES, Sample, replay
from llmgate_mesh.gateway.bans import Bans, Kind, memo_key

_MAX_NAME_LENGTH = 10_000


def admin_endpoints(
    bans: Bans, set_ban: Callable[[str, bool], Awaitable[None]], status: Callable[[], dict[str, Any]]
) -> list[Endpoint]:
    async def show(request: Request) -> JSONResponse:
        return JSONResponse(status())

    async def change(kind: Kind, request: Request) -> JSONResponse:
        name, adding = request.path_params["name"], request.method == "POST"
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise invalid("End the path with a name that GET /admin/mesh shows.")
        key = memo_key(kind, name)
        if not adding and key in bans.configured:
            raise GatewayError(409, "This ban is in the configuration. Remove it there.", code="ban_in_config")
        await set_ban(key, adding)
        return JSONResponse(status())

    both = ["POST", "DELETE"]
    routes = [
        Route("/admin/mesh", show),
        Route("/admin/mesh/bans/nodes/{name:path}", partial(change, "nodes"), methods=both),
        Route("/admin/mesh/bans/wallets/{name:path}", partial(change, "wallets"), methods=both),
        Route("/admin/mesh/quarantine/{name:path}", partial(change, "quarantine"), methods=both),
        Route("/admin/mesh/audit", _audit, methods=["POST"]),
    ]
    return [Endpoint(route, "admins") for route in routes]


async def _audit(request: Request) -> JSONResponse:
    try:
        sample = msgspec.convert(await read_json(request, MAX_SAMPLE_BYTES), Sample)
    except msgspec.ValidationError as error:
        raise invalid(f"This is not a line of an audit file: {error}.") from None
    return JSONResponse(msgspec.to_builtins(await replay(request.app, sample)))
