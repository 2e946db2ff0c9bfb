"""Ranks backends by load or by turn, and prefers those that have the model loaded."""

from typing import Annotated, Literal

from msgspec import Meta

from llmgate import Backend, Call, CallNext, Record, Replying, checked, hookimpl
from llmgate.builtin.balance.speeds import Speeds

# A backend with no slot limit is ranked as if it had this many.
NOMINAL_SLOTS = 64


class Balance:
    """Spreads calls over backends."""

    @checked
    def __init__(
        self,
        strategy: Literal["capacity", "round_robin", "weights"] = "capacity",
        load_seconds: Annotated[float, Meta(ge=0)] = 3,
    ) -> None:
        self._strategy = strategy
        self._load_seconds = load_seconds
        # Each backend's next turn. Only an attempt moves it, so `route` is repeatable.
        self._turns: dict[Backend, float] = {}
        self._now = 0.0
        self._speeds = Speeds()

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        if len(backends) == 1:
            return backends
        turn, model = self._turns.get, call.model
        if self._strategy == "capacity" and call.claim.slots:
            loads, slowdowns = {}, self._speeds.slowdowns(model)
            for b in backends:  # A loop, since a key function and `slots_for` would be two calls for each.
                slots = b.slots_for(model) if b.on_demand else b.slots
                # A call on a slow backend takes as long as several in a row on the fastest.
                calls = (b.in_flight + 1) * slowdowns.get(b.name, 1) - 1 if slowdowns else b.in_flight
                loads[b] = calls / ((slots or NOMINAL_SLOTS) * b.weight), turn(b, 0)
            ranked = sorted(loads, key=loads.__getitem__)
        else:
            call.claim.keep_order = self._strategy != "capacity"
            ranked = sorted(backends, key=lambda backend: turn(backend, 0))
        unloaded = [b for b in ranked if b.on_demand and b.must_load(model)]
        if not unloaded or len(unloaded) == len(ranked):
            return ranked
        loaded = [backend for backend in ranked if backend not in unloaded]
        for backend in loaded:
            call.claim.savings[backend.name] = call.claim.savings.get(backend.name, 0) + self._load_seconds
            call.claim.reasons[backend.name] = "has the model loaded"
        return loaded + unloaded

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        if backend not in self._turns:
            self._turns = {kept: turn for kept, turn in self._turns.items() if kept in call.gateway.pool}
            self._speeds.keep_only(list(call.gateway.pool))
        if self._strategy == "weights":
            # A backend that was away starts from the present, and is not owed the turns that it missed.
            self._now = max(self._turns.get(backend, 0), self._now)
            self._turns[backend] = self._now + 1 / backend.weight
        else:
            self._turns[backend] = self._now = self._now + 1
        return call_next(call)

    @hookimpl
    def observe(self, record: Record) -> None:
        if len(self._turns) > 1 and self._strategy == "capacity":
            for attempt in record.attempts:
                self._speeds.learn(attempt)
