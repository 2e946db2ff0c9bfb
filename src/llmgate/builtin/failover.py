"""Tries a call elsewhere, then on other models, as long as the backend's answer has not begun."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    Failure,
    Gateway,
    GatewayError,
    NoBackendError,
    Reply,
    Replying,
    Retry,
    Stage,
    backoff,
    checked,
    hookimpl,
)

_MOST_DEATHS = 2  # After that many, the call may be what kills the servers.


class Failover:
    """Retries a failed call on another backend, and falls back to other models."""

    stage = Stage.FAILOVER

    @checked
    def __init__(
        self,
        retries: Annotated[int, Meta(ge=0, le=100)] = 2,
        fallbacks: Mapping[str, Sequence[str]] | None = None,
        pause: Annotated[float, Meta(ge=0)] = 0.25,
        longest_pause: Annotated[float, Meta(ge=0)] = 5,
    ) -> None:
        self.retries = retries
        self.fallbacks = fallbacks or {}
        self.pause = pause
        self.longest_pause = longest_pause

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        return _Tries(self, call, call_next)

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        if not gateway.pool or not all(backend.models_known for backend in gateway.pool):
            return []
        named = {model for models in self.fallbacks.values() for model in models}
        missing = [model for model in named if not any(backend.serves(model) for backend in gateway.pool)]
        return [f"no backend has the fallback {model!r}." for model in sorted(missing)]


class _Tries(Struct, eq=False):
    """Retries only around entering `call_next`. A failure after that is past the point of no return."""

    _plugin: Failover
    _call: Call
    _call_next: CallNext
    _entered: Any = None

    async def __aenter__(self) -> Reply:
        call, plan = self._call, None
        while True:
            try:
                self._entered = self._call_next(call)
                reply: Reply = await self._entered.__aenter__()
                return reply
            except GatewayError as error:
                plan = plan or _Plan(self._plugin, call)
                call, pause = plan.after(error)
            if pause:
                await asyncio.sleep(pause)

    async def __aexit__(self, *exc_info: Any) -> Any:
        return await self._entered.__aexit__(*exc_info)


class _Plan:
    """What one call, ballot or part has tried, and what it tries next."""

    def __init__(self, plugin: Failover, call: Call) -> None:
        self._plugin = plugin
        self._call = call
        names = call.requested_model, call.model, *call.gateway.pool.names(call.model)
        listed = next(filter(None, map(plugin.fallbacks.get, names)), ())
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
            size, pool = failed.context, self._call.gateway.pool
            self._avoid.update(other.name for other in pool if not (size and other.context and other.context > size))
            self._transient.clear()
        elif Retry.SAME_BACKEND in error.retry:
            self._transient[backend] = error
        elif Retry.OTHER_BACKEND not in error.retry:
            return False
        if error.failure in (Failure.UNREACHABLE, Failure.OVERFLOW):
            return self._plugin.retries > 0  # It did no work, and will not be tried again, so this try was free.
        self._failures[backend] += 1
        self._spent.add((backend, self._failures[backend]))
        return len(self._spent) <= self._plugin.retries

    def _try_the_same_again(self) -> float:
        assert self._last is not None
        asked = min(error.retry_after or 0 for error in self._transient.values())
        if asked > self._plugin.longest_pause:
            raise self._last  # The client can decide whether to wait that long.
        self._avoid -= self._transient.keys()
        self._transient.clear()
        return asked or backoff(len(self._spent) - 1, self._plugin.pause, self._plugin.longest_pause)

    def _fall_back(self, error: GatewayError) -> None:
        if not self._fallbacks or Retry.OTHER_MODEL not in error.retry:
            raise _final(error, retried=len(self._spent) > 1)
        self._call = self._call.as_fallback(self._fallbacks.pop(0))
        self._call.record.notes["fallback"] = self._call.model
        self._avoid.clear()
        self._transient.clear()


def _final(error: GatewayError, *, retried: bool) -> GatewayError:
    if retried and isinstance(error, BackendError) and error.failure in (Failure.SERVER, Failure.DIED):
        error.headers["x-should-retry"] = "false"  # Or an SDK's own retries would multiply ours.
    return error
