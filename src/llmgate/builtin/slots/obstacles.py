"""Says what holds a waiter's backends, for the record of its call."""

from llmgate.builtin.slots.backend_queue import BackendQueue
from llmgate.builtin.slots.scheduler import Scheduler
from llmgate.builtin.slots.waiter import Waiter

_MOST_NAMED = 3


def describe_wait(waiter: Waiter, scheduler: Scheduler) -> str:
    named = waiter.backends[:_MOST_NAMED]
    parts = [f"{backend.name} {_state(waiter, scheduler.queues[backend])}" for backend in named]
    if more := len(waiter.backends) - len(named):
        parts.append(f"{more} more could not take it")
    if others := scheduler.waiting - 1:
        parts.append(f"the queue held {others} other call{'s' * (others > 1)}")
    return "; ".join(parts)


def _state(waiter: Waiter, queue: BackendQueue) -> str:
    backend, slots, model = queue.backend, queue.slots, waiter.model
    if not backend.live:
        return f"was {backend.state}"
    if backend.overflow_after is not None and slots.free(model) > 0:
        return f"was kept for calls that have waited {backend.overflow_after:g} s"
    if slots.counted_as(model) in slots.refused:
        return "was filled by other workers, or at its rate limit"
    if slots.free(model) <= 0 and slots.held_by_rate(model):
        return "was at its rate limit"
    if waiter.by_tokens(backend):
        return f"had {backend.in_flight} calls running"
    used = slots.used_by_model[slots.counted_as(model)] if backend.on_demand else slots.used
    if backend.on_demand and slots.used > used and backend.must_load(model):
        return "was busy with another model"
    if (limit := backend.slots_for(model)) is not None and not slots.fits(waiter):
        return f"had {used} of {limit} slots in use"
    return "had room, but a cached prompt elsewhere or another call's turn came first"
