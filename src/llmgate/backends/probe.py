"""Asks a backend what it is and what it has. No probe loads a model, wakes one or takes a slot."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from llmgate.errors import BackendError, Failure
from llmgate.protocol.jsontext import Json
from llmgate.reply import Reply

if TYPE_CHECKING:
    from llmgate.backends.backend import Backend
    from llmgate.backends.kinds.base import ServerKind
    from llmgate.backends.pool import Pool

_MOST_PAGES = 100


class Probe(Struct, eq=False):
    """Raises `BackendError`: `BUSY` if the server is not ready, `MISCONFIGURED` if it will not say what it has."""

    pool: Pool
    backend: Backend
    timeout: float = 5

    async def ping(self) -> None:
        await self.backend.server_kind.ping(self)

    async def discover(self, *, identify: bool = True) -> Json:
        """Facts for `pool.learn`. Without `identify`, a kind that was learned earlier is taken to hold."""
        backend = self.backend
        status, listed = await self.fetch("/v1/models")
        if status in (401, 403):
            problem = f"it refused the gateway's credentials ({status}); check its api_key"
            raise BackendError(Failure.MISCONFIGURED, problem)
        if (status != 200 or "error" in listed) and not backend.models_known:  # LM Studio says so under a 200.
            said = "with an error" if status == 200 else status
            problem = f"it answered {said} when asked for its models; check its URL, or set `models`"
            raise BackendError(Failure.MISCONFIGURED, problem)
        models = [entry for entry in entries(listed, "data") if isinstance(entry.get("id"), str)]
        known = "kind" in backend.stated or (backend.kind and not identify)
        kind = backend.server_kind if known else await self._identify(models)
        facts: Json = {"kind": kind.name, "on_demand": kind.on_demand or "max_models" in backend.stated}
        facts |= {"models": {entry["id"]: entry["id"] for entry in models}} | await kind.discover(self, models)
        if status != 200 or "error" in listed:
            del facts["models"]
        return facts

    async def fetch(self, path: str) -> tuple[int, Json]:
        """The status, and the JSON of a 200, from a route that the server must have."""
        reply = await self._reply(path)
        return reply.status, _json(reply)

    async def optional(self, path: str) -> Json | None:
        """As `fetch`, but None if the server lacks the route. It is then not asked again for a while."""
        page = await self.page(path)
        return None if page is None else _json(Reply(body=page))

    async def page(self, path: str) -> bytes | None:
        """As `optional`, for a route whose answer need not be JSON."""
        if self.backend.lacks(path):
            return None
        reply = await self._reply(path)
        if reply.status not in (200, 429, 500):
            self.pool.found_missing(self.backend, path)
        return reply.body if reply.status == 200 else None

    async def get(self, path: str, json: Json | None = None) -> Json:
        """The JSON from a route that the server may lack, or else an empty dict."""
        return _json(await self.pool.fetch(self.backend, path, json, timeout=self.timeout))

    async def pages(self, path: str, after: Callable[[Json], str | None], key_header: str | None = None) -> list[Json]:
        """Each page of a list. `after` gives what to add to `path` for the next one, or None on the last."""
        pages: list[Json] = []
        more: str | None = ""
        while more is not None and len(pages) < _MOST_PAGES:
            reply = await self.pool.upstream(self.backend).client.fetch(path + more, None, self.timeout, key_header)
            if pages and reply.status != 200:  # Half a list would make the other models vanish.
                raise BackendError(Failure.MISCONFIGURED, f"it answered {reply.status} for a page of its models")
            pages.append(_json(reply))
            more = after(pages[-1])
        return pages

    async def _reply(self, path: str) -> Reply:
        reply = await self.pool.fetch(self.backend, path, timeout=self.timeout)
        if reply.status in (502, 503, 504):
            raise BackendError(Failure.BUSY, "it says that it is not ready")
        return reply

    async def _identify(self, models: list[Json]) -> ServerKind:
        kinds, owners = list(self.pool.kinds.values()), {str(entry.get("owned_by")) for entry in models}
        for kind in kinds:
            if len(owners) == 1 and owners.issubset(kind.owned_by):
                return kind
        for kind in kinds:
            if await kind.detect(self):
                return kind
        return self.pool.kinds["openai"]


def _json(reply: Reply) -> Json:
    try:
        value = reply.json() if reply.status == 200 else {}
    except ValueError:
        return {}
    return {"data": value} if isinstance(value, list) else value if isinstance(value, dict) else {}


def entries(document: Json, key: str) -> list[Json]:
    found = document.get(key)
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def least(values: Iterable[object]) -> int | None:
    """The smallest of those that are positive integers."""
    return min((value for value in values if type(value) is int and value > 0), default=None)
