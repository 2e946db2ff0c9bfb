"""Never overfills a backend, and queues the rest."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from llmgate import Backend, Call, Candidates, Gateway, GatewayError, Lease, Limits, Seconds, State, checked, hookimpl
from llmgate.builtin.slots.admission import Admission, Queue
from llmgate.builtin.slots.ticket import BACKGROUND, Policy, Ticket

PRIORITY_HEADER = b"x-llmgate-priority"
_FURTHEST_DOWN = 20  # Each priority that is waiting costs a lane at every backend.
NotNegative = Annotated[float, Meta(ge=0)]


class Slots:
    """Counts each backend's slots, and binds a waiting call to whichever suits it when one frees."""

    @checked
    def __init__(
        self,
        patience: NotNegative = 3,
        longest_patience: NotNegative = 10,
        ageing: Seconds = 30,
        swap_wait: NotNegative = 15,
        leave_free: Annotated[int, Meta(ge=0)] = 0,
    ) -> None:
        self._policy = Policy(patience, longest_patience, ageing, swap_wait)
        self._leave_free = leave_free
        self._queue = Queue()
        self._limits: Limits | None = None

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        self._queue = queue = gateway.stores.kept.setdefault("slots", self._queue)
        unwatch = gateway.pool.watch(lambda backend: queue.scheduler.forget_all_but(gateway.pool))
        try:
            yield
        finally:
            unwatch()
            queue.rest()

    @hookimpl
    def admit(self, call: Call, backends: Candidates) -> AbstractAsyncContextManager[Lease]:
        claim, caller, limits = call.claim, call.caller, call.gateway.limits
        if not claim.slots:
            backend = next((b for b in backends if b.overflow_after is None), backends[0])
            # On a server that loads on demand, even counting tokens can unload a model.
            loads = backend.on_demand and call.model and call.route.loads_model
            if not (loads and backend.resident(call.model) not in backend.loaded):
                return nullcontext(Lease(backend, 0, claim.reasons.get(backend.name, "its turn")))
        if limits is not self._limits:
            self._limits = limits
            self._queue.scheduler.policy = replace(
                self._policy,
                queue_calls=limits.queue_calls,
                queue_bytes=limits.queue_bytes,
                wait_seconds=limits.wait_seconds,
            )
        level = BACKGROUND if claim.background else caller.priority if claim.priority is None else claim.priority
        if PRIORITY_HEADER in call.headers.raw:
            level = _lowered(level, call.headers.raw[PRIORITY_HEADER])
        # Routing keeps background retries from overflow backends, and did not know what the header says.
        misrouted = level == BACKGROUND and not claim.background and bool(claim.avoid)
        if level == BACKGROUND:
            claim.background, claim.leave_free = True, max(claim.leave_free, self._leave_free)
        ticket = Ticket(call.model, claim, backends.ranked, caller.name, caller.weight, level, len(call.body.raw))
        return Admission(self._queue, call, backends, ticket, self._queue.use(call.gateway.stores.slots), misrouted)

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        first: dict[object, str] = {}
        return [
            f"{twin!r} and {backend.name!r} are one server, and each would fill its slots."
            for backend in gateway.pool
            if backend.options["url"] and isinstance(backend.options["transport"], str) and not backend.options["app"]
            if backend.state is not State.COLD
            if (twin := first.setdefault(_server(backend), backend.name)) != backend.name
        ]

    @hookimpl
    def status(self) -> dict[str, Any]:
        scheduler = self._queue.scheduler
        return {
            "waiting": scheduler.waiting,
            "waiting_bytes": scheduler.room.size,
            "waiting_by_caller": {name: len(holding.tickets) for name, holding in scheduler.room.holdings.items()},
            "in_use": {backend.name: station.used for backend, station in scheduler.stations.items()},
        }


def _server(backend: Backend) -> object:
    """With other credentials, a hosted API has other limits."""
    return str(backend.address), backend.options["socket"], backend.query, frozenset(backend.headers.items())


def _lowered(level: float, asked: bytes) -> float:
    if asked.strip().lower() == b"background":
        return BACKGROUND
    if not re.fullmatch(rb"\s*[-+]?\d{1,9}\s*", asked):
        message = f"{PRIORITY_HEADER.decode()} must be a whole number, or `background`."
        raise GatewayError(400, message, code="invalid_request")
    return max(min(level, int(asked)), level - _FURTHEST_DOWN)
