"""The backends, their states, and the failure table's second column."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llmgate.backend import Backend, State
from llmgate.call import Call
from llmgate.errors import BackendError, ConfigError, Failure
from llmgate.headers import Headers
from llmgate.protocol import jsontext
from llmgate.relay.link import Link, decoded, read_whole
from llmgate.reply import Reply
from llmgate.routes import ModelRoute
from llmgate.settings import MIB, Timeouts

logger = logging.getLogger("llmgate")

FIRST_BACK_OFF = 0.5
LONGEST_BACK_OFF = 30.0
PATH_BACK_OFF = 1.0
SUSPECT_AFTER = 3
LONGEST_DISCOVERY = 10.0

_LEARNABLE = frozenset(
    {"kind", "models", "aliases", "slots", "model_slots", "context", "on_demand", "max_models", "loaded", "probed"}
)


@dataclass
class _Standing:
    link: Link
    epoch: int = 0
    """Rises with each change of state, so that calls sent before it cannot cause the same change again."""
    strikes: int = 0
    suspicions: int = 0
    timer: asyncio.TimerHandle | None = None


class Pool:
    """`gateway.pool`: plugins add, remove and watch backends here, and tell it what they learn."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._members: dict[Backend, _Standing] = {}
        self._serving: dict[tuple[str, str], list[Backend]] = {}
        self._watchers: dict[Callable[[Backend], None], None] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[Backend]:
        return iter(list(self._members))

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, backend: object) -> bool:
        return backend in self._members

    def get(self, name: str) -> Backend | None:
        return next((backend for backend in self._members if backend.name == name), None)

    def check(self, backend: Backend) -> None:
        """Raises `ConfigError` if its transport, proxy or certificates would not do."""
        Link(backend, self._timeouts)

    def add(self, backend: Backend, state: State = State.READY) -> Backend:
        names = {member.name for member in self._members}
        if backend.name in names:
            raise ConfigError(f"there are two backends named {backend.name!r}.")
        link = Link(backend, self._timeouts)
        spare = (f"backend-{number}" for number in range(len(names) + 1, 2 * len(names) + 2))
        backend.name = backend.name or next(name for name in spare if name not in names)
        backend.state = state
        self._members[backend] = _Standing(link)
        self._changed(backend)
        return backend

    def remove(self, backend: Backend) -> None:
        """It gets no new calls; those that it has run to their end."""
        self.set_state(backend, State.DRAINING)
        self._retire(self._members.pop(backend).link)
        self._changed(backend)

    def reconfigure(self, backend: Backend, like: Backend) -> None:
        """Gives a backend the options of another, keeping its state, its calls and so its count of slots."""
        standing, link = self._members[backend], Link(like, self._timeouts)
        backend.adopt(like)
        link.backend = backend
        self._retire(standing.link)
        standing.link = link
        self._changed(backend)

    def set_state(self, backend: Backend, state: State, note: str = "") -> None:
        standing = self._members.get(backend)
        if standing is None or (backend.state is state and state is not State.BACKED_OFF):
            return
        if standing.timer is not None:
            standing.timer.cancel()
        standing.epoch += 1
        backend.evictions += state is State.DOWN
        backend.state, backend.note = state, note
        level = logging.WARNING if state in (State.DOWN, State.BACKED_OFF) else logging.INFO
        logger.log(level, "Backend %r is %s%s", backend.name, state, f": {note}." if note else ".")
        self._changed(backend)

    def learn(self, backend: Backend, **facts: Any) -> None:
        """Records what a probe found, except where the operator said otherwise."""
        if unknown := facts.keys() - _LEARNABLE:
            raise TypeError(f"a backend has no {min(unknown)!r} to learn")
        if "models" in facts:
            facts["known"] = True
        news = {k: v for k, v in facts.items() if backend.options.get(k) is None and getattr(backend, k) != v}
        for name, value in news.items():
            setattr(backend, name, value)
        if news and backend in self._members:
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
        for backend in self._members:
            for model in backend.models:
                found.setdefault(model, []).append(backend)
        return found

    def names(self, model: str) -> list[str]:
        """Every name of a model, such as Ollama's with and without `:latest`. One that the pool lists is first."""
        names = []
        for backend in self._members:
            if backend.aliases and backend.serves(model):
                theirs = backend.resident(model)
                names += [model if model in backend.models else theirs, theirs]
                names += [alias for alias, listed in backend.aliases.items() if listed == theirs]
        return list(dict.fromkeys([*names, model]))

    def serving(self, model: str, route: ModelRoute) -> list[Backend]:
        """The live backends that have this model (or any, for "") on this route. Do not change the list."""
        key = (model, route.path)
        found = self._serving.get(key)
        if found is None:
            found = [b for b in self._members if b.live and b.has(route) and (not model or b.serves(model))]
            if found and route.gated:  # Clients choose the other keys, without bound.
                self._serving[key] = found
        return found

    async def fetch(self, backend: Backend, path: str, json: Any = None, *, timeout: float = 5) -> Reply:
        """Asks a backend something, with its credentials and no slot: a GET, or a POST of `json`.

        Any status is returned. No answer raises `BackendError`, and changes no state.
        """
        path, _, query = path.partition("?")
        body, headers = (b"", {}) if json is None else (jsontext.encode(json), {b"content-type": b"application/json"})
        link, _ = self.enter(backend)
        try:
            request = link.request("POST" if body else "GET", path, query.encode(), headers, body)
            request.timeouts = Timeouts(connect=link.timeouts.connect, first_byte=timeout, silence=timeout)
            response = decoded(await link.transport.send(request))
            try:
                body = await read_whole(response, request.timeouts, 32 * MIB)
                return Reply(response.status, Headers(response.headers), body, backend=backend)
            finally:
                await response.aclose()
        finally:
            if link.leave():
                await link.transport.aclose()

    # The rest is for the core.

    async def discovery(self) -> None:
        """Waits, for a while, until each backend that has just been added or undrained has been probed."""
        changed = asyncio.Event()
        unwatch = self.watch(lambda backend: changed.set())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_DISCOVERY):
                    while any(map(_awaits_probe, self._members)):
                        await changed.wait()
                        changed.clear()
        finally:
            unwatch()

    def enter(self, backend: Backend) -> tuple[Link, int]:
        """Begins an exchange, which `leave` on the link ends. The number is for `failed`."""
        standing = self._members.get(backend)
        if standing is None:  # It left the pool while a call held a lease on it.
            standing = _Standing(Link(backend, self._timeouts))
            standing.link.retired = True
        standing.link.exchanges += 1
        return standing.link, standing.epoch

    def use_timeouts(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        for standing in self._members.values():
            standing.link.use_timeouts(timeouts)

    def succeeded(self, backend: Backend, call: Call) -> None:
        standing = self._members.get(backend)
        if standing and (backend.note or standing.strikes or standing.suspicions) and backend.state is State.READY:
            standing.strikes = standing.suspicions = 0
            backend.note = ""
        if len(attempts := call.record.attempts) > 1:
            # A request that fails everywhere says nothing of a server. One that fails only there does, once.
            counted = call.shared.setdefault("pool.suspected", set())
            failed = {a.backend for a in attempts if a.failure in (Failure.SERVER, Failure.TIMEOUT)} - counted
            failed.discard(backend.name)
            counted |= failed
            for suspect in filter(None, map(self.get, failed)):
                self._members[suspect].suspicions += 1
                if self._members[suspect].suspicions >= SUSPECT_AFTER and suspect.state is State.READY:
                    self._back_off(suspect, "it fails calls that others serve")

    def failed(self, backend: Backend, error: BackendError, epoch: int) -> None:
        standing = self._members.get(backend)
        if standing is None or epoch != standing.epoch or backend.state not in (State.READY, State.BACKED_OFF):
            return
        cause = (error.summary or error.message).removeprefix(f"Backend {backend.name!r}: ")
        if error.failure in (Failure.UNREACHABLE, Failure.DIED):
            self.set_state(backend, State.DOWN, cause)
            if not backend.probed:
                self._readmit_later(backend, None)
        elif error.failure is Failure.PATH:
            self._back_off(backend, cause, PATH_BACK_OFF)
        elif error.failure is Failure.BUSY:
            self._back_off(backend, cause, error.retry_after)
        elif error.failure is Failure.MISCONFIGURED:
            self.note(backend, cause)

    async def aclose(self) -> None:
        for backend, standing in list(self._members.items()):
            if standing.timer is not None and not standing.timer.cancelled():
                self.set_state(backend, State.READY)  # Its timer would not outlive the event loop.
            await standing.link.transport.aclose()
        await asyncio.gather(*self._closing)

    def _back_off(self, backend: Backend, cause: str, seconds: float | None = None) -> None:
        self.set_state(backend, State.BACKED_OFF, cause)
        self._readmit_later(backend, seconds)

    def _readmit_later(self, backend: Backend, seconds: float | None) -> None:
        standing = self._members[backend]
        seconds = seconds or min(FIRST_BACK_OFF * 2 ** min(standing.strikes, 10), LONGEST_BACK_OFF)
        standing.strikes += 1
        standing.timer = asyncio.get_running_loop().call_later(seconds, self.set_state, backend, State.READY)

    def _retire(self, link: Link) -> None:
        link.retired = True
        if not link.exchanges:
            try:
                task = asyncio.get_running_loop().create_task(link.transport.aclose())
            except RuntimeError:
                return  # With no loop there are no connections.
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def _changed(self, backend: Backend) -> None:
        self._serving.clear()
        for watcher in list(self._watchers):
            try:
                watcher(backend)
            except Exception:
                logger.exception("A watcher of the pool raised.")


def _awaits_probe(backend: Backend) -> bool:
    unseen = backend.state is State.LOADING or (backend.state is State.READY and not backend.known)
    return backend.probed and unseen and not backend.note
