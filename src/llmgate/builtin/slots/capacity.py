"""Models of what a backend can hold. A waiter is bound only where it fits every one of them."""

from collections import Counter
from typing import Protocol

from llmgate import Backend
from llmgate.builtin.slots.waiter import Waiter

UNLIMITED = 1 << 30


class Capacity(Protocol):
    """Knows nothing of who else is waiting, or of whose turn it is."""

    def fits(self, waiter: Waiter) -> bool: ...

    def take(self, waiter: Waiter, now: float) -> None: ...

    def release(self, waiter: Waiter, now: float) -> None: ...


class SlotCapacity:
    """Calls at once: for the whole backend, or for each model on a server that loads them on demand."""

    def __init__(self, backend: Backend) -> None:
        self.used = 0
        self.used_by_model: Counter[str | None] = Counter()
        self.refused: set[str | None] = set()
        """What the store says is full, though our own count does not."""
        self.asking: Waiter | None = None
        """On a backend with rate limits, the waiter that is asking for its part. A smaller one must not pass it."""
        self._backend = backend

    def counted_as(self, model: str) -> str | None:
        return self._backend.canonical_name(model) if self._backend.on_demand else None

    def free(self, model: str) -> int:
        backend = self._backend
        if not backend.live or self.asking or (self.refused and self.counted_as(model) in self.refused):
            return 0
        return self._unused(model)

    def held_by_rate(self, model: str) -> bool:
        """For when nothing is free: whether the backend's rate limits are the likely cause."""
        return self._backend.live and self._has_rates() and self._unused(model) > 0

    def has_room(self) -> bool:
        """For a server that does not load models on demand."""
        return self.free("") > 0

    def fits(self, waiter: Waiter) -> bool:
        claim, needed = waiter.claim, 1
        if claim.slots > 1 and not claim.divisible:
            needed = min(claim.slots, self._backend.slots_for(waiter.model) or UNLIMITED)
        return self.free(waiter.model) >= needed

    def take(self, waiter: Waiter, now: float) -> None:
        self._count(waiter, waiter.slots)
        if self._has_rates():
            self.asking = waiter

    def release(self, waiter: Waiter, now: float) -> None:
        self._count(waiter, -waiter.slots)
        if self.asking is waiter:
            self.asking = None

    def shrink(self, waiter: Waiter, slots: int) -> None:
        self._count(waiter, slots - waiter.slots)
        waiter.slots = slots

    def _unused(self, model: str) -> int:
        backend = self._backend
        if backend.on_demand:
            return (backend.slots_for(model) or UNLIMITED) - self.used_by_model[self.counted_as(model)]
        return (backend.slots or UNLIMITED) - self.used

    def _has_rates(self) -> bool:
        return bool(self._backend.calls_per_minute or self._backend.tokens_per_minute)

    def _count(self, waiter: Waiter, change: int) -> None:
        self.used += change
        if waiter.counted_as is not None:
            self.used_by_model += Counter({waiter.counted_as: change})


class ModelCapacity:
    """Which models a server that loads on demand holds, and when loading another is safe."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._busy: Counter[str] = Counter()
        self._reported: frozenset[str] | None = None
        self._began: dict[str, float] = {}
        self._ended: dict[str, float] = {}
        """Has a key for each model that is loaded."""

    @property
    def loaded(self) -> frozenset[str]:
        return frozenset(self._ended)

    def must_swap(self, waiter: Waiter) -> bool:
        backend = self._backend
        if not backend.on_demand or backend.canonical_name(waiter.model) in backend.remote_models:
            return False
        if backend.loaded is not self._reported:
            self._reported = backend.loaded
            self._ended = {name: self._ended.get(name, 0.0) for name in (*self._reported, *self._busy)}
            self._make_room(0)  # The report may be older than our last swap.
        return backend.canonical_name(waiter.model) not in self._ended and len(self._ended) >= (backend.max_models or 1)

    def fits(self, waiter: Waiter) -> bool:
        """llama.cpp unloads the least recently used model, busy or not.

        That one is surely idle if some idle model's last call ended before every busy model's latest began.
        """
        if not self.must_swap(waiter):
            return True
        idle = [ended for name, ended in self._ended.items() if name not in self._busy]
        return bool(idle) and all(min(idle) <= self._began[name] for name in self._busy)

    def take(self, waiter: Waiter, now: float) -> None:
        if (model := waiter.counted_as) is not None and model not in self._backend.remote_models:
            if self.must_swap(waiter):
                self._make_room(1)
            self._began[model] = now
            self._ended.setdefault(model, now)
            self._busy[model] += 1

    def release(self, waiter: Waiter, now: float) -> None:
        if (model := waiter.counted_as) is not None and model in self._busy:
            self._ended[model] = now
            self._busy -= Counter([model])

    def _make_room(self, wanted: int) -> None:
        idle = sorted((name for name in self._ended if name not in self._busy), key=self._ended.__getitem__)
        for name in idle[: max(len(self._ended) + wanted - (self._backend.max_models or 1), 0)]:
            del self._ended[name]
