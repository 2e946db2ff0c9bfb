"""The routes that the gateway answers from what it knows: models, health and readiness."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from llmgate.call import Call
from llmgate.errors import NoBackendError, UnknownModelError
from llmgate.routes import Endpoint


async def _list(request: Request) -> JSONResponse:
    call: Call = request.state.call
    entries = await call.gateway.models(call)
    if call.path.endswith("/available"):
        entries = [entry for entry in entries if any(backend.live for backend in entry["backends"])]
    return JSONResponse({"object": "list", "data": [_shown(entry) for entry in entries], "has_more": False})


async def _one(request: Request) -> JSONResponse:
    call: Call = request.state.call
    entries = {entry["id"]: entry for entry in await call.gateway.models(call)}
    name = request.path_params["id"]
    # llama.cpp names a model by its file's path, whose leading slash does not survive in a URL.
    for spelling in (name, f"/{name}"):
        if entry := entries.get(spelling):
            return JSONResponse(_shown(entry))
    for entry in entries.values():  # Ollama takes `x` for `x:latest`, and so does whatever is put before its name.
        before = entry["id"].removesuffix(entry["model"])
        if call.caller.may_use(name) and name in (before + other for other in call.gateway.pool.names(entry["model"])):
            return JSONResponse(_shown(entry | {"id": name}))
    raise UnknownModelError(name[:200])


def _shown(entry: dict[str, Any]) -> dict[str, Any]:
    shown = {"id": entry["id"], "object": "model", "created": 0, "owned_by": "llmgate"}
    if contexts := [size for backend in entry["backends"] if (size := backend.context_for(entry["model"]))]:
        shown["context_length"] = max(contexts)
    return shown | {key: value for key, value in entry.items() if key not in ("model", "backends")}


async def _health(request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


async def _ready(request: Request) -> JSONResponse:
    if not any(backend.live and backend.models_known for backend in request.app.pool):
        raise NoBackendError("No backend is live.")
    return JSONResponse({"status": "ready"})


ENDPOINTS = (
    Endpoint(Route("/v1/models", _list)),
    Endpoint(Route("/v1/models/available", _list)),
    Endpoint(Route("/v1/models/{id:path}", _one)),
    Endpoint(Route("/v1/health", _health), "anyone"),
    Endpoint(Route("/v1/ready", _ready), "anyone"),
)
