"""Lets an operator change the pool while it runs. Each change is a permanent memo, so it reaches every worker."""

import json
import logging
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from anyio.abc import TaskGroup
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from llmgate import Backend, ConfigError, Endpoint, Gateway, GatewayError, State, fan_out, hookimpl, invalid, read_json

logger = logging.getLogger("llmgate")

# Memo keys. The 1 is the format's version. All but the last are followed by a backend's `key`.
_PREFIX = "admin/1/"
_ADDED, _DRAINED, _REMOVED, _RELOADED = (f"{_PREFIX}{name}/" for name in ("added", "drained", "removed", "reloaded"))
_NAME_PART = re.compile(r"[^\x00-\x1f\x7f]{1,200}")


class Admin:
    """An API to list, add, drain and remove backends, and to reload."""

    def __init__(self) -> None:
        self._drained: set[str] = set()
        self._held: dict[Backend, tuple[str, State]] = {}
        """Each backend that is drained, with its key and its state at the time."""
        self._removed: set[str] = set()
        self._reloaded: bytes | None = None

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        routes = [
            Route("/admin/backends", self._list_or_add, methods=["GET", "POST"]),
            Route("/admin/backends/{name:path}/drain", self._drain, methods=["POST", "DELETE"]),
            Route("/admin/backends/{name:path}", self._remove, methods=["DELETE"]),
            Route("/admin/reload", self._reload, methods=["POST"]),
        ]
        return [Endpoint(route, "viewers") for route in routes]

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        self._gateway = gateway
        async with fan_out() as tasks:
            self._tasks: TaskGroup = tasks
            self._reloaded = await gateway.stores.memos.get(_RELOADED)
            unfollow, unwatch = gateway.stores.follow(_PREFIX, self._on_memo), gateway.pool.watch(self._enforce)
            try:
                yield
            finally:
                unfollow()
                unwatch()

    async def _list_or_add(self, request: Request) -> JSONResponse:
        if request.method != "POST":
            return JSONResponse({"data": [backend.describe() for backend in self._gateway.pool]})
        options = await read_json(request)
        try:
            backend = self._checked(options)
        except (ConfigError, ValueError) as error:
            raise invalid(str(error).removeprefix("Backend.")) from None
        for kind in (_REMOVED, _DRAINED, _ADDED):  # The last may be left from before the file listed and dropped it.
            await self._put(kind + backend.name, None)
        await self._put(_ADDED + backend.name, json.dumps(options | {"name": backend.name}).encode())
        await self._gateway.pool.discovery()
        return JSONResponse(self._named(backend.name).describe(), 201)

    async def _drain(self, request: Request) -> JSONResponse:
        backend = self._named(request.path_params["name"])
        await self._put(_DRAINED + backend.key, b"1" if request.method == "POST" else None)
        if backend.state is State.LOADING:
            await self._gateway.pool.discovery()
        return JSONResponse(backend.describe())

    async def _remove(self, request: Request) -> JSONResponse:
        backend = self._named(request.path_params["name"])
        if backend in self._gateway.pool.owned(self):
            await self._put(_ADDED + backend.name, None)
        else:
            await self._put(_REMOVED + backend.key, secrets.token_hex(8).encode())
        await self._put(_DRAINED + backend.key, None)
        return JSONResponse(backend.describe())

    async def _reload(self, request: Request) -> JSONResponse:
        self._reloaded, told = secrets.token_hex(8).encode(), False
        with suppress(GatewayError):  # First, since the new file may move this worker to another store.
            await self._put(_RELOADED, self._reloaded)
            told = True
        try:
            await self._gateway.reload()
        except ConfigError as error:
            raise invalid(f"{error} The old configuration stays.", code="invalid_config") from None
        if not told:
            await self._put(_RELOADED, self._reloaded)
        return JSONResponse({"reloaded": True, "warnings": await self._gateway.check()})

    def _checked(self, options: dict[str, Any]) -> Backend:
        if unsafe := options.keys() & {"self", "app", "socket", "ca_file"}:
            raise ConfigError(f"{min(unsafe)!r} can be set only in the configuration.")
        backend, pool = Backend(**options), self._gateway.pool
        backend.name = backend.name or backend.address.authority
        if not all(_NAME_PART.fullmatch(part) and part not in (".", "..", "drain") for part in backend.name.split("/")):
            raise ConfigError("name: it could not be part of this API's URLs. Use letters, digits and hyphens.")
        for other in (*pool, *pool.leaving):
            # Two backends for one server would each fill its slots.
            if other.name == backend.name or other.same_server(backend):
                clash = "is in the pool" if other in pool else "is still finishing its calls"
                message = f"Backend {other.name!r} has the same name or URL, and {clash}."
                raise GatewayError(409, message, code="backend_exists")
        pool.check(backend)
        return backend

    def _named(self, name: str) -> Backend:
        if (backend := self._gateway.pool.get(name)) is None:
            message = f"There is no backend {name[:200]!r}. GET /admin/backends lists them."
            raise GatewayError(404, message, code="backend_not_found")
        return backend

    async def _put(self, key: str, value: bytes | None) -> None:
        await self._gateway.stores.memos.put(key, value)

    def _on_memo(self, memo: str, value: bytes | None) -> None:
        pool, key = self._gateway.pool, memo.split("/", 3)[3]
        backend = next((backend for backend in pool if backend.key == key), None)
        if memo.startswith(_ADDED):
            self._sync(key, Backend(**json.loads(value)) if value else None)
        elif memo.startswith(_REMOVED):
            self._removed.discard(key)
            if value is not None:
                if backend is not None:
                    pool.remove(backend)
                self._removed.add(key)
        elif memo.startswith(_DRAINED):
            (self._drained.discard if value is None else self._drained.add)(key)
            if backend is not None:
                self._enforce(backend)
        elif memo == _RELOADED and value not in (None, self._reloaded):
            self._reloaded = value
            self._tasks.start_soon(self._reload_too)

    def _sync(self, name: str, added: Backend | None) -> None:
        pool = self._gateway.pool
        others = [backend for backend in pool.owned(self) if backend.name != name]
        pool.sync(self, others)
        if added is not None and not any(map(added.same_server, pool)):  # The file may list it by now.
            pool.sync(self, [*others, added], strict=False)

    def _enforce(self, backend: Backend) -> None:
        """A drain holds whoever else sets the state. A removal ends when a reload brings the backend back."""
        pool, key, held = self._gateway.pool, backend.key, self._held.pop(backend, None)
        if backend not in pool:
            return
        if held is not None and held[0] != key:  # A reload renamed it.
            self._drained.add(key)
            self._tasks.start_soon(self._put_all, {_DRAINED + key: b"1", _DRAINED + held[0]: None})
        if key in self._removed and backend.state is not State.DRAINING:
            self._removed.discard(key)
            self._tasks.start_soon(self._put_all, {_REMOVED + key: None})
        if key in self._drained:
            self._held[backend] = key, held[1] if held and backend.state is State.DRAINING else backend.state
            pool.set_state(backend, State.DRAINING, "an admin asked for it")
        elif held is not None:
            # It may have been restarted meanwhile, with other models or fewer slots, so a probe comes first.
            returning = State.LOADING if backend.probed else State.READY
            pool.set_state(backend, State.COLD if held[1] is State.COLD else returning)

    async def _put_all(self, memos: Mapping[str, bytes | None]) -> None:
        try:
            for key, value in memos.items():
                await self._put(key, value)
        except GatewayError as error:
            logger.error("A reload changed a drained or removed backend, and other workers were not told: %s", error)

    async def _reload_too(self) -> None:
        try:
            await self._gateway.reload()
        except ConfigError as error:
            logger.error("%s The old configuration stays.", error)
