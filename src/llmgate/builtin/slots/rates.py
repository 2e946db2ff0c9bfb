"""Keeps a backend within its calls and tokens a minute, over every worker."""

import asyncio
import json

from llmgate import Backend, Call, GatewayError, Hold, Quota, RateStore, Usage

WINDOW_SECONDS = 60.0
_ASSUMED_OUTPUT = 256
_MOST_OUTPUT = 4096  # Agents set caps that they almost never reach.
_NEVER_REACHED = 10**14


class RateHold:
    """One call's part in a backend's rates. It counts for a minute from its start, so no minute can have too many."""

    def __init__(self, store: RateStore, backend: Backend, call: Call, held: "set[RateHold]") -> None:
        self._store, self._held, self._hold = store, held, Hold({})
        self._tokens: Quota | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._correction: asyncio.Task[None] | None = None
        if backend.calls_per_minute:
            self._hold.amounts[Quota(json.dumps(["backend", backend.key, "calls"]), backend.calls_per_minute)] = 1
        if limit := backend.tokens_per_minute:
            self._tokens = Quota(json.dumps(["backend", backend.key, "tokens"]), limit)
            usage = call.with_claim(copies=1).estimate(_ASSUMED_OUTPUT)
            output = min(usage.completion_tokens, _MOST_OUTPUT * call.choices * call.prompts)
            # A call that is larger than the limit runs alone, and not never.
            self._hold.amounts[self._tokens] = min(usage.prompt_tokens + output, limit)

    async def reserve(self) -> bool:
        try:
            granted = await self._store.reserve(self._hold)
        except BaseException:
            self.free()
            raise
        if granted:
            self._held.add(self)
            self._timer = asyncio.get_running_loop().call_later(WINDOW_SECONDS, self.free)
        else:
            self.free()
        return granted

    def used(self, usage: Usage) -> None:
        """Replaces the estimate, for what is left of the minute."""
        if self._tokens is not None and self in self._held:
            self._correction = asyncio.create_task(self._correct(usage.prompt_tokens + usage.completion_tokens))

    def free(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._correction is not None:
            self._correction.cancel()
        self._held.discard(self)
        self._store.settle(self._hold, {})

    async def _correct(self, tokens: int) -> None:
        old = self._hold
        new = Hold({Quota(q.key, _NEVER_REACHED): tokens if q is self._tokens else n for q, n in old.amounts.items()})
        try:
            if await self._store.reserve(new):
                self._hold, new = new, old
        except GatewayError:
            pass  # The store is down, so the estimate stays.
        finally:
            self._store.settle(new, {})
