"""Sends a conversation back to the backend that holds its prompt cache."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest as digest

from llmgate import Backend, Call, CallNext, HintStore, Prefixes, Record, Replying, checked, hookimpl, without_overflow
from llmgate.builtin.affinity.cache import CacheModel
from llmgate.builtin.affinity.prompt import fingerprint, thinned
from llmgate.builtin.affinity.salt import salted

SESSION_HEADERS = ("x-session-id", "x-session-affinity", "session_id", "session-id", "x-claude-code-session-id")

# In the hint store, this name's stamp counts the calls that have gone on from a prefix.
_BRANCHES = ""
_BRANCHES_OF_A_SHARED_PREFIX = 2
_WORTH_A_WAIT = 0.4
_SESSION_SECONDS = 0.25
"""What a session's last backend saves, where the scheduler itself predicts what is cached."""


class _Match(NamedTuple):
    depth: int
    """How many of the prompt's keys the backend has seen."""
    age: float


class _Routing(Struct):
    """One call's prompt, and what was expected of each backend that it was sent to."""

    model: str
    prefixes: Prefixes
    session: int | None
    _prompt: Prefixes | None = None
    matches: dict[str, _Match] | None = None
    expected: dict[str, tuple[CacheModel, _Match | None]] = {}

    @property
    def prompt(self) -> Prefixes:
        """As the hint store knows it."""
        self._prompt = self._prompt or thinned(self.prefixes)
        return self._prompt


class Affinity:
    """Ranks first the backend that has seen the most of a prompt, and says how long a wait for it is worth."""

    @checked
    def __init__(
        self,
        session_headers: Sequence[str] = SESSION_HEADERS,
        prefill_rate: Annotated[float, Meta(gt=0)] = 1000,
        scope: Literal["caller", "team", "everyone"] = "caller",
    ) -> None:
        self._scope = scope
        self._session_headers = frozenset(name.lower() for name in session_headers)
        self._prefill_rate = prefill_rate
        self._caches: dict[Backend, CacheModel] = {}

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        claim, by_tokens = call.claim, any(backend.token_scheduled for backend in backends)
        if (len(backends) == 1 and not by_tokens) or not call.route.operation.has_prompt:
            return backends
        hints, routing = call.gateway.stores.hints, self._routing(call)
        claim.prefixes = routing.prefixes
        if len(backends) == 1 or claim.started:  # The later parts of a call are meant to spread.
            return backends
        stamps = None if routing.session is None else hints.get(routing.session)
        home = max(stamps, key=stamps.__getitem__) if stamps else None
        if (
            by_tokens
            and claim.slots
            and not claim.keep_order
            and all(b.token_scheduled for b in without_overflow(backends))
        ):
            if home is not None:
                claim.savings[home] = claim.savings.get(home, 0) + _SESSION_SECONDS
                claim.reasons[home] = "has the session"
            return backends
        prompt = routing.prompt
        routing.matches = matches = self._matches(hints, prompt, backends)
        if home is not None:
            there = [backend for backend in backends if backend.name == home]
            known = max(prompt.preamble, matches[home].depth if home in matches else 0)
            # A key that many conversations share says less than the prompt itself does.
            if there and all(match.depth <= known for match in matches.values()):
                return self._favour(call, backends, there, {home: sum(prompt.sizes[-1:])}, "has the session")
        if not matches:
            return backends  # A new conversation: it goes where there is room.
        deepest = max(matches.values()).depth
        warm = [b for b in backends if b.name in matches and matches[b.name].depth == deepest]
        branches = (hints.get(prompt.keys[deepest - 1]) or {}).get(_BRANCHES, 0)
        held = [backend for backend in warm if self._cache(backend).chance(matches[backend.name].age) > _WORTH_A_WAIT]
        if branches >= _BRANCHES_OF_A_SHARED_PREFIX or not held:
            # Not worth a wait, but worth the call if it is no busier.
            idle = [backend for backend in warm if backend.in_flight <= backends[0].in_flight]
            return self._favour(call, backends, idle, {}, "may hold the start of the prompt")
        sizes = {name: prompt.sizes[match.depth - 1] for name, match in matches.items()}
        return self._favour(call, backends, held, sizes, "holds the conversation")

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        if call.claim.slots and call.route.operation.has_prompt and (backends := len(call.gateway.pool)) > 1:
            if len(self._caches) > backends:
                self._caches = {kept: model for kept, model in self._caches.items() if kept in call.gateway.pool}
            self._remember(call, backend)
        if (field := backend.server_kind.salt_field) and (owner := self._owner(call)) is not False:
            call = salted(call, field, owner)
        return call_next(call)

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        routing: _Routing | None = call.shared.get("affinity")
        if routing is None:
            return
        for attempt in record.attempts:
            if attempt.outcome == "ok" and attempt.backend in routing.expected:
                cache, match = routing.expected.pop(attempt.backend)
                if match is not None and match.depth > routing.prompt.preamble:
                    sizes, preamble = routing.prompt.sizes, routing.prompt.preamble
                    shared = sizes[preamble - 1] if preamble else 0
                    cache.learn_hit(attempt, match.age, sizes[match.depth - 1] / sizes[-1], shared / sizes[-1])
                cache.learn_rate(attempt, record.stream)

    @hookimpl
    def status(self) -> dict[str, Any]:
        return {
            backend.name: {
                "prefill_tokens_a_second": round(cache.prefill_rate),
                "hit_rate_by_age_in_bytes": {
                    1 << bits: round(rate, 2) for bits, rate in sorted(cache.hit_rates.items())
                },
            }
            for backend, cache in self._caches.items()
        }

    def _favour(
        self, call: Call, backends: list[Backend], best: list[Backend], sizes: dict[str, int], reason: str
    ) -> list[Backend]:
        # A backend with no slot limit never makes a call wait, so nothing else would stop it from filling up.
        crowded = 2 * min([backend.in_flight for backend in backends]) + 8
        best = [backend for backend in best if backend.slots or backend.on_demand or backend.in_flight <= crowded]
        if not best:
            return backends
        claim, cache = call.claim, self._cache(best[0])
        for name, size in sizes.items():
            claim.savings[name] = claim.savings.get(name, 0) + cache.seconds(size)
        for backend in best:
            claim.reasons[backend.name] = reason
        return best + [backend for backend in backends if backend not in best]

    def _matches(self, hints: HintStore, prompt: Prefixes, backends: Sequence[Backend]) -> dict[str, _Match]:
        """How much of the prompt each backend has seen. Nothing, if none has seen more than the preamble."""
        matches: dict[str, _Match] = {}
        unmatched: dict[str, Backend] = {}
        for depth in range(len(prompt.keys), 0, -1):
            if depth <= prompt.preamble and not matches:
                break
            if stamps := hints.get(prompt.keys[depth - 1]):
                unmatched = unmatched or {backend.name: backend for backend in backends}
                for name in unmatched.keys() & stamps.keys():
                    if (age := self._cache(unmatched[name]).age(stamps[name])) is not None:
                        matches[name] = _Match(depth, age)
                        del unmatched[name]
                if not unmatched:
                    break
        return matches

    def _remember(self, call: Call, backend: Backend) -> None:
        hints, routing = call.gateway.stores.hints, self._routing(call)
        if routing.session is not None:
            hints.put([routing.session], backend.name, time.time())
        if backend.token_scheduled and routing.matches is None:
            return
        prompt, cache = routing.prompt, self._cache(backend)
        matches = self._matches(hints, prompt, [backend]) if routing.matches is None else routing.matches
        match = matches.get(backend.name)
        deepest = max(matches.values()).depth if matches else 0
        if deepest and not routing.expected:
            fork = prompt.keys[deepest - 1]
            hints.put([fork], _BRANCHES, (hints.get(fork) or {}).get(_BRANCHES, 0) + 1)
        routing.expected[backend.name] = cache, match
        if prompt.keys:
            cache.stamp(hints, prompt.keys, prompt.sizes[-1], shared=call.gateway.shares_state)

    def _routing(self, call: Call) -> _Routing:
        routing: _Routing | None = call.shared.get("affinity")
        # Ballots and parts differ from their call only in fields that are no part of the prompt.
        if routing is None or routing.model != call.model:
            # A server keeps apart the prompts that have different salts.
            scope = ascii((self._owner(call), str(call.get("cache_salt", ""))[:256]))
            routing = call.shared["affinity"] = _Routing(call.model, fingerprint(call, scope), self._session(call))
        return routing

    def _owner(self, call: Call) -> object:
        """Whose prompts the call may match. False is everyone's."""
        if self._scope == "team" and call.caller.team is not None:
            return ("team", call.caller.team)
        return self._scope != "everyone" and call.caller.name

    def _session(self, call: Call) -> int | None:
        given = call.body.view("prompt_cache_key")
        if given is not None and bytes(given[:5]) != b"null":
            session = bytes(given)
        elif names := self._session_headers.intersection(call.headers):
            session = call.headers[min(names)].encode("latin-1")
        else:
            return None
        return digest(session, digest(f"{call.caller.name}\0{call.model}".encode()))

    def _cache(self, backend: Backend) -> CacheModel:
        cache = self._caches.get(backend)
        if cache is None:
            cache = self._caches[backend] = CacheModel(backend.name, self._prefill_rate)
        if cache.evictions != backend.evictions:
            cache.forget(backend.evictions)
        return cache
