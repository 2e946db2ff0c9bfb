"""Never overfills a backend, and queues the rest."""

import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import combinations
from typing import Annotated, Any

from msgspec import Meta

from llmgate import Call, Candidates, Gateway, Lease, Seconds, State, checked, hookimpl, invalid
from llmgate.builtin.slots.admission import Admission, Driver
from llmgate.builtin.slots.waiter import BACKGROUND, Policy, Waiter

PRIORITY_HEADER = "x-llmgate-priority"
_FURTHEST_DOWN = 20  # Each priority that is waiting costs a list at every backend.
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
        self._driver = Driver()

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        self._driver = driver = gateway.stores.kept.setdefault("slots", Driver())
        driver.policies.append(self._policy)
        driver.limits = None
        unwatch = gateway.pool.watch(lambda backend: driver.scheduler.forget_all_but(gateway.pool))
        try:
            yield
        finally:
            unwatch()
            driver.policies.remove(self._policy)
            driver.limits = None
            driver.cancel_timers()

    @hookimpl
    def admit(self, call: Call, backends: Candidates) -> AbstractAsyncContextManager[Lease]:
        claim, caller, limits = call.claim, call.caller, call.gateway.limits
        if not claim.slots:
            backend = backends[0]
            # On a server that loads on demand, even counting tokens can unload a model.
            if not (call.model and call.route.loads_model and backend.must_load(call.model)):
                return nullcontext(Lease(backend, 0, claim.reasons.get(backend.name, "its turn")))
        if limits is not self._driver.limits:
            self._driver.use_limits(limits)
        priority = BACKGROUND if claim.background else caller.priority if claim.priority is None else claim.priority
        if (asked := call.headers.get(PRIORITY_HEADER)) is not None:
            priority = _lowered(priority, asked)
        # Routing keeps background retries from overflow backends, and did not know what the header says.
        misrouted = priority == BACKGROUND and not claim.background and bool(claim.avoid)
        if priority == BACKGROUND:
            claim.background, claim.leave_free = True, max(claim.leave_free, self._leave_free)
        waiter = Waiter(call.model, claim, list(backends), caller.name, caller.weight, priority, len(call.body.raw))
        return Admission(self._driver, call, backends, waiter, self._driver.use(call.gateway.stores.slots), misrouted)

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        backends = [backend for backend in gateway.pool if backend.state is not State.COLD]
        return [
            f"{first.name!r} and {second.name!r} are one server, and each would fill its slots."
            for first, second in combinations(backends, 2)
            if first.same_server(second, same_credentials=True)  # With other credentials, an API has other limits.
        ]

    @hookimpl
    def status(self) -> dict[str, Any]:
        scheduler = self._driver.scheduler
        return {
            "waiting": scheduler.waiting,
            "waiting_bytes": scheduler.limits.size,
            "waiting_by_caller": {name: len(backlog.waiters) for name, backlog in scheduler.limits.backlogs.items()},
            "in_use": {backend.name: queue.slots.used for backend, queue in scheduler.queues.items()},
        }


def _lowered(priority: float, asked: str) -> float:
    if asked.strip().lower() == "background":
        return BACKGROUND
    if not re.fullmatch(r"\s*[-+]?\d{1,9}\s*", asked, re.ASCII):
        raise invalid(f"{PRIORITY_HEADER} must be a whole number, or `background`.")
    return max(min(priority, int(asked)), priority - _FURTHEST_DOWN)
