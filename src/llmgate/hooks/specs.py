"""The hooks. A plugin takes only the arguments that it needs; plain hooks may be `def` or `async def`.

authenticate → rewrite → handle ( route → admit → attempt ( relay ) ) → observe
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

    from llmgate.backends.backend import Backend
    from llmgate.backends.kinds.base import ServerKind
    from llmgate.call import Call, Caller, CallNext, Replying
    from llmgate.claim import Lease
    from llmgate.gateway import Gateway
    from llmgate.hooks.candidates import Candidates
    from llmgate.record import Record
    from llmgate.routes import Endpoint, ModelRoute

hookspec = pluggy.HookspecMarker("llmgate")
hookimpl = pluggy.HookimplMarker("llmgate")


class Position(float):
    """A place in the chain between two stages."""


class Stage(IntEnum):
    """A plugin's `stage` attribute places it in the chain, outermost first. The list orders each stage."""

    GUARD = 0
    HEARTBEAT = 1
    DEFAULT = 2
    VOTE = 3
    FANOUT = 4
    RESUME = 5
    FAILOVER = 6

    @property
    def before(self) -> Position:
        """Just outside this stage's plugins."""
        return Position(self - 0.25)

    @property
    def after(self) -> Position:
        """Just inside them."""
        return Position(self + 0.25)


class Hooks(Protocol):
    @hookspec
    def authenticate(self, call: Call) -> Caller | None:
        """Says who is calling, before any body is read. The first answer wins; none is a 401."""

    @hookspec
    def rewrite(self, call: Call) -> Call:
        """Returns the call, changed or not. Each plugin in turn."""

    @hookspec
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        """Yields a reply, having entered `call_next(call)` any number of times. Nested."""

    @hookspec
    def route(self, call: Call, backends: list[Backend]) -> Sequence[Backend]:
        """Narrows or reorders the backends, best first. It may run again for a call that waits."""

    @hookspec
    def admit(self, call: Call, backends: Candidates) -> AbstractAsyncContextManager[Lease]:
        """Yields a lease on one of the backends. Exactly one plugin provides it."""

    @hookspec
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        """Like `handle`, but once for each try, when the backend is known. Nested."""

    @hookspec
    def observe(self, record: Record, call: Call) -> None:
        """Sees each call once, however it ended. A failure here harms nothing."""

    @hookspec
    def models(self, call: Call, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the entries that `/v1/models` shows. Each plugin in turn, from the last to the first."""

    @hookspec
    def endpoints(self) -> Sequence[BaseRoute | Endpoint | ModelRoute]:
        """Returns routes to add: Starlette's (for callers, unless in an `Endpoint`), or slot-gated ones."""

    @hookspec
    def server_kinds(self) -> Sequence[ServerKind]:
        """Returns kinds of server to add. One with a built-in kind's name replaces it."""

    @hookspec
    def translates(self, backend: Backend, route: ModelRoute) -> bool:
        """Says that its `attempt` can serve this route's calls through another of the backend's routes."""

    @hookspec
    def status(self, for_admin: bool) -> Mapping[str, Any]:
        """Returns plain data for the status page and command. Only an admin may get what can quote a prompt."""

    @hookspec
    def account(self, call: Call) -> Mapping[str, Sequence[Any]]:
        """Returns what a caller may know of its own use, as lists of plain data. Lists of one name are joined."""

    @hookspec
    def lifespan(self, gateway: Gateway) -> AbstractAsyncContextManager[None]:
        """Is entered before the first call and left after the last, in a task of its own."""

    @hookspec
    def callers(self, name: str | None, gateway: Gateway) -> Sequence[Caller]:
        """Returns the caller of this name if an authenticator knows it; for None, all that it can list."""

    @hookspec
    def check(self, gateway: Gateway) -> Sequence[str]:
        """Returns warnings about the configuration, without contacting anything."""

    @hookspec
    def validate(self, callers: Sequence[Caller]) -> None:
        """Raises `ConfigError` if its options are unsafe for these callers. It must be a plain `def`."""

    @hookspec
    def backends(self) -> Sequence[Backend]:
        """Returns those that its `lifespan` will add, for commands that start nothing."""


HOOKS = {name: tuple(inspect.signature(spec).parameters)[1:] for name, spec in vars(Hooks).items() if name[0] != "_"}
"""The arguments of each hook."""
