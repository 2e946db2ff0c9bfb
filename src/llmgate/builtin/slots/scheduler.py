"""The scheduler's rules: plain and synchronous, with the clock and the timer passed in."""

import math
from collections.abc import Callable, Container, Sequence

from llmgate import Backend, Claim, GatewayError, Group, NoBackendError, Retry, State, Usage, without_overflow
from llmgate.builtin.slots.backend_queue import BackendQueue
from llmgate.builtin.slots.eligibility import eligible_backends
from llmgate.builtin.slots.fairness import FairOrder, QueueLimits
from llmgate.builtin.slots.ranks.peers import Peers
from llmgate.builtin.slots.ranks.runs import Runs
from llmgate.builtin.slots.tokens.cost import Outlook
from llmgate.builtin.slots.tokens.forecast import Forecast
from llmgate.builtin.slots.tokens.placement import OUTPUT_WEIGHT, Choice, Placement, charge_for, cheapest, choices
from llmgate.builtin.slots.waiter import BACKGROUND, RATE, SLOT, Policy, Waiter, WaiterHeap


class _Queues(dict[Backend, BackendQueue]):
    def __missing__(self, backend: Backend) -> BackendQueue:
        self[backend] = queue = BackendQueue(backend)
        return queue


class Scheduler:
    """Binds waiters to backends as late as it can. `set_timer(when)` asks for a `tick` no later than then."""

    def __init__(self, policy: Policy, clock: Callable[[], float], set_timer: Callable[[float], None]) -> None:
        self.policy = policy
        self.queues = _Queues()
        self.limits = QueueLimits()
        self.waiting = 0
        self.runs = Runs()
        self.peers = Peers(self.runs, clock, self.reconsider)
        self.placement = Placement()
        self._forecast: Forecast | None = None
        """The latest, until anything that it rests on changes."""
        self._clock = clock
        self._set_timer = set_timer
        self._order = FairOrder()
        self._timers = WaiterHeap()
        self._siblings: dict[Group, dict[Waiter, None]] = {}
        self._to_assign: dict[BackendQueue, None] = {}
        self._reserving: dict[BackendQueue, None] = {}
        """Where waiters that leave slots free may be waiting. Room on any backend can let one start."""
        self._top_priority = 0.0
        self._waiters = 0

    def forecast(self, waiter: Waiter, queues: Sequence[BackendQueue]) -> Forecast:
        """What a waiter would cost on these backends. It takes nothing."""
        now, work = self._clock(), waiter.work
        assert work is not None
        work.previous = self.runs.conversations.previous(work.prompt)
        found = choices(waiter, queues, Outlook(now, self.policy.longest_hold))
        self._forecast = Forecast(waiter.claim, work, found, now)
        return self._forecast

    def forecast_for(self, claim: Claim) -> Forecast | None:
        return self._forecast if self._forecast and self._forecast.holds_for(claim, self._clock()) else None

    def submit(self, waiter: Waiter, known: Sequence[Choice] = ()) -> None:
        waiter.arrived = waiter.promoted = now = self._clock()
        if waiter.priority > self._top_priority:
            self._top_priority = waiter.priority
        if waiter.work is not None:
            self.runs.arrive(waiter.work, now)
        try:
            if not self._bind_at_once(waiter, now, known):
                self._enqueue(waiter, now)
        except NoBackendError as error:
            waiter.error = error
            return
        if self.waiting:
            self._assign(now)
        while waiter.waiting and (excess := self.limits.excess(waiter, self.policy)):
            self._send_on_or_fail(*excess, now)
            self._assign(now)

    def release(self, waiter: Waiter, *, failed: bool = False, usage: Usage | None = None) -> None:
        """Ends a waiter, whether it is waiting, bound or done. A failed try does not count against its group.

        `usage` is that of a call that finished.
        """
        now = self._clock()
        if waiter.waiting:
            self._dequeue(waiter)
        elif waiter.queue is not None:
            self._unbind(waiter, now, undo=failed, usage=usage)
        if waiter.work is not None:
            self.runs.leave(waiter.work)
        if self.waiting:
            self._assign(now)

    def first_token(self, waiter: Waiter) -> None:
        if (run := waiter.run) is not None:
            run.rank.first_token(run, self._clock())
            self.peers.first_token(run)
            self.reconsider()

    def reconsider(self) -> None:
        """What we believe of a server has changed."""
        self._forecast = None
        if self.waiting:
            self._assign(self._clock())

    def shrink(self, waiter: Waiter, slots: int) -> None:
        """The store granted fewer slots than were proposed."""
        assert waiter.queue is not None
        waiter.queue.slots.shrink(waiter, slots)
        self.wake(waiter.queue.backend)

    def within_rates(self, waiter: Waiter) -> None:
        """The backend's rate limits have room for it, so the next waiter may ask."""
        assert waiter.queue is not None
        waiter.queue.slots.asking = None
        self._to_assign[waiter.queue] = None
        self.reconsider()

    def refuse(self, waiter: Waiter, *, until_woken: bool = True) -> None:
        """The store refused a binding. The waiter gets its place back."""
        assert waiter.queue is not None
        now = self._clock()
        if until_woken:
            waiter.queue.slots.refused.add(waiter.counted_as)
        if waiter.run is None:
            self._order.count_turn(waiter, -1)
        self._unbind(waiter, now, undo=True)
        self._enqueue(waiter, now)
        self._assign(now)

    def wake(self, backend: Backend) -> None:
        """A backend may have room that it did not have."""
        self.queues[backend].slots.refused.clear()
        self._to_assign[self.queues[backend]] = None
        self._assign(self._clock())

    def suspend(self, waiter: Waiter) -> None:
        """Its list of backends is stale. It keeps its turn, and is bound to nothing until `reroute`."""
        if waiter.waiting:
            self._withdraw(waiter)
            waiter.backends = ()

    def reroute(self, waiter: Waiter, backends: Sequence[Backend]) -> None:
        """Binds on the next tick, so that waiters that were suspended together compete in their proper order."""
        waiter.backends = backends
        if waiter.waiting:
            self._place(waiter, now := self._clock())
            self._set_timer(now)

    def tick(self) -> None:
        now, policy = self._clock(), self.policy
        while (waiter := self._timers.first()) and self._timers.first_key() <= now:
            if now >= self._deadline(waiter):
                message = f"No slot came free within {policy.wait_seconds:g} s (limits.wait_seconds)."
                retry = Retry.OTHER_MODEL | Retry.WAIT
                error = NoBackendError(message, code="queue_timeout", retry=retry, retry_after=5)
                self._send_on_or_fail(waiter, error, now)
                continue
            if now >= waiter.promoted + policy.ageing:
                self._promote(waiter, now)
            self._place(waiter, now)
        self._assign(now)
        if self._timers.first():
            self._set_timer(self._timers.first_key())

    def forget_all_but(self, backends: Container[Backend]) -> None:
        for backend in [b for b, queue in self.queues.items() if b not in backends and not queue.slots.used]:
            del self.queues[backend]

    def _bind_at_once(self, waiter: Waiter, now: float, known: Sequence[Choice]) -> bool:
        if (queue := self._free_for(waiter)) is None:
            return False
        if not waiter.by_tokens(queue.backend):
            self._bind(waiter, queue, now)
            return True
        eligible = [b for b, delay in eligible_backends(waiter, self.policy) if not delay and b.token_scheduled]
        queues = [self.queues[backend] for backend in eligible]
        if not self.placement.listed.keys().isdisjoint(queues):
            return False
        choice = cheapest(waiter, queues, Outlook(now, self.policy.longest_hold), known)
        if not choice.obstacle:
            self._start(waiter, choice, now)
        return not choice.obstacle

    def _free_for(self, waiter: Waiter) -> BackendQueue | None:
        """Its best backend with room, if nobody is waiting there. With waiters, the queue's own rule decides."""
        best = waiter.backends[0]
        if best.overflow_after is None and waiter.claim.group is None and (queue := self.queues[best]).fits(waiter):
            return queue if not queue.lists and self._may_start(waiter) else None  # As for most calls.
        for backend, delay in eligible_backends(waiter, self.policy):
            if not delay and (queue := self.queues[backend]).fits(waiter):
                return queue if not queue.lists and self._may_start(waiter) else None
        return None

    def _may_start(self, waiter: Waiter) -> bool:
        return not waiter.claim.leave_free or self._spare_for(waiter) > 0

    def _spare_for(self, waiter: Waiter) -> int:
        own = without_overflow(waiter.backends)
        if all(backend.state is State.COLD and not self.queues[backend].slots.used for backend in own):
            return 1  # Until a call has started a server, nobody knows how many slots it has.
        spare = -waiter.claim.leave_free
        for backend in own:
            queue = self.queues[backend]
            free = max(queue.slots.free(waiter.model), 0)
            spare += queue.tokens.calls_that_fit(waiter.work, free) if waiter.work and backend.token_scheduled else free
        return spare

    def _assign(self, now: float) -> None:
        """Servers with slots choose last, since one of them may be an overflow backend."""
        while True:
            while found := self.placement.choose(now, self.policy, self._may_start):
                self._start(*found, now)
            if not self._to_assign:
                break
            queue = next(iter(self._to_assign))
            del self._to_assign[queue]
            while queue.lists and (waiter := queue.choose(now, self.policy, self._may_start)):
                self._order.count_turn(waiter)
                self._dequeue(waiter)
                self._bind(waiter, queue, now)
        if self.placement.next_pass < math.inf:
            self._set_timer(self.placement.next_pass)

    def _start(self, waiter: Waiter, choice: Choice, now: float, *, paced: bool = True) -> None:
        """Binds a waiter to a rank."""
        assert waiter.work is not None
        if waiter.waiting:
            waiter.charged = charge_for(waiter, choice.option)
            self.placement.order.charge(waiter, waiter.charged)
            self._dequeue(waiter)
        waiter.run = run = choice.option.rank.start(waiter.work, now, paced=paced)
        self.runs.leave(waiter.work)
        self.peers.sent(run, choice.queue.backend.name)
        self._bind(waiter, choice.queue, now)

    def _send_on_or_fail(self, waiter: Waiter, error: GatewayError, now: float) -> None:
        """A server would have queued a call that only our own estimate holds back."""
        eligible = self.placement.queues(waiter) or [
            self.queues[b] for b in without_overflow(waiter.backends) if waiter.by_tokens(b) and not waiter.claim.group
        ]
        if queues := [queue for queue in eligible if queue.slots.fits(waiter)]:
            self._start(waiter, cheapest(waiter, queues, Outlook(now, self.policy.longest_hold)), now, paced=False)
        else:
            self._fail(waiter, error)

    def _bind(self, waiter: Waiter, queue: BackendQueue, now: float) -> None:
        claim, self._forecast = waiter.claim, None
        most = min(claim.slots, self._spare_for(waiter)) if claim.leave_free and claim.divisible else claim.slots
        queue.take(waiter, most, now)
        if waiter.claim.group is not None:
            waiter.claim.group.take(queue.backend)
            self._place_siblings(waiter.claim.group, now)
        if waiter.notify is not None:
            waiter.notify()

    def _unbind(self, waiter: Waiter, now: float, *, undo: bool, usage: Usage | None = None) -> None:
        queue, self._forecast = waiter.queue, None
        assert queue is not None
        if (run := waiter.run) is not None:
            waiter.run = None
            self.runs.end(run, now, usage)
            self.peers.ended(run, usage)
            if usage is not None and run.work.output:
                self.runs.learn_output(waiter.caller, waiter.model, usage.completion_tokens / run.work.answers, now)
            if waiter.charged:
                caused = (
                    run.uncached + OUTPUT_WEIGHT * usage.completion_tokens if usage else waiter.charged * (not undo)
                )
                self.placement.order.charge(waiter, caused - waiter.charged)
        queue.release(waiter, now)
        if queue.slots.refused and not undo:
            queue.slots.refused.clear()
        if queue.lists:
            self._to_assign[queue] = None
        if self._reserving:
            self._reserving = {other: None for other in self._reserving if other.lists}
            self._to_assign |= self._reserving
        if undo and waiter.claim.group is not None:
            waiter.claim.group.undo(queue.backend)
            self._place_siblings(waiter.claim.group, now)

    def _place_siblings(self, group: Group, now: float) -> None:
        for sibling in list(self._siblings.get(group, ())):
            self._place(sibling, now)

    def _enqueue(self, waiter: Waiter, now: float) -> None:
        waiter.waiting = True
        self.waiting += 1
        self._waiters += 1
        waiter.number = waiter.number or self._waiters
        self._order.join(waiter, self._front(waiter))
        self.limits.enter(waiter)
        if waiter.claim.group is not None:
            self._siblings.setdefault(waiter.claim.group, {})[waiter] = None
        self._place(waiter, now)

    def _dequeue(self, waiter: Waiter) -> None:
        self._withdraw(waiter)
        waiter.waiting = False
        self.waiting -= 1
        self._order.leave(waiter)
        self.limits.leave(waiter)
        if (group := waiter.claim.group) is not None:
            del self._siblings[group][waiter]
            if not self._siblings[group]:
                del self._siblings[group]

    def _withdraw(self, waiter: Waiter) -> None:
        waiter.version += 1
        self.placement.remove(waiter)
        if waiter.passed_over is not None:  # Backends may have been draining for it.
            self._to_assign.update(dict.fromkeys(self.queues[backend] for backend in waiter.backends))

    def _fail(self, waiter: Waiter, error: GatewayError) -> None:
        self._dequeue(waiter)
        waiter.error = error
        if waiter.notify is not None:
            waiter.notify()

    def _place(self, waiter: Waiter, now: float) -> None:
        """Puts a waiter in the lists that it would take now, and sets a timer for when that next changes."""
        if not waiter.backends:
            return
        self._withdraw(waiter)
        try:
            eligible = list(eligible_backends(waiter, self.policy))
        except NoBackendError as error:
            return self._fail(waiter, error)
        promotion = math.inf if waiter.priority == BACKGROUND else waiter.promoted + self.policy.ageing
        due, savings = min(self._deadline(waiter), promotion), waiter.claim.savings
        waiter.least_saving = least = min(savings.get(b.name, 0) for b, _ in eligible) if len(eligible) > 1 else 0
        by_tokens = []
        for backend, delay in eligible:
            if backend.overflow_after is not None:
                waiter.overflows_at = min(waiter.overflows_at, waiter.arrived + delay)
            if waiter.arrived + delay > now:
                due = min(due, waiter.arrived + delay)
            elif waiter.by_tokens(backend):
                by_tokens.append(self.queues[backend])
            else:
                queue = self.queues[backend]
                queue.add(waiter, warm=not delay and savings.get(backend.name, 0) > least)
                if waiter.claim.leave_free:
                    self._reserving[queue] = None
                if queue.slots.free(waiter.model) > 0:
                    self._to_assign[queue] = None
                elif queue.slots.held_by_rate(waiter.model):
                    waiter.waited_for = RATE
        if by_tokens:
            self.placement.add(waiter, by_tokens, now, self.policy)
        else:
            waiter.waited_for = waiter.waited_for or SLOT
        if due < math.inf:
            self._timers.push(due, waiter)
            self._set_timer(due)

    def _front(self, waiter: Waiter) -> float:
        """The turn now being served where this waiter will wait."""
        fronts = [w for b in waiter.backends for w, _ in self.queues[b].fronts() if w.priority == waiter.priority]
        alike = [other for other in fronts if other.model == waiter.model]
        return min((other.order[1] for other in alike or fronts), default=0.0)

    def _promote(self, waiter: Waiter, now: float) -> None:
        waiter.promoted = now
        if BACKGROUND < waiter.priority < self._top_priority:
            self._withdraw(waiter)
            self._order.leave(waiter)
            waiter.priority, waiter.turn = waiter.priority + 1, None
            self._order.join(waiter, self._front(waiter))

    def _deadline(self, waiter: Waiter) -> float:
        claim = waiter.claim
        started = claim.started or (claim.group is not None and claim.group.started)
        return math.inf if started or waiter.priority == BACKGROUND else waiter.arrived + self.policy.wait_seconds
