"""Ollama's routes about models, answered for the whole pool."""

import asyncio
import hashlib
import re
from collections.abc import Iterable
from contextlib import nullcontext

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    Endpoint,
    Gateway,
    ModelRoute,
    Reply,
    Replying,
    Stage,
    __version__,
    hookimpl,
)
from llmgate.builtin.ollama.embeddings import embedded_whole
from llmgate.builtin.ollama.overflow import may_overflow, unless_cut
from llmgate.protocol import OLLAMA, Json

_SHOW = ModelRoute("/api/show", "ollama", OLLAMA, ("ollama",), gated=False, loads_model=False, old_model_field="name")
_CHAT = ModelRoute("/api/chat", "ollama", OLLAMA, _SHOW.kinds)
_EMBED = ModelRoute("/api/embed", "ollama", OLLAMA, _SHOW.kinds)
_TIMEOUT = 2


class Ollama:
    """Makes the pool look like one Ollama, and refuses a prompt that Ollama would silently cut."""

    stage = Stage.RESUME.after  # Inside `translate`, so that it sees the prompt that is sent.

    @hookimpl
    def endpoints(self) -> list[Route | Endpoint | ModelRoute]:
        routes = [Route("/api/tags", _tags), Route("/api/ps", _running), Route("/api/version", _version)]
        return [*routes, Endpoint(Route("/", _root), "anyone"), _SHOW]

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        if call.route is _SHOW and not backend.has_route(_SHOW):
            return nullcontext(Reply(backend=backend).with_json(_shown(backend.context_for(call.model))))
        if not backend.server_kind.cuts_long_prompts or not may_overflow(call, backend):
            return call_next(call)
        return embedded_whole(call, call_next) if call.route.operation.pools else unless_cut(call, backend, call_next)

    @hookimpl
    def translates(self, route: ModelRoute) -> bool:
        return route is _SHOW

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        """A real Ollama describes a model better than we can."""
        return [b for b in backends if b.has_route(_SHOW)] or backends if call.route is _SHOW else backends


async def _root(request: Request) -> PlainTextResponse:
    """Its command asks this before anything else, and some clients look for these words."""
    has_ollama = any(_offers(request.app, backend) for backend in request.app.pool)
    return PlainTextResponse("Ollama is running" if has_ollama else "llmgate is running")


async def _tags(request: Request) -> JSONResponse:
    found = await _described(request, "/api/tags")
    return JSONResponse({"models": [_unknown(name) | (about or {}) | _named(name) for name, about in found.items()]})


async def _running(request: Request) -> JSONResponse:
    found = await _described(request, "/api/ps")
    return JSONResponse({"models": [about | _named(name) for name, about in found.items() if about]})


async def _version(request: Request) -> JSONResponse:
    """The oldest, since a client uses it to decide which features it may count on."""
    answers = await _ask(request.app, [b for b in request.app.pool if b.has_route(_CHAT)], "/api/version")
    versions = [answer["version"] for answer in answers.values() if isinstance(answer.get("version"), str)]
    oldest = min(versions, key=lambda text: [int(part) for part in re.findall(r"\d{1,9}", text)], default="0.0.0")
    return JSONResponse({"version": oldest, "llmgate": __version__})


async def _described(request: Request, path: str) -> dict[str, Json | None]:
    """Each name that the caller may use on Ollama's routes, with what a backend says of it at `path`."""
    gateway: Gateway = request.app
    entries = await gateway.models(request.state.call)
    answers = await _ask(gateway, {b for entry in entries for b in entry["backends"] if b.has_route(_CHAT)}, path)
    described = {
        (backend, str(model.get("name"))): {key: value for key, value in model.items() if key != "remote_host"}
        for backend, answer in answers.items()
        for model in (answer["models"] if isinstance(answer.get("models"), list) else ())
        if isinstance(model, dict)
    }
    found = {}
    for entry in entries:
        if keys := [(b, b.listed_name(entry["model"])) for b in entry["backends"] if _offers(gateway, b)]:
            found[entry["id"]] = next((described[key] for key in keys if key in described), None)
    return found


async def _ask(gateway: Gateway, backends: Iterable[Backend], path: str) -> dict[Backend, Json]:
    async def one(backend: Backend) -> Json:
        try:
            answer = (await gateway.pool.fetch(backend, path, timeout=_TIMEOUT)).json()
        except (BackendError, ValueError):
            return {}
        return answer if isinstance(answer, dict) else {}

    live = [backend for backend in backends if backend.live]
    return dict(zip(live, await asyncio.gather(*map(one, live)), strict=True))


def _offers(gateway: Gateway, backend: Backend) -> bool:
    return gateway.pool.offers(backend, _CHAT) or gateway.pool.offers(backend, _EMBED)


def _shown(context: int | None) -> Json:
    """Other servers do not say what a model can do. Clients hide what is not listed, and a backend refuses clearly."""
    about = {"general.architecture": "unknown"} | ({"unknown.context_length": context} if context else {})
    return {"capabilities": ["completion", "tools", "vision"], "details": {}, "model_info": about}


def _unknown(name: str) -> Json:
    """A model stays listed while its backends are down, as in /v1/models. Ollama's command needs a digest."""
    digest = hashlib.sha256(name.encode()).hexdigest()
    return {"modified_at": "1970-01-01T00:00:00Z", "size": 0, "digest": digest, "details": {}}


def _named(name: str) -> Json:
    return {"name": name, "model": name}
