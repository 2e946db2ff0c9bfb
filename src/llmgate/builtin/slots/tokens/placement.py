"""The waiters for servers that are scheduled by tokens, and the rule for which goes where, and when."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct

from llmgate import Claim
from llmgate.builtin.slots.backend_queue import BackendQueue
from llmgate.builtin.slots.ranks.rank import Rank, share_speeds
from llmgate.builtin.slots.tokens.cost import Option, Outlook, option
from llmgate.builtin.slots.tokens.order import WorkOrder
from llmgate.builtin.slots.waiter import BACKGROUND, MEMORY, PREFILL, SLOT, WARM, Policy, Waiter

OUTPUT_WEIGHT = 2
"""How many prompt tokens a token of output counts as, when callers share."""
AGEING = 15.0
"""A call lets a caller's later and shorter ones go first for this many times its own prefill, up to `ageing`."""

_FLOOD = 4
"""How many waiting calls of one caller make a flood."""
_MOST_CONSIDERED = 256
_RECONSIDER_SECONDS = 0.5


class Choice(Struct, gc=False):
    queue: BackendQueue
    option: Option
    obstacle: str
    """Why the call cannot go there now. It is empty if it can."""


class Placement:
    def __init__(self) -> None:
        self.order = WorkOrder()
        self.listed: Counter[BackendQueue] = Counter()
        """How many waiters would take each backend."""
        self.next_pass = math.inf
        self._queues: dict[Waiter, Sequence[BackendQueue]] = {}
        self._options: dict[Waiter, tuple[Option, float]] = {}
        """What gave each its place in the order, with the prefill speed then."""
        self._held: set[Waiter] = set()
        """Those that wait for warm conversations. There may be many, so they are looked at only now and then."""
        self._held_until = 0.0

    def queues(self, waiter: Waiter) -> Sequence[BackendQueue]:
        return self._queues.get(waiter, ())

    def add(self, waiter: Waiter, queues: Sequence[BackendQueue], now: float, policy: Policy) -> None:
        assert waiter.work is not None
        choice = cheapest(waiter, queues, Outlook(now, policy.longest_hold))
        waiter.waited_for = waiter.waited_for or choice.obstacle
        self._enter(waiter, choice.option, policy)
        self._queues[waiter] = queues
        for queue in queues:
            self.listed[queue] += 1
            queue.tokens.on_waiter()

    def reorder(self, policy: Policy) -> None:
        """Gives new places to the waiters whose server has turned out much slower or faster than was thought."""
        self.order.forget_empty_lines()
        for waiter, (there, seconds) in list(self._options.items()):
            if not 0.7 < there.rank.prefill.value / seconds < 1.4:
                self.order.remove(waiter)
                self._enter(waiter, there, policy)

    def _enter(self, waiter: Waiter, there: Option, policy: Policy) -> None:
        self._options[waiter] = there, (seconds := there.rank.prefill.value)
        due = waiter.arrived + min(AGEING * there.uncached * seconds, policy.ageing)
        self.order.add(waiter, due, charge_for(waiter, there))

    def returning(self) -> dict[BackendQueue, float]:
        """The bytes of waiting calls that go on with a conversation, shared out over the backends of each."""
        found: dict[BackendQueue, float] = {}
        for waiter, queues in self._queues.items():
            if waiter.work is not None and (waiter.work.previous is not None or waiter.waited_for == WARM):
                for queue in queues:
                    found[queue] = found.get(queue, 0) + waiter.work.prompt.size / len(queues)
        return found

    def remove(self, waiter: Waiter) -> None:
        if queues := self._queues.pop(waiter, None):
            self.order.remove(waiter)
            del self._options[waiter]
            self._held.discard(waiter)
            for queue in queues:
                self.listed[queue] -= 1
                if not self.listed[queue]:
                    del self.listed[queue]

    def choose(self, now: float, policy: Policy, may_start: Callable[[Waiter], bool]) -> tuple[Waiter, Choice] | None:
        """Plans each waiter in turn onto its cheapest rank, until one can go now.

        A waiter that is planned onto a rank keeps later ones from it, and adds to the wait that they expect there.
        """
        if not self._queues:
            self.next_pass = math.inf
            return None
        if now >= self._held_until:
            self._held.clear()
            self._held_until = now + _RECONSIDER_SECONDS
        self.next_pass = self._held_until
        open_ranks: dict[Rank, BackendQueue] = {}
        for queue in self.listed:
            for rank in queue.tokens.ranks if queue.slots.has_room() else ():
                if seconds := rank.opens_in(now):
                    self.next_pass = min(self.next_pass, now + seconds + 0.001)
                else:
                    open_ranks[rank] = queue
        ahead: dict[Rank, float] = {}
        outlook = Outlook(now, policy.longest_hold, ahead)
        useful, considered = set(open_ranks.values()), 0
        for waiter in self.order if open_ranks else ():
            queues = self._queues[waiter]
            if waiter in self._held or useful.isdisjoint(queues):
                continue
            if (considered := considered + 1) > _MOST_CONSIDERED:
                break
            if not may_start(waiter):
                continue
            ranks = sum(len(queue.tokens.ranks) for queue in queues)
            outlook.waiters_per_rank = max(self.listed[queues[0]] - len(self._held), 0) / ranks
            choice = cheapest(waiter, queues, outlook)
            if not choice.obstacle and not self._pauses(waiter, choice.option.rank, now):
                return waiter, choice
            if choice.obstacle in (MEMORY, WARM) and waiter.waited_for != WARM:
                waiter.waited_for = choice.obstacle
            if choice.obstacle == WARM:
                self._held.add(waiter)
                considered -= 1
                continue
            rank = choice.option.rank
            ahead[rank] = ahead.get(rank, 0) + choice.option.prediction.prefill + _slot_wait(waiter, choice.queue)
            if waiter.priority == BACKGROUND:
                self.next_pass = min(self.next_pass, now + (rank.opens_in(now, background=True) or math.inf) + 0.001)
            if open_ranks.pop(rank, None):
                useful = set(open_ranks.values())
            if not useful:
                break
        return None

    def _pauses(self, waiter: Waiter, rank: Rank, now: float) -> bool:
        """Whether a flood's call should wait a moment, for the answers of calls that are no part of any flood."""
        priority, model = waiter.priority, waiter.model
        if self.order.count(priority, model, waiter.caller) < _FLOOD:
            return False
        wanted = any(
            work.priority > priority
            or (work.priority == priority and work.caller and not self.order.count(priority, model, work.caller))
            for work in (run.work for run in rank.runs)
            if work.output
        )
        if paused := rank.pause.holds(now, rank.backlog(now) * rank.prefill.value, wanted=wanted):
            self.next_pass = min(self.next_pass, rank.pause.until + 0.001)
        return paused


def cheapest(waiter: Waiter, queues: Sequence[BackendQueue], outlook: Outlook, known: Sequence[Choice] = ()) -> Choice:
    """Where a waiter would best go, now or later. The first of equals wins. `known` has choices made a moment ago."""
    own = [queue for queue in queues if queue.backend.overflow_after is None]
    if waiter.keep_order:
        own = [queue for queue in own if queue.slots.fits(waiter)][:1] or own
    usable, cost = own or queues, by_cost(waiter.claim)
    found = [choice for choice in known if choice.queue in usable] or choices(waiter, usable, outlook)
    best = min(found, key=cost)
    if best.obstacle and own and outlook.now >= waiter.overflows_at:
        # It would now leave for an overflow backend, so any other that can take it is better.
        spare = choices(waiter, [queue for queue in queues if queue not in own], outlook)
        for some in (found, spare):
            if ready := [choice for choice in some if not choice.obstacle]:
                return min(ready, key=cost)
    return best


def choices(waiter: Waiter, queues: Sequence[BackendQueue], outlook: Outlook) -> list[Choice]:
    assert waiter.work is not None
    share_speeds([rank for queue in queues for rank in queue.tokens.ranks])
    found, background = [], waiter.priority == BACKGROUND
    for queue in queues:
        backend, slot_wait = queue.backend, _slot_wait(waiter, queue)
        for rank in queue.tokens.ranks:
            there = option(waiter.work, rank, outlook, slot_wait, backend.weight)
            obstacle = SLOT if slot_wait else there.obstacle
            if not obstacle and (rank in outlook.ahead or rank.opens_in(outlook.now, background=background)):
                obstacle = PREFILL
            found.append(Choice(queue, there, obstacle))
    return found


def charge_for(waiter: Waiter, there: Option) -> float:
    assert waiter.work is not None
    return there.uncached + OUTPUT_WEIGHT * waiter.work.output * waiter.work.answers


def _slot_wait(waiter: Waiter, queue: BackendQueue) -> float:
    if queue.slots.fits(waiter):
        return 0.0
    return queue.tokens.ranks[0].duration.value / max(queue.slots.used, 1)


def by_cost(claim: Claim) -> Callable[[Choice], float]:
    savings = claim.savings
    return lambda choice: choice.option.prediction.cost - savings.get(choice.queue.backend.name, 0)
