"""Runs the `route` hooks, and keeps their result up to date for a call that waits."""

from collections.abc import Callable, Collection, Sequence

from llmgate.backends.backend import Backend, State, without_overflow
from llmgate.call import Call
from llmgate.errors import GatewayError, NoBackendError, PluginError, Retry, UnknownModelError, invalid
from llmgate.hooks.chain import Step, awaited

_READY = State.READY  # An enum's members are slow to look up.


class Candidates(list[Backend]):
    """The backends that one dispatch may use, best first, with overflow backends last. It is empty until refreshed."""

    def __init__(self, call: Call, routers: Sequence[Step]) -> None:
        self._call, self._routers = call, routers
        self._savings = call.claim.savings
        """What the claim held before any router wrote to it."""

    def watch(self, stale: Callable[[], None]) -> Callable[[], None]:
        """Calls `stale` when a refresh may give another list, until the function returned is called."""
        model = self._call.model

        def changed(backend: Backend) -> None:
            if not model or backend.serves(model) or backend in self:
                stale()

        return self._call.gateway.pool.watch(changed)

    async def refresh(self) -> None:
        """Runs the routers. Raises the error for the client if no backend is left."""
        call, claim = self._call, self._call.claim
        pool = call.gateway.pool
        if pool.restarts.suspects:
            await pool.restarts.check(call.model)
        if not (backends := pool.serving(call.model, call.route).copy()):
            await pool.discovery()  # A reload may have replaced its backend a moment ago.
            backends = pool.serving(call.model, call.route).copy()
        if not call.model and call.caller.models is not None:
            # The call names no model, so it may go only where it could not reach a forbidden one.
            backends = [backend for backend in backends if all(map(call.caller.may_use, backend.models))]
        if not backends:
            raise self._why_none()
        claim.savings, claim.reasons, claim.predictions = self._savings.copy(), {}, {}
        count = len(backends)
        for step in self._routers:
            result = step.run(call, backends)
            if result is backends and len(result) == count:
                continue
            if type(result) is not list:
                result = await awaited(result)
                result = list(result) if isinstance(result, tuple) else result
            if type(result) is not list or not _among(result, backends[:count]):
                raise PluginError(step.plugin, "route must return a list of some of the backends that it was given")
            backends, count = result, len(result)
            if not count:
                raise await self._no_route(step)
        if unsupported := pool.unsupported.get(call.route.backend_path):
            backends = self._supporting(backends, [name for name in unsupported if call.get(name)])
        if claim.avoid:
            if claim.background:  # It does not overflow, even to be retried.
                backends = without_overflow(backends)
            if not (backends := [backend for backend in backends if backend.name not in claim.avoid]):
                raise NoBackendError(f"No other backend is left for {call.requested_model!r}.")
        self[:] = [b for b in backends if b.overflow_after is None and b.state is _READY and not b.paused_models]
        if len(self) < len(backends):
            self[:] = _usable(backends, call.model)

    def _supporting(self, backends: list[Backend], used: list[str]) -> list[Backend]:
        """A server that ignores such a field would give a wrong answer, and call it a success."""
        call = self._call
        for name in used:
            able = [b for b in (*backends, *self._not_live()) if name not in _unsupported(b, call)]
            if not able:
                error = invalid(f"No backend for {call.requested_model!r} supports `{name}` on {call.path}.", name)
                error.code, error.retry = "unsupported_parameter", Retry.OTHER_MODEL
                raise error
            if not (backends := [backend for backend in able if backend.live]):
                raise NoBackendError(f"No backend that supports `{name}` is live.")
        return backends

    async def _no_route(self, step: Step) -> NoBackendError:
        """It is final, unless the router would take a backend that is not live now."""
        error = NoBackendError(f"The {step.plugin!r} plugin leaves no backend for this call.", code="no_route")
        absent = self._not_live()
        return error if absent and await step.ask(self._call, absent) else error.lasting(403)

    def _not_live(self) -> list[Backend]:
        model = self._call.model
        return [
            b for b in self._call.gateway.pool if not b.live and (not (model and b.models_known) or b.serves(model))
        ]

    def _why_none(self) -> GatewayError:
        call, pool = self._call, self._call.gateway.pool
        name = call.requested_model[:200]
        having = [backend for backend in pool if not call.model or backend.serves(call.model)]
        if offering := [backend for backend in having if pool.offers(backend, call.route)]:
            if any(backend.live for backend in offering):
                return GatewayError(403, "Name a model that this caller may use.", code="model_not_allowed")
            states = ", ".join(sorted({str(backend.state) for backend in having}))
            return NoBackendError(f"No backend{f' for {name!r}' if name else ''} is live ({states}).")
        if not pool or not all(backend.models_known for backend in pool):
            return NoBackendError(f"No live backend has {name!r}, and not every backend has been reached yet.")
        if having:
            message = f"No backend{f' of {name!r}' if name else ''} has the route {call.path}."
            return GatewayError(404, message, code="route_not_found", retry=Retry.OTHER_MODEL)
        return UnknownModelError(name)


def _unsupported(backend: Backend, call: Call) -> Collection[str]:
    if call.gateway.pool.translates(backend, call.route):
        return ()  # The plugin that translates decides.
    return backend.server_kind.unsupported_fields.get(call.route.backend_path, ())


def _usable(backends: list[Backend], model: str) -> list[Backend]:
    """One that is silent or asked for a pause is used only if it is the last. An overflow backend does not count."""
    willing = [b for b in backends if b.state not in (State.SILENT, State.BACKED_OFF) and model not in b.paused_models]
    usual = [backend for backend in backends if backend.overflow_after is None]
    own = [b for b in usual if b in willing] or [b for b in usual if b.state is not State.SILENT] or usual
    return own + [backend for backend in willing if backend.overflow_after is not None] or backends


def _among(result: list[Backend], offered: list[Backend]) -> bool:
    try:
        return set(offered).issuperset(result)
    except TypeError:
        return False
