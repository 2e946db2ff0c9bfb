"""The scheduler's rules, with a clock in hand."""

import math
import sys
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from llmgate import Backend, Claim, Group, State
from llmgate.builtin.slots.scheduler import Scheduler
from llmgate.builtin.slots.waiter import BACKGROUND, Policy, Waiter


class Bench:
    def __init__(self, policy=None, **backends):
        self.now, self.due, self.bound = 0.0, math.inf, []
        self.backends = {
            name: Backend("x", name=name, **(o if isinstance(o, dict) else {"slots": o}))
            for name, o in backends.items()
        }
        self.scheduler = Scheduler(Policy(**policy or {}), lambda: self.now, self.set_timer)

    def set_timer(self, when):
        self.due = min(self.due, when)

    def submit(
        self, order=None, *, model="m", caller="", weight=1, priority=0, size=0, team=None, team_weight=1, **claim
    ):
        backends = [self.backends[name] for name in order or self.backends]
        waiter = Waiter(
            model, Claim(**claim), backends, caller, weight, priority, size, team=team, team_weight=team_weight
        )
        waiter.notify = lambda: waiter.queue and self.bound.append(waiter)
        self.scheduler.submit(waiter)
        return waiter

    def wait(self, seconds):
        """Only the timer makes time pass for the scheduler, as in the gateway."""
        end = self.now + seconds
        while self.due <= end:
            self.now, self.due = max(self.now, self.due), math.inf
            self.scheduler.tick()
        self.now = end

    def serve(self, count, seconds=0):
        """Ends the newest bound call `count` times, and returns who followed."""
        for _ in range(count):
            self.wait(seconds)
            self.scheduler.release(self.bound[-1])
        return self.bound[-count:]


def at(waiter):
    return waiter.queue and waiter.queue.backend.name


def test_a_waiter_takes_whichever_backend_frees_first():
    bench = Bench(a=1, b=1)
    first, second, third = (bench.submit() for _ in range(3))
    assert [at(first), at(second), at(third)] == ["a", "b", None]
    bench.scheduler.release(second)
    assert at(third) == "b"


@pytest.mark.parametrize(
    ("order", "savings", "waits"),
    [
        ("ab", {}, 0),
        ("ab", {"a": 1}, 3),
        ("ab", {"a": 1.5, "b": 1}, 1.5),
        ("ab", {"a": 60}, 10),  # Nobody waits long beside an idle server.
        ("ba", {"a": 60}, 0),  # A router's order outranks a saving.
    ],
)
def test_how_long_a_call_waits_for_a_busy_warm_backend(order, savings, waits):
    bench = Bench(a=1, b=1)
    bench.submit("a")
    waiter = bench.submit(order, savings=savings)
    bench.wait(100)
    assert (at(waiter), waiter.bound_at) == ("b", waits)


def test_a_freed_slot_goes_to_a_warm_waiter_but_not_for_ever():
    bench = Bench(a=1)
    bench.submit()
    cold = bench.submit()
    warm = [bench.submit(savings={"a": 1}) for _ in range(10)]
    assert bench.serve(5, seconds=1) == [*warm[:3], cold, warm[3]]


def test_a_small_saving_does_not_jump_a_long_queue():
    bench = Bench(a=1)
    bench.submit()
    cold = bench.submit()
    bench.wait(4)
    bench.submit(savings={"a": 1})
    assert bench.serve(1) == [cold]


def test_one_callers_thousand_calls_do_not_hold_up_anothers_one():
    bench = Bench(a=1)
    for _ in range(1000):
        bench.submit(caller="bulk")
    bench.serve(100)
    one = bench.submit(caller="person")
    assert one in bench.serve(3)


def test_callers_share_by_weight_even_across_models():
    bench = Bench(a=1)
    for caller, weight in (("light", 1), ("heavy", 3)):
        for _ in range(100):
            bench.submit(caller=caller, weight=weight, model=caller)
    assert Counter(waiter.caller for waiter in bench.serve(41))["heavy"] in (30, 31, 32)


def test_higher_priority_goes_first_until_the_lower_has_aged():
    bench = Bench({"ageing": 10}, a=1)
    bench.submit()
    low = bench.submit(caller="low")
    for _ in range(100):
        bench.submit(caller="high", priority=2)
    served = bench.serve(25, seconds=1)
    assert 19 <= served.index(low) <= 22


def test_background_work_takes_only_spare_slots_and_never_times_out():
    bench = Bench(a=1)
    bench.submit()
    background = bench.submit(priority=BACKGROUND)
    bench.wait(10_000)
    foreground = bench.submit(priority=-5)
    assert bench.serve(2) == [foreground, background]


def test_background_work_leaves_slots_free_across_the_pool():
    bench = Bench(a=2, b=1)
    jobs = [bench.submit(priority=BACKGROUND, leave_free=1) for _ in range(4)]
    assert [at(job) for job in jobs] == ["a", "a", None, None]
    person = bench.submit()
    assert at(person) == "b"
    bench.scheduler.release(jobs[0])
    assert at(jobs[2]) is None
    bench.scheduler.release(person)
    assert bool(at(jobs[2])) is True
    assert at(jobs[3]) is None


@pytest.mark.parametrize(("order", "priority", "bound_at"), [("ha", 0, 5), ("h", 0, 0), ("ah", BACKGROUND, None)])
def test_overflow_comes_after_its_wait_or_when_nothing_else_is_live(order, priority, bound_at):
    bench = Bench(a=1, h={"overflow_after": 5})
    bench.submit("a")
    waiter = bench.submit(order, priority=priority)
    bench.wait(100)
    assert (waiter.bound_at if at(waiter) == "h" else None) == bound_at


def test_a_cold_backend_of_our_own_comes_before_overflow():
    bench = Bench(a=1, b=1, h={"overflow_after": 2})
    bench.submit("a")
    waiter = bench.submit("ahb", savings={"a": 60})
    bench.wait(100)
    assert (at(waiter), waiter.bound_at) == ("b", 2)


def test_the_wait_limit_spares_the_rest_of_a_started_call():
    bench = Bench({"queue_calls": 1}, a=1)
    bench.submit()
    new, rest = bench.submit(), bench.submit(started=True)
    bench.wait(300)
    assert "limits.wait_seconds" in new.error.message
    assert new.error.status == 503
    assert rest.waiting is True


@pytest.mark.parametrize("limit", [{"queue_calls": 4}, {"queue_bytes": 40}])
def test_no_caller_can_shut_others_out_of_a_full_queue(limit):
    bench = Bench(limit, a=1)
    bulk = [bench.submit(caller="bulk", size=10) for _ in range(6)]
    others = [bench.submit(caller="other", size=10) for _ in range(3)]
    assert [number for number, waiter in enumerate(bulk + others) if waiter.error] == [3, 4, 5, 8]
    assert bulk[5].error.status == 429
    assert f"limits.{min(limit)}" in bulk[5].error.message


def test_a_call_for_several_slots_is_not_starved_by_small_ones():
    bench = Bench(a=2)
    running = [bench.submit(), bench.submit()]
    wide, small = bench.submit(slots=5), bench.submit()
    bench.scheduler.release(running[0])
    assert (at(wide), at(small), at(bench.submit())) == (None, None, None)
    bench.scheduler.release(running[1])
    assert wide.slots == 2


def test_a_divisible_claim_takes_what_is_free():
    bench = Bench(a=3)
    assert [bench.submit(slots=2, divisible=True).slots for _ in range(3)] == [2, 1, 0]


def test_a_group_spreads_evenly_and_waits_to_do_so():
    bench = Bench(a=9, b=1)
    blocker, group = bench.submit("b"), Group(3)
    ballots = [bench.submit(group=group) for _ in range(3)]
    assert [at(ballot) for ballot in ballots] == ["a", None, None]
    bench.scheduler.release(blocker)
    assert [at(ballot) for ballot in ballots] == ["a", "b", "a"]


def test_a_strict_group_shares_no_backend_and_no_member():
    bench = Bench(a={"members": {"x": 1, "y": 1}}, b={"members": {"y": 1}}, c={"members": {"z": 1}})
    group = Group(3, strict=True)
    ballots = [bench.submit(group=group) for _ in range(3)]
    assert ([at(ballot) for ballot in ballots], ballots[2].error.status) == (["a", "c", None], 503)
    assert bench.submit(group=Group(4, strict=True)).error.code == "too_few_backends"


def test_waiting_calls_are_grouped_by_model_within_a_bound():
    bench = Bench({"swap_wait": 5}, a={"max_models": 1, "slots": 1})
    for model in "xy" * 10:
        bench.submit(model=model)
    assert "".join(waiter.model for waiter in bench.serve(19, seconds=1)) == "xxxxyyyyyxxxxxyyyyy"


def test_a_backend_drains_for_an_overdue_model_and_only_then_swaps():
    bench = Bench({"swap_wait": 5}, a={"max_models": 1, "slots": 4})
    running = [bench.submit(model="x")]
    other = bench.submit(model="y")
    running.append(bench.submit(model="x"))
    bench.wait(5)
    late = bench.submit(model="x")
    assert [at(waiter) for waiter in (*running, other, late)] == ["a", "a", None, None]
    for waiter in running:
        bench.scheduler.release(waiter)
    assert (at(other), at(late)) == ("a", None)


def test_a_model_is_loaded_beside_a_busy_one_only_if_an_idle_one_is_sure_to_go():
    bench = Bench(a={"max_models": 2, "slots": 4})
    bench.submit(model="busy")
    bench.wait(1)
    bench.scheduler.release(bench.submit(model="idle"))
    bench.wait(1)
    third = bench.submit(model="third")
    assert at(third) is None  # The server would unload `busy`, which it used least recently.
    bench.submit(model="busy")
    assert at(third) == "a"


def test_a_refused_binding_keeps_its_place_until_the_store_frees_a_slot():
    bench = Bench(a=2)
    first = bench.submit()
    bench.scheduler.refuse(first)
    second = bench.submit()
    assert (at(first), at(second)) == (None, None)
    bench.scheduler.wake(bench.backends["a"])
    assert bench.bound[-2:] == [first, second]


def test_rerouted_waiters_keep_their_order():
    bench = Bench(a=1, b=1)
    bench.submit("a")
    waiters = [bench.submit("a") for _ in range(3)]
    for waiter in waiters:
        bench.scheduler.suspend(waiter)
    for waiter in reversed(waiters):
        bench.scheduler.reroute(waiter, list(bench.backends.values()))
    bench.wait(0)
    assert [at(waiter) for waiter in waiters] == ["b", None, None]


def test_the_work_for_each_call_grows_at_most_logarithmically_with_the_queue():
    def steps_for_each_call(length):
        bench, steps = Bench({"queue_calls": 10**6}, a=1, b=1), 0

        def submit(number):
            bench.submit(caller=str(number % 50), savings={"ab"[number % 2]: 1}, order=("ab", "ba")[number % 2])

        def count(frame, event, argument):
            nonlocal steps
            steps += 1
            return count

        for number in range(length):
            submit(number)
        previous = sys.gettrace()
        sys.settrace(count)
        for number in range(8000):
            submit(number)
            bench.serve(1)
        sys.settrace(previous)
        return steps

    assert steps_for_each_call(4000) < math.log(4000) / math.log(100) * steps_for_each_call(100)


class Machine(RuleBasedStateMachine):
    """No order of arrivals, hang-ups, failures and refusals overfills, leaks or strands anything."""

    def __init__(self):
        super().__init__()
        policy = {"queue_calls": 12, "wait_seconds": 100}
        self.bench = Bench(policy, a=1, b=3, c={"max_models": 2, "slots": 2}, h={"overflow_after": 4, "slots": 2})
        self.scheduler, self.waiters, self.orders = self.bench.scheduler, [], {}
        self.groups = [None, None, Group(3), Group(2, strict=True)]

    @rule(
        order=st.lists(st.sampled_from("abch"), min_size=1, unique=True),
        model=st.sampled_from("xyz"),
        caller=st.sampled_from("pq"),
        priority=st.sampled_from([0, 0, 2, BACKGROUND]),
        saving=st.sampled_from([0, 0.5, 20]),
        slots=st.sampled_from([1, 1, 2, 4]),
        divisible=st.booleans(),
        group=st.integers(0, 3),
        copies=st.integers(1, 4),
    )
    def arrive(self, order, model, caller, priority, saving, slots, divisible, group, copies):
        claim = {"savings": {order[0]: saving}, "slots": slots, "divisible": divisible, "group": self.groups[group]}
        for _ in range(copies):
            waiter = self.bench.submit(order, model=model, caller=caller, priority=priority, **claim)
            self.waiters.append(waiter)
            self.orders[waiter] = list(waiter.backends)

    @precondition(lambda self: self.waiters)
    @rule(which=st.integers(0), failed=st.booleans())
    def leave(self, which, failed):
        self.scheduler.release(self.waiters.pop(which % len(self.waiters)), failed=failed)

    @rule(which=st.integers(0))
    def be_refused_then_woken(self, which):
        if bound := [waiter for waiter in self.waiters if waiter.queue]:
            backend = (waiter := bound[which % len(bound)]).queue.backend
            self.scheduler.refuse(waiter)
            self.scheduler.wake(backend)

    @rule(name=st.sampled_from("abc"), state=st.sampled_from([State.DOWN, State.READY]))
    def change_a_backend(self, name, state):
        self.bench.backends[name].state = state
        waiting = [waiter for waiter in self.waiters if waiter.waiting]
        for waiter in waiting:
            self.scheduler.suspend(waiter)
        for waiter in waiting:
            if live := [backend for backend in self.orders[waiter] if backend.live]:
                self.scheduler.reroute(waiter, live)
            else:
                self.scheduler.release(waiter)
        self.bench.wait(0)

    @rule(seconds=st.sampled_from([0.1, 2, 16, 31]))
    def wait(self, seconds):
        self.bench.wait(seconds)

    @invariant()
    def nothing_is_overfilled_or_miscounted(self):
        for backend, queue in self.scheduler.queues.items():
            here = [waiter for waiter in self.waiters if waiter.queue is queue]
            assert all(waiter.slots >= 1 and backend in self.orders[waiter] for waiter in here)
            assert queue.slots.used == sum(waiter.slots for waiter in here)
            used = Counter()
            for waiter in here:
                used[waiter.model if backend.on_demand else ""] += waiter.slots
            assert all(count <= backend.slots for count in used.values())
            assert len(used) <= (backend.max_models or 1)
        assert self.scheduler.waiting == sum(waiter.waiting for waiter in self.waiters)

    @invariant()
    def nobody_waits_long_beside_an_idle_server(self):
        for waiter in self.waiters:
            waited = self.bench.now - waiter.arrived
            if waiter.waiting and waiter.claim.group is None and waited > self.scheduler.policy.longest_patience:
                own = [backend for backend in waiter.backends if backend.live and backend.name != "h"]
                assert all(self.scheduler.queues[backend].slots.used for backend in own)

    def teardown(self):
        self.change_a_backend("a", State.READY)
        self.change_a_backend("b", State.READY)
        self.change_a_backend("c", State.READY)
        for _ in range(len(self.waiters) + 1):
            self.bench.wait(11)
            for waiter in self.waiters:
                if waiter.queue:
                    self.scheduler.release(waiter)
        assert not any(waiter.waiting or waiter.queue for waiter in self.waiters)
        assert not any(
            queue.slots.used or queue.slots.used_by_model or queue.fronts() for queue in self.scheduler.queues.values()
        )
        assert (self.scheduler.waiting, self.scheduler.limits.calls, self.scheduler.limits.backlogs) == (0, 0, {})


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=40)


def test_a_group_that_has_started_has_no_wait_limit():
    bench, begun, unbegun = Bench(a=1), Group(2), Group(2)
    first, second, other = (bench.submit(group=group) for group in (begun, begun, unbegun))
    bench.wait(bench.scheduler.policy.wait_seconds + 1)
    bench.scheduler.release(first)
    assert (at(second), other.error.code) == ("a", "queue_timeout")


def test_work_that_leaves_slots_free_may_start_a_cold_pool():
    bench = Bench(a=1)
    bench.backends["a"].state = State.COLD
    first, second = (bench.submit(priority=BACKGROUND, leave_free=1) for _ in range(2))
    bench.backends["a"].state = State.READY
    bench.scheduler.release(first)
    assert (bench.bound, at(second)) == ([first], None)
