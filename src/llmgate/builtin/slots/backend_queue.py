"""One backend's capacity, the waiters that would take it now, and the rule for who goes next."""

from collections.abc import Callable, Hashable
from operator import attrgetter

from llmgate import Backend
from llmgate.builtin.slots.capacity import Capacity, ModelCapacity, SlotCapacity
from llmgate.builtin.slots.ranks.capacity import TokenCapacity
from llmgate.builtin.slots.waiter import Policy, Waiter, WaiterHeap

_ORDER = attrgetter("order")


class WaitList:
    """The waiters of one model and priority. Those that this backend would save time are in `warm` as well."""

    def __init__(self) -> None:
        self.everyone = WaiterHeap()
        self.warm = WaiterHeap()


class BackendQueue:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.slots, self.models = SlotCapacity(backend), ModelCapacity(backend)
        self.capacities: tuple[Capacity, ...] = (self.slots,)
        self.tokens = TokenCapacity()
        self.lists: dict[Hashable, WaitList] = {}

    def fits(self, waiter: Waiter) -> bool:
        if self.backend.on_demand:  # It may be learned at any time.
            self.capacities = (self.slots, self.models)
        for capacity in self.capacities:  # noqa: SIM110 (a generator would cost more than the tests do)
            if not capacity.fits(waiter):
                return False
        return True

    def take(self, waiter: Waiter, most: int, now: float) -> None:
        waiter.queue, waiter.bound_at, waiter.counted_as = self, now, self.slots.counted_as(waiter.model)
        waiter.slots = 1 if most <= 1 else min(most, self.slots.free(waiter.model))
        for capacity in self.capacities:
            capacity.take(waiter, now)

    def release(self, waiter: Waiter, now: float) -> None:
        for capacity in self.capacities:
            capacity.release(waiter, now)
        waiter.queue, waiter.slots = None, 0

    def add(self, waiter: Waiter, *, warm: bool) -> None:
        # Background waiters that leave slots free share a list only if the same count decides for them all.
        reserve = (waiter.claim.leave_free, frozenset(waiter.backends)) if waiter.claim.leave_free else None
        # A team's turn moves as its members are served, so each team has a list of its own, in the order within it.
        key = waiter.model, waiter.priority, reserve, waiter.team
        wait_list = self.lists.get(key) or self.lists.setdefault(key, WaitList())
        wait_list.everyone.push(waiter.turn, waiter)
        if warm:
            wait_list.warm.push(waiter.turn, waiter)

    def fronts(self) -> list[tuple[Waiter, WaitList]]:
        found = []
        for key, wait_list in list(self.lists.items()):
            if waiter := wait_list.everyone.first():
                found.append((waiter, wait_list))
            else:
                del self.lists[key]
        return found

    def choose(self, now: float, policy: Policy, may_start: Callable[[Waiter], bool]) -> Waiter | None:
        """The first in line, unless it can still be asked to let a cheaper call by.

        If it does not fit yet, nobody is chosen: the backend drains for it.
        """
        fronts = [(w, own) for w, own in self.fronts() if self.slots.free(w.model) > 0 and may_start(w)]
        if not fronts:
            return None
        chosen = first = min((waiter for waiter, _ in fronts), key=_ORDER)
        peers = [(w, own) for w, own in fronts if w.priority == first.priority and not self.models.must_swap(w)]
        swaps = self.models.must_swap(first)
        cheaper = (waiter if swaps else own.warm.first() for waiter, own in peers)
        rival = min(filter(None, cheaper), key=_ORDER, default=None)
        if rival is not None:
            held_up = 0 if first.passed_over is None else now - first.passed_over
            if swaps:
                bound = policy.swap_wait
            else:
                saving = rival.claim.savings.get(self.backend.name, 0) - rival.least_saving
                bound = min(policy.patience * saving, policy.longest_patience)
                held_up = max(held_up, rival.arrived - first.arrived)  # A small saving does not jump a long queue.
            if held_up < bound:
                chosen = rival
        fits = self.fits(chosen)
        for waiter in (first, chosen):
            if waiter.passed_over is None and not (fits and waiter is chosen):
                waiter.passed_over = now
        return chosen if fits else None
