"""Decides what a call that has failed tries next."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from llmgate import Backend, BackendError, Call, Failure, GatewayError, NoBackendError, Retry, backoff

_MOST_DEATHS = 2  # After that many, the call may be what kills the servers.
_NO_WORK = (Failure.UNREACHABLE, Failure.OVERFLOW, Failure.NO_ROUTE)


class Options(Struct, frozen=True):
    retries: int
    fallbacks: Mapping[str, Sequence[str]]
    pause: float
    longest_pause: float


class Plan:
    """What one call, ballot or part has tried, and what it tries next."""

    def __init__(self, options: Options, call: Call) -> None:
        self._options = options
        self._call = call
        names = call.requested_model, call.model, *call.gateway.pool.names(call.model)
        listed = next(filter(None, map(options.fallbacks.get, names)), ())
        self._fallbacks = [model for model in listed if call.caller.may_use(model)]
        self._avoid: set[str] = set()
        self._transient: dict[str, BackendError] = {}
        self._first_model: tuple[Call, set[str], dict[str, BackendError]] | None = None
        """A model that was left with retries unspent, in case no fallback has a backend."""
        self._failures: Counter[str] = Counter()
        self._last: GatewayError | None = None
        """What the client is told if nothing else works."""
        # A call's ballots and parts share the retries. A fault that hit several of them at once counts once.
        self._spent: set[tuple[str, int]] = call.shared.setdefault("failover.spent", set())
        self._deaths: set[str] = call.shared.setdefault("failover.deaths", set())

    def after(self, error: GatewayError) -> tuple[Call, float]:
        """The next call to try and the pause before it. Raises what the client should see if there is none."""
        pause = 0.0
        if isinstance(error, BackendError) and error.backend is not None:
            if not self._may_retry(error, error.backend):
                self._fall_back(error)
        elif Retry.OTHER_MODEL in error.retry:
            pause = self._after_refusal(error)
        else:
            raise error
        return self._call.with_claim(avoid=self._call.claim.avoid | self._avoid), pause

    def _after_refusal(self, error: GatewayError) -> float:
        """No backend was tried: none is left, or other calls have used up the queue or the caller's limits."""
        no_room = Retry.AFTER_OTHER_CALLS in error.retry
        timed_out = no_room and isinstance(error, NoBackendError)
        may_try_again = not no_room and isinstance(error, NoBackendError) and self._transient
        if may_try_again and not self._fallbacks:
            return self._try_the_same_again()
        if self._first_model and not self._fallbacks and not timed_out:
            (self._call, self._avoid, self._transient), self._first_model = self._first_model, None
            self._call.record.notes.pop("fallback", None)
            return self._try_the_same_again()
        if may_try_again and not self._first_model:
            self._first_model = self._call, self._avoid.copy(), self._transient.copy()
        # A 429 would invite a call that kills its server to come again.
        if self._last is None or timed_out or (no_room and not self._deaths):
            self._last = error
        self._fall_back(self._last)
        return 0

    def _may_retry(self, error: BackendError, failed: Backend) -> bool:
        self._last, backend = error, failed.name
        self._avoid.add(backend)
        if error.failure is Failure.DIED:
            self._deaths.add(backend)
        if not error.retry & ~Retry.WAIT or len(self._deaths) >= _MOST_DEATHS:
            raise _final(error, retried=len(self._deaths) >= _MOST_DEATHS)
        if Retry.LARGER_CONTEXT in error.retry:
            model, pool = self._call.model, self._call.gateway.pool
            self._avoid.update(other.name for other in pool if not _may_be_larger(other, failed, model))
            self._transient.clear()
        elif Retry.SAME_BACKEND in error.retry:
            self._transient[backend] = error
        elif Retry.OTHER_BACKEND not in error.retry:
            return False
        if error.failure in _NO_WORK:
            return self._options.retries > 0  # It did no work, and will not be tried again, so this try was free.
        self._failures[backend] += 1
        self._spent.add((backend, self._failures[backend]))
        return len(self._spent) <= self._options.retries

    def _try_the_same_again(self) -> float:
        assert self._last is not None
        asked = min(error.retry_after or 0 for error in self._transient.values())
        if asked > self._options.longest_pause:
            raise self._last  # The client can decide whether to wait that long.
        self._avoid -= self._transient.keys()
        self._transient.clear()
        return asked or backoff(len(self._spent) - 1, self._options.pause, self._options.longest_pause)

    def _fall_back(self, error: GatewayError) -> None:
        if not self._fallbacks or Retry.OTHER_MODEL not in error.retry:
            raise _final(error, retried=len(self._spent) > 1)
        self._call = self._call.as_fallback(self._fallbacks.pop(0))
        self._call.record.notes["fallback"] = self._call.model
        self._avoid.clear()
        self._transient.clear()


def _may_be_larger(other: Backend, failed: Backend, model: str) -> bool:
    """A hosted API does not say what its context is, and finding out costs nothing."""
    theirs, ours = other.context_for(model), failed.context_for(model)
    return theirs > ours if theirs and ours else bool(theirs or ours) or other.kind != failed.kind


def _final(error: GatewayError, *, retried: bool) -> GatewayError:
    failure = error.failure if isinstance(error, BackendError) else None
    if failure is Failure.MISCONFIGURED or (retried and failure in (Failure.SERVER, Failure.DIED)):
        error.headers["x-should-retry"] = "false"  # Or an SDK's own retries would multiply ours.
    return error
