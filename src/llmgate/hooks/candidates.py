"""Runs the `route` hooks, and keeps their result up to date for a call that waits."""

from collections.abc import Callable, Sequence

from llmgate.backends.backend import Backend, State, without_overflow
from llmgate.call import Call
from llmgate.errors import GatewayError, NoBackendError, PluginError, Retry, UnknownModelError
from llmgate.hooks.chain import Step, awaited

_BACKED_OFF = State.BACKED_OFF  # An enum's members are slow to look up.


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
        if not (backends := pool.serving(call.model, call.route).copy()):
            await pool.discovery()  # A reload may have replaced its backend a moment ago.
            backends = pool.serving(call.model, call.route).copy()
        if not call.model and call.caller.models is not None:
            # The call names no model, so it may go only where it could not reach a forbidden one.
            backends = [backend for backend in backends if all(map(call.caller.may_use, backend.models))]
        if not backends:
            raise self._why_none()
        claim.savings, claim.reasons = self._savings.copy(), {}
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
                raise NoBackendError(f"The {step.plugin!r} plugin leaves no backend for this call.", code="no_route")
        if claim.avoid:
            if claim.background:  # It does not overflow, even to be retried.
                backends = without_overflow(backends)
            if not (backends := [backend for backend in backends if backend.name not in claim.avoid]):
                raise NoBackendError(f"No other backend is left for {call.requested_model!r}.")
        self[:] = [b for b in backends if b.overflow_after is None and b.state is not _BACKED_OFF]
        if len(self) < len(backends):
            # A backend that asked for a pause is used only if it is the last, and an overflow backend does not count.
            rest = [b for b in backends if b.overflow_after is not None and b.state is not _BACKED_OFF]
            self[:] = ((self or [b for b in backends if b.overflow_after is None]) + rest) or backends

    def _why_none(self) -> GatewayError:
        call, pool = self._call, self._call.gateway.pool
        name = call.requested_model[:200]
        having = [backend for backend in pool if not call.model or backend.serves(call.model)]
        if any(backend.has_route(call.route) for backend in having):
            if any(backend.live and backend.has_route(call.route) for backend in having):
                return GatewayError(403, "Name a model that this caller may use.", code="model_not_allowed")
            states = ", ".join(sorted({str(backend.state) for backend in having}))
            return NoBackendError(f"No backend{f' for {name!r}' if name else ''} is live ({states}).")
        if not pool or not all(backend.models_known for backend in pool):
            return NoBackendError(f"No live backend has {name!r}, and not every backend has been reached yet.")
        if having:
            message = f"No backend{f' of {name!r}' if name else ''} has the route {call.path}."
            return GatewayError(404, message, code="route_not_found", retry=Retry.OTHER_MODEL)
        return UnknownModelError(name)


def _among(result: list[Backend], offered: list[Backend]) -> bool:
    try:
        return set(offered).issuperset(result)
    except TypeError:
        return False
