"""How to recognise each kind of server, and what to ask it. No probe loads a model, wakes one or takes a slot."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from llmgate import Backend, Pool, Reply

_OWNERS = {"llamacpp": "llama.cpp", "vllm": "vllm", "sglang": "sglang", "llmgate": "openai"}
# SGLang's /health generates a token, so it is asked for its models instead.
_PINGS = {"llama.cpp": "/health", "vllm": "/health", "ollama": "/api/version"}


class LoadingError(Exception):
    pass


class RefusedError(Exception):
    """The server is up, but will not say what it has."""


class Prober:
    def __init__(self, pool: Pool, backend: Backend, timeout: float) -> None:
        self.guessed_slots = False
        self._pool = pool
        self._backend = backend
        self._timeout = timeout

    async def ping(self) -> None:
        if self._backend.on_demand:
            await self.discover(identify=False)  # What is loaded changes from minute to minute.
        else:
            await self._fetch(_PINGS.get(self._backend.kind or "", "/v1/models"))

    async def discover(self, *, identify: bool) -> None:
        backend = self._backend
        reply = await self._fetch("/v1/models")
        models = [entry for entry in _list(_json(reply), "data") if isinstance(entry.get("id"), str)]
        if reply.status in (401, 403):
            raise RefusedError(f"it refused the gateway's credentials ({reply.status}); check its api_key")
        if reply.status != 200 and not backend.known:
            raise RefusedError(f"it answered {reply.status} when asked for its models; check its URL, or set `models`")
        kind: str | None = backend.options["kind"] or (None if identify else backend.kind)
        kind = kind or await self._identify(models)
        facts: dict[str, Any] = {"kind": kind, "on_demand": backend.options["max_models"] is not None}
        if reply.status == 200:
            facts["models"] = {entry["id"]: entry["id"] for entry in models}
        if kind == "llama.cpp":
            facts |= await self._llama(models)
        elif kind == "ollama":
            facts |= await self._ollama(models)
        elif kind in ("vllm", "sglang"):
            facts["context"] = _least(entry.get("max_model_len") for entry in models)
        if kind == "sglang":
            ranks = _list(await self._get("/v1/loads?include=core"), "loads")
            facts["slots"] = sum(_least([rank.get("max_running_requests")]) or 0 for rank in ranks) or None
        if self.guessed_slots:
            facts.setdefault("slots", None)
            self.guessed_slots = False
        self._pool.learn(backend, **facts)

    async def _identify(self, models: list[dict[str, Any]]) -> str:
        owners = {str(entry.get("owned_by")) for entry in models}
        if len(owners) == 1 and (kind := _OWNERS.get(owners.pop())):
            return kind
        props = await self._get("/props")
        if "total_slots" in props or props.get("role") == "router":
            return "llama.cpp"
        version = await self._get("/api/version")
        return "ollama" if "version" in version and "llmgate" not in version else "openai"

    async def _llama(self, models: list[dict[str, Any]]) -> dict[str, Any]:
        reply = await self._fetch("/props")
        if reply.status == 401:  # Its list of models is public, but nothing else is.
            self._pool.note(self._backend, "it refused the gateway's credentials (401); check its api_key")
        props = _json(reply)
        aliases = {name: e["id"] for e in models for name in e.get("aliases") or () if name != e["id"]}
        if props.get("role") != "router":
            return {"aliases": aliases, "slots": _least([props.get("total_slots")]), "context": _context(props)}
        states = {entry["id"]: (entry.get("status") or {}).get("value") for entry in models}
        slots, contexts = dict(self._backend.model_slots), []
        for model in (model for model, state in states.items() if state == "loaded"):
            # Without autoload=false, a GET loads the model.
            own = await self._get(f"/props?model={quote(model, safe='')}&autoload=false")
            slots[model] = _least([own.get("total_slots")]) or 1
            contexts.append(_context(own))
        return {
            "aliases": aliases,
            "on_demand": True,
            "max_models": _least([props.get("max_instances")]) or max(len(models), 1),
            "loaded": frozenset(model for model, state in states.items() if state in ("loaded", "loading", "sleeping")),
            "model_slots": slots,
            "context": _least(contexts) or self._backend.context,
        }

    async def _ollama(self, models: list[dict[str, Any]]) -> dict[str, Any]:
        running = _list(await self._get("/api/ps"), "models")
        loaded = frozenset(str(entry.get("name")) for entry in running)
        return {
            "aliases": {e["id"].removesuffix(":latest"): e["id"] for e in models if e["id"].endswith(":latest")},
            "on_demand": True,
            # How many fit depends on their sizes, so count on no more than it has been seen to hold.
            "max_models": max(len(loaded), self._backend.max_models or 1),
            "loaded": loaded,
            "context": _least(entry.get("context_length") for entry in running) or self._backend.context,
        }

    async def _fetch(self, path: str) -> Reply:
        reply = await self._pool.fetch(self._backend, path, timeout=self._timeout)
        if reply.status in (502, 503, 504):
            raise LoadingError
        return reply

    async def _get(self, path: str) -> dict[str, Any]:
        """For routes that a server may well lack."""
        return _json(await self._pool.fetch(self._backend, path, timeout=self._timeout))


def _json(reply: Reply) -> dict[str, Any]:
    try:
        value = reply.json() if reply.status == 200 else {}
    except ValueError:
        return {}
    return {"data": value} if isinstance(value, list) else value if isinstance(value, dict) else {}


def _list(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = document.get(key)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _context(props: dict[str, Any]) -> int | None:
    return _least([(props.get("default_generation_settings") or {}).get("n_ctx")])


def _least(values: Any) -> int | None:
    return min((value for value in values if type(value) is int and value > 0), default=None)
