"""The admin routes that stop servers on request."""

import asyncio
from collections.abc import Callable
from time import monotonic

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from llmgate import Endpoint, GatewayError
from llmgate_launch.replica import Replica
from llmgate_launch.shared_state import POLL_SECONDS


def endpoints(replicas: Callable[[], list[Replica]]) -> list[Endpoint]:
    async def unload(request: Request) -> JSONResponse:
        """Stop launched servers once their running calls have finished."""
        name = request.path_params.get("name")
        chosen = replicas() if name is None else _named(replicas(), name)
        pending = await _stop(chosen)
        unloaded = [replica.name for replica in chosen if replica.name not in pending]
        return JSONResponse({"unloaded": unloaded, "pending": pending}, 202 if pending else 200)

    paths = "/admin/servers/unload", "/admin/servers/{name:path}/unload"
    return [Endpoint(Route(path, unload, methods=["POST"]), "admins") for path in paths]


def _named(replicas: list[Replica], name: str) -> list[Replica]:
    found = [replica for replica in replicas if name in (replica.name, replica.spec.server.name)]
    found = found or [replica for replica in replicas if name in replica.spec.server.models]
    if not found:
        message = f"No launched server or model is named {name[:200]!r}. GET /admin/status lists them."
        raise GatewayError(404, message, code="server_not_found")
    return found


async def _stop(replicas: list[Replica]) -> list[str]:
    """Returns the names of those that did not stop in time. Each is stopped by the worker that owns it."""
    began = monotonic()
    for replica in replicas:
        replica.shared.set_flag(replica.unload)
    while replicas and monotonic() - began < replicas[0].gateway.limits.wait_seconds:
        await asyncio.sleep(POLL_SECONDS)
        for replica in replicas:
            replica.refresh()
        replicas = [replica for replica in replicas if replica.shared.has_flag(replica.unload) and not replica.finished]
    return [replica.name for replica in replicas]
