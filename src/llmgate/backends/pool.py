"""The backends of a gateway, and their states."""

import asyncio
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import anyio
from msgspec.structs import replace

from llmgate.backends.backend import LEARNABLE, Backend, State
from llmgate.backends.breaker import CircuitBreaker
from llmgate.backends.kinds import BUILT_IN, UNRECOGNISED, all_wordings
from llmgate.backends.kinds.base import ServerKind
from llmgate.backends.owners import Owners
from llmgate.backends.restarts import Restarts
from llmgate.concurrency import BackgroundTasks
from llmgate.config.settings import Timeouts
from llmgate.errors import ConfigError, suggest
from llmgate.reply import Reply
from llmgate.routes import ModelRoute
from llmgate.upstream.client import UpstreamClient

logger = logging.getLogger("llmgate")

Translator = Callable[[Backend, ModelRoute], bool]
LONGEST_DISCOVERY = 10.0
_MISSING_SECONDS = 30.0
_MOST_MISSING = 64


@dataclass
class Upstream:
    """The pool's means of reaching one backend, and of judging its failures."""

    client: UpstreamClient
    breaker: CircuitBreaker
    concessions: dict[str, Any] = field(default_factory=dict)
    """What the relay has learned that each model refuses."""


class Pool:
    """`gateway.pool`: plugins add, remove and watch backends here, and tell it what they learn."""

    def __init__(self) -> None:
        self.owners = Owners(self)
        self.restarts = Restarts(self)
        self.share = 0, 1
        """This worker's place among those that share out the learned slots, and their number."""
        self._upstreams: dict[Backend, Upstream] = {}
        self._left: list[Backend] = []
        self._serving: dict[tuple[str, str, str], list[Backend]] = {}
        self._watchers: dict[Callable[[Backend], None], None] = {}
        self._closing = BackgroundTasks()
        self.configure(Timeouts(), BUILT_IN, ())

    def __iter__(self) -> Iterator[Backend]:
        return iter(list(self._upstreams))

    def __len__(self) -> int:
        return len(self._upstreams)

    def __contains__(self, backend: object) -> bool:
        return backend in self._upstreams

    def get(self, name: str) -> Backend | None:
        return next((backend for backend in self._upstreams if backend.name == name), None)

    @property
    def leaving(self) -> list[Backend]:
        """Those that were removed, and still hold calls."""
        self._left = [backend for backend in self._left if backend.in_flight and backend not in self]
        return self._left.copy()

    def sync(
        self, owner: object, backends: Iterable[Backend], state: State = State.READY, *, strict: bool = True
    ) -> None:
        """Makes these the owner's backends. One that cannot join raises, or without `strict` is logged and left out."""
        self.owners.sync(owner, list(backends), state, strict)

    def owned(self, owner: object) -> list[Backend]:
        return self.owners.owned(owner)

    def check(self, backend: Backend) -> None:
        """Raises `ConfigError` if its kind, transport, proxy or certificates would not do."""
        self._client(backend, backend)

    def add(self, backend: Backend, state: State = State.READY) -> Backend:
        names = {other.name for other in self._upstreams}
        if backend.name in names:
            raise ConfigError(f"there are two backends named {backend.name!r}.")
        upstream = self._new_upstream(backend)
        spare = (f"backend-{number}" for number in range(len(names) + 1, 2 * len(names) + 2))
        backend.name = backend.name or next(name for name in spare if name not in names)
        backend.state = state
        self._resolve_kind(backend)
        self._upstreams[backend] = upstream
        self._changed(backend)
        return backend

    def remove(self, backend: Backend) -> None:
        """It gets no new calls; those that it has run to their end."""
        self.set_state(backend, State.DRAINING)
        self._retire(self._upstreams.pop(backend).client)
        self._left = [*self.leaving, backend]
        self._changed(backend)

    def reconfigure(self, backend: Backend, like: Backend) -> None:
        """Gives a backend the options of another, keeping its state, its calls and so its count of slots."""
        client = self._client(backend, like)
        backend.adopt(like)
        self._resolve_kind(backend)
        if upstream := self._upstreams.get(backend):
            self._retire(upstream.client)
            upstream.client, upstream.concessions = client, {}
            self._changed(backend)

    def set_state(self, backend: Backend, state: State, note: str = "") -> None:
        upstream = self._upstreams.get(backend)
        if upstream is None or (backend.state is state and state is not State.BACKED_OFF):
            return
        upstream.breaker.state_changed(state)
        backend.evictions += state is State.DOWN
        backend.state, backend.note = state, note
        if failing := state in (State.DOWN, State.BACKED_OFF, State.SILENT):
            backend.outages.begin(state, note)
        elif state is not State.LOADING:  # A server that restarts is not back until it has loaded.
            backend.outages.end()
        level = logging.WARNING if failing else logging.INFO
        logger.log(level, "Backend %r is %s%s", backend.name, state, f": {note}." if note else ".")
        self._changed(backend)

    def learn(self, backend: Backend, **facts: Any) -> None:
        """Records what a probe found, except where the operator said otherwise."""
        if unknown := facts.keys() - {*LEARNABLE, "probed", "token_scheduled", "paused_models"}:
            raise TypeError(f"a backend has no {min(unknown)!r} to learn")
        if "slots" in facts:
            backend.reported_slots = facts["slots"]
            facts["slots"] = facts["slots"] and self._share_of(facts["slots"])
        if "model_slots" in facts:
            backend.reported_model_slots = reported = facts["model_slots"]
            facts["model_slots"] = {model: self._share_of(slots) for model, slots in reported.items()}
        if "models" in facts:
            facts["models_known"] = True
        news = {k: v for k, v in facts.items() if k not in backend.stated and getattr(backend, k) != v}
        vars(backend).update(news)
        self._resolve_kind(backend)
        if news and backend in self._upstreams:
            self._changed(backend)

    def note(self, backend: Backend, note: str) -> None:
        """Tells the operator of a problem, once."""
        if note != backend.note:
            backend.note = note
            logger.warning("Backend %r: %s.", backend.name, note)
            self._changed(backend)

    def watch(self, changed: Callable[[Backend], None]) -> Callable[[], None]:
        """Calls `changed` when a backend comes, goes or changes, until the function returned is called."""
        self._watchers[changed] = None
        return lambda: self._watchers.pop(changed, None)

    def models(self) -> dict[str, list[Backend]]:
        """Each model, and the backends that have it, live or not."""
        found: dict[str, list[Backend]] = {}
        for backend in self._upstreams:
            for model in backend.models:
                found.setdefault(model, []).append(backend)
        return found

    def names(self, model: str) -> list[str]:
        """Every name of a model, such as Ollama's with and without `:latest`. One that the pool lists is first."""
        names = []
        for backend in self._upstreams:
            if backend.aliases and backend.serves(model):
                theirs = backend.listed_name(model)
                names += [model if model in backend.models else theirs, theirs]
                names += [alias for alias, listed in backend.aliases.items() if listed == theirs]
        return list(dict.fromkeys([*names, model]))

    def offers(self, backend: Backend, route: ModelRoute) -> bool:
        """Whether a backend can serve a route's calls, itself or through a plugin that translates them."""
        return backend.has_route(route) or self.translates(backend, route)

    def translates(self, backend: Backend, route: ModelRoute) -> bool:
        return any(translates(backend, route) for translates in self._translators)

    def serving(self, model: str, route: ModelRoute) -> list[Backend]:
        """The live backends that have this model (or any, for "") on this route. Do not change the list."""
        key = (model, route.path, route.name)
        found = self._serving.get(key)
        if found is None:
            found = [b for b in self._upstreams if b.live and (not model or b.serves(model)) and self.offers(b, route)]
            if having := [b for b in found if not b.lacks(route.backend_path) or self.translates(b, route)]:
                found = having  # Only a preference, since the 404 may have come from a proxy during an upgrade.
            if found and route.gated and not any(b.lacks(route.backend_path) for b in self._upstreams):
                # Clients choose the other keys, without bound.
                self._serving[key] = found
        return found

    async def fetch(self, backend: Backend, path: str, json: Any = None, *, timeout: float = 5) -> Reply:
        """Asks a backend something, with its credentials and no slot: a GET, or a POST of `json`.

        Any status is returned. No answer raises `BackendError`, and changes no state.
        """
        return replace(await self.upstream(backend).client.fetch(path, json, timeout), backend=backend)

    async def discovery(self) -> None:
        """Waits, for a while, until each backend that has just been added or undrained has been probed."""
        changed = asyncio.Event()
        unwatch = self.watch(lambda backend: changed.set())
        try:
            with anyio.move_on_after(LONGEST_DISCOVERY):
                while any(map(_awaits_probe, self._upstreams)):
                    await changed.wait()
                    changed.clear()
        finally:
            unwatch()

    # The rest is for the core.

    def share_slots(self, place: int, workers: int) -> None:
        if self.share != (place, workers):
            self.share = place, workers
            for backend in self:
                self.learn(backend, slots=backend.reported_slots, model_slots=backend.reported_model_slots)

    def found_missing(self, backend: Backend, path: str) -> None:
        kept = [pair for pair in backend.missing_paths.items() if pair[0] != path][1 - _MOST_MISSING :]
        backend.missing_paths = dict([*kept, (path, monotonic() + _MISSING_SECONDS)])
        self._serving.clear()

    def configure(self, timeouts: Timeouts, kinds: Mapping[str, ServerKind], translators: Sequence[Translator]) -> None:
        self._translators = translators
        self._timeouts, self.kinds, self.wordings = timeouts, kinds, all_wordings(kinds.values())
        self.unsupported: dict[str, set[str]] = {}
        """For each path, the fields that some kind of server would silently leave out."""
        for kind in kinds.values():
            for path, names in kind.unsupported_fields.items():
                self.unsupported.setdefault(path, set()).update(names)
        self._serving.clear()
        for backend, upstream in self._upstreams.items():
            upstream.client.use_timeouts(timeouts)
            self._resolve_kind(backend)

    def upstream(self, backend: Backend) -> Upstream:
        upstream = self._upstreams.get(backend)
        if upstream is None:  # It left the pool while a call held a lease on it.
            upstream = self._new_upstream(backend)
            upstream.client.retired = True
        return upstream

    async def aclose(self) -> None:
        await self.restarts.aclose()
        for upstream in list(self._upstreams.values()):
            upstream.breaker.close()
            await upstream.client.transport.aclose()
        await self._closing.finish(None)

    def _share_of(self, slots: int) -> int:
        place, workers = self.share
        return max((slots + workers - 1 - place) // workers, 1)

    def _new_upstream(self, backend: Backend) -> Upstream:
        return Upstream(self._client(backend, backend), CircuitBreaker(backend, self))

    def _client(self, backend: Backend, like: Backend) -> UpstreamClient:
        check_kind(like, self.kinds)
        target = self.kinds.get(str(like.stated.get("kind")), UNRECOGNISED).reached_by(like.target)
        return UpstreamClient(target, self._timeouts, functools.partial(self.restarts.suspect, backend))

    def _resolve_kind(self, backend: Backend) -> None:
        backend.server_kind = self.kinds.get(backend.kind or "", UNRECOGNISED)
        backend.on_demand |= backend.server_kind.on_demand and "kind" in backend.stated

    def _retire(self, client: UpstreamClient) -> None:
        client.retired = True
        if not client.users:
            with suppress(RuntimeError):  # With no loop there are no connections.
                asyncio.get_running_loop()
                self._closing.spawn(client.transport.aclose(), "A backend's connections could not be closed.")

    def _changed(self, backend: Backend) -> None:
        self._serving.clear()
        for watcher in list(self._watchers):
            try:
                watcher(backend)
            except Exception:
                logger.exception("A watcher of the pool raised.")


def check_kind(backend: Backend, kinds: Mapping[str, ServerKind]) -> None:
    if (kind := backend.stated.get("kind")) is not None and kind not in kinds:
        raise ConfigError(f"kind: {kind!r} is not one of {', '.join(kinds)}.{suggest(str(kind), kinds)}")


def _awaits_probe(backend: Backend) -> bool:
    unseen = backend.state is State.LOADING or (backend.state is State.READY and not backend.models_known)
    return backend.probed and unseen and not backend.note
