"""Caps each caller's calls and tokens."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from cachetools import LRUCache
from msgspec import Struct, field
from msgspec.structs import replace

from llmgate import (
    BackendError,
    Call,
    Caller,
    CallNext,
    Count,
    Gateway,
    GatewayError,
    Hold,
    Once,
    Quota,
    Reply,
    Replying,
    Retry,
    Stage,
    checked,
    hookimpl,
    matches,
    matching,
)
from llmgate.builtin.limits.caps import SECONDS, CallerCaps, Cap, Caps, TeamCaps, covers, merged
from llmgate.builtin.limits.replies import allowance, quota_headers, refusal

_NEVER_REACHED = 10**14
_MOST_CACHED_CALLERS = 10_000


class _Holds(Struct):
    """What one call holds: for the model that it asked for, and later for each that it fell back to."""

    model: str
    caps: dict[Quota, Cap]
    first: Hold
    later: list[Hold] = []
    once: Once[None] = field(default_factory=Once)


class RateLimits:
    """Limits each caller's calls at once, calls a minute, and tokens a minute and a day."""

    stage = Stage.GUARD

    @checked
    def __init__(
        self,
        calls_at_once: Count | None = None,
        calls_per_minute: Count | None = None,
        tokens_per_minute: Count | None = None,
        tokens_per_day: Count | None = None,
        models: Mapping[str, Caps] | None = None,
        callers: Mapping[str, CallerCaps] | None = None,
        assumed_output: Count = 256,
        teams: Mapping[str, TeamCaps] | None = None,
    ) -> None:
        self._usual = Caps(calls_at_once, calls_per_minute, tokens_per_minute, tokens_per_day)
        self._models, self._callers, self._teams = models or {}, callers or {}, teams or {}
        self._limits_anyone = bool(self._usual != Caps() or models or callers or teams)
        self._assumed_output = assumed_output
        self._quotas: LRUCache[object, dict[Quota, Cap]] = LRUCache(_MOST_CACHED_CALLERS)
        self._name = ""
        self._shared_key = f"limits/{id(self)}"

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        caps = self._caps(call) if self._limits_anyone or call.caller.limits else None
        return self._counted(call, call_next, caps) if caps and call.route.loads_model else call_next(call)

    @asynccontextmanager
    async def _counted(self, call: Call, call_next: CallNext, caps: dict[Quota, Cap]) -> AsyncIterator[Reply]:
        rates, (hold, held) = call.gateway.stores.rates, self._hold(call, caps)
        of_tokens = {quota: cap for quota, cap in held.items() if cap.unit == "tokens"}
        holds = call.shared[self._shared_key] = _Holds(call.model, caps, hold)
        refunds: dict[Quota, int] = {}
        try:
            if not await rates.reserve(hold):
                raise refusal(hold, held)
            async with call_next(call.with_metering() if of_tokens else call) as reply:
                yield reply.with_headers(quota_headers(hold, held))
        except BackendError as error:
            error.headers |= quota_headers(hold, held)
            raise
        except GatewayError as error:
            if call.claim.task and error.retry & Retry.WAIT and not call.record.attempts:
                refunds = dict.fromkeys(held, 0)  # A task that must wait is counted when it comes again.
            raise
        finally:
            rates.settle(hold, refunds or {quota: _spent(call, cap) for quota, cap in of_tokens.items()})
            for later in holds.later:  # The first hold has charged their tokens.
                rates.settle(later, {quota: 0 for quota in later.amounts if caps[quota].unit == "tokens"})

    @hookimpl
    def attempt(self, call: Call, call_next: CallNext) -> Replying:
        holds: _Holds | None = call.shared.get(self._shared_key)
        return self._fallen_back(call, call_next, holds) if holds and call.model != holds.model else call_next(call)

    @asynccontextmanager
    async def _fallen_back(self, call: Call, call_next: CallNext, holds: _Holds) -> AsyncIterator[Reply]:
        """Another model than the one that was admitted must pass its own caps, once for the whole call."""

        async def reserve() -> None:
            rates, (hold, held) = call.gateway.stores.rates, self._hold(call, holds.caps)
            passed = {quota for earlier in (holds.first, *holds.later) for quota in earlier.amounts}
            hold.amounts = {quota: amount for quota, amount in hold.amounts.items() if amount and quota not in passed}
            holds.later.append(hold)
            if hold.amounts and not await rates.reserve(hold):
                rates.settle(holds.later.pop(), {})
                raise refusal(hold, held)

        await holds.once(call.model, reserve)
        async with call_next(call) as reply:
            yield reply

    @hookimpl
    async def account(self, call: Call) -> dict[str, list[dict[str, Any]]]:
        rates, caps = call.gateway.stores.rates, self._caps(call)
        hold = Hold(dict.fromkeys(caps, _NEVER_REACHED))  # A hold that is refused reads the counts, and changes none.
        try:
            if caps:
                await rates.reserve(hold)
        finally:
            rates.settle(hold, dict.fromkeys(caps, 0))
        return {"allowances": [allowance(cap, *hold.counts[quota]) for quota, cap in caps.items()]}

    @hookimpl
    async def check(self, gateway: Gateway) -> list[str]:
        known = await gateway.callers() if (self._callers or self._teams) and gateway.lists_every_caller else []
        names = {"key": {caller.name for caller in known}, "key's team": {caller.team or "" for caller in known}}
        return [
            f"no {what} is named {glob!r}."
            for what, entries in (("key", self._callers), ("key's team", self._teams))
            for glob in entries
            if known and not matches(glob, *names[what])
        ]

    def _caps(self, call: Call) -> dict[Quota, Cap]:
        caller = call.caller
        if (caps := self._quotas.get(key := (caller.name, caller.team, *caller.limits.items()))) is None:
            # The plugin may be listed twice, and each counts for itself.
            self._name = self._name or next((p.name for p in call.gateway.plugins if p.instance is self), "limits")
            caps = self._quotas[key] = {
                self._quota(caller, cap): cap for cap in (*self._own(caller), *self._team(caller))
            }
        return caps

    def _own(self, caller: Caller) -> list[Cap]:
        """What the authenticator gives replaces a default. If the caller is listed here too, the tighter holds."""
        own = next(matching(self._callers, caller.name), None) or CallerCaps()
        given = Caps(**{name: min(limit, getattr(own, name) or limit) for name, limit in caller.limits.items()})
        usual = () if own.unlimited else ({None: self._usual}, self._models)
        return merged(*usual, {None: own}, own.models, {None: given})

    def _team(self, caller: Caller) -> list[Cap]:
        team = None if caller.team is None else next(matching(self._teams, caller.team), None)
        return [replace(cap, team=caller.team) for cap in merged({None: team}, team.models)] if team else []

    def _quota(self, caller: Caller, cap: Cap) -> Quota:
        who = caller.name if cap.team is None else {"team": cap.team}
        return Quota(json.dumps([self._name, who, cap.pattern, cap.option]), cap.limit, SECONDS[cap.option])

    def _hold(self, call: Call, caps: Mapping[Quota, Cap]) -> tuple[Hold, dict[Quota, Cap]]:
        amounts, held = {}, {}
        for quota, cap in caps.items():
            covered = cap.pattern is None or covers(cap.pattern, call.model, call.gateway.pool)
            if covered and cap.unit == "tokens":
                estimate = call.estimate(self._assumed_output)
                # An estimate is no ground to refuse a call for ever: it runs alone, in an empty window.
                amount = max(min(estimate.prompt_tokens + estimate.completion_tokens, quota.limit), 1)
            elif cap.unit == "tokens":
                # It cannot refuse this call, but is charged if the call falls back to one of its models.
                quota, amount = Quota(quota.key, _NEVER_REACHED, quota.seconds), 0
            elif covered:
                amount = 1
            else:
                continue
            amounts[quota], held[quota] = amount, cap
        return Hold(amounts), held


def _spent(call: Call, cap: Cap) -> int:
    return sum(
        attempt.usage.prompt_tokens + attempt.usage.completion_tokens
        for attempt in call.record.attempts
        if cap.pattern is None or covers(cap.pattern, attempt.model, call.gateway.pool, attempt.backend)
    )
