"""Never overfills a backend, and queues the rest."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import combinations
from time import monotonic
from typing import Annotated, Any

from msgspec import Meta

from llmgate import (
    Backend,
    Call,
    CallNext,
    Candidates,
    Gateway,
    Lease,
    Replying,
    Seconds,
    State,
    checked,
    hookimpl,
)
from llmgate.builtin.slots.admission import Admission, Driver
from llmgate.builtin.slots.priority import FIELD, note_clients_field, priority_of, with_allowed_field
from llmgate.builtin.slots.waiter import BACKGROUND, Policy, Waiter
from llmgate.builtin.slots.watch import watching

NotNegative = Annotated[float, Meta(ge=0)]


class Slots:
    """Counts each backend's slots or tokens, and binds a waiting call to whichever suits it when there is room."""

    @checked
    def __init__(
        self,
        patience: NotNegative = 3,
        longest_patience: NotNegative = 10,
        ageing: Seconds = 30,
        swap_wait: NotNegative = 15,
        leave_free: Annotated[int, Meta(ge=0)] = 0,
        tokens: bool = True,
        longest_hold: NotNegative = 120,
    ) -> None:
        self._policy = Policy(patience, longest_patience, ageing, swap_wait, longest_hold)
        self._tokens = tokens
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
            async with watching(gateway, driver.scheduler, enabled=self._tokens):
                yield
        finally:
            unwatch()
            driver.policies.remove(self._policy)
            driver.limits = None
            driver.cancel_timers()

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        if FIELD in call.body:
            note_clients_field(call)
        return call

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        """Ranks by predicted cost the backends that are scheduled by tokens. The others keep their places."""
        scheduler, claim = self._driver.scheduler, call.claim
        queues = [scheduler.queues[backend] for backend in backends if backend.token_scheduled]
        if not queues or not claim.slots or (work := scheduler.runs.work_of(call, priority_of(call))) is None:
            return backends
        scheduler.peers.use(call.gateway.stores.broadcast)
        waiter = Waiter(call.model, claim, backends, priority=work.priority, work=work)
        best = scheduler.forecast(waiter, queues).predictions()
        claim.predictions = {backend.name: prediction for backend, prediction in best.items()}
        ranked = iter(best)
        return backends if claim.keep_order else [next(ranked) if b.token_scheduled else b for b in backends]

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
        priority = priority_of(call)
        # Routing keeps background retries from overflow backends, and did not know what the header says.
        misrouted = priority == BACKGROUND and not claim.background and bool(claim.avoid)
        if priority == BACKGROUND:
            claim.background, claim.leave_free = True, max(claim.leave_free, self._leave_free)
        waiter = Waiter(call.model, claim, list(backends), caller.name, caller.weight, priority, len(call.body.raw))
        if caller.team is not None:
            team = call.gateway.teams.get(caller.team)
            waiter.team, waiter.team_weight = caller.team, team.weight if team else 1
        return Admission(self._driver, call, backends, waiter, self._driver.use(call.gateway.stores.slots), misrouted)

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        return call_next(with_allowed_field(call, backend))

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
            "tokens": {
                b.name: q.tokens.describe(monotonic()) for b, q in scheduler.queues.items() if b.token_scheduled
            },
        }
