"""Finds the backends that are far slower than the others with the same model."""

import math
from collections import deque
from collections.abc import Sequence
from time import monotonic

from llmgate import Attempt, Backend

_SAMPLES, _FEWEST_SAMPLES = 5, 2
_FORGET_SECONDS = 600
_PROMPT_TOKENS_FOR_ONE_MADE = 20
_SHORTEST_CALL = 0.05
_LEAST_SLOWDOWN = 3
"""Smaller differences may come from the calls, and not from the servers."""


class Speeds:
    """A backend is judged by the best of its last few calls, since a call can be slow for many other reasons."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[str, deque[tuple[float, float]]]] = {}
        """By model and backend, each call's seconds for a token and seconds in all."""
        self._heard: dict[tuple[str, str], float] = {}
        self._slow: dict[str, dict[str, float]] = {}

    def slowdowns(self, model: str) -> dict[str, float] | None:
        """How many times slower than the fastest each slow backend is. One that has long been unused is tried again."""
        if slow := self._slow.get(model):
            for name in [name for name in slow if monotonic() - self._heard[model, name] > _FORGET_SECONDS]:
                del slow[name], self._samples[model][name], self._heard[model, name]
        return slow

    def learn(self, attempt: Attempt) -> None:
        usage, model, name = attempt.usage, attempt.model, attempt.backend
        tokens = usage.completion_tokens + (usage.prompt_tokens - usage.cached_tokens) / _PROMPT_TOKENS_FOR_ONE_MADE
        if attempt.outcome != "ok" or tokens < 1:
            return
        known = self._samples.get(model) or self._samples.setdefault(model, {})
        samples = known.get(name) or known.setdefault(name, deque(maxlen=_SAMPLES))
        samples.append((attempt.duration / tokens, attempt.duration))
        self._heard[model, name] = monotonic()
        if attempt.duration >= _SHORTEST_CALL or self._slow.get(model):
            best = {name: min(samples) for name, samples in known.items() if len(samples) >= _FEWEST_SAMPLES}
            fastest = max(min((pace for pace, _ in best.values()), default=math.inf), 1e-9)
            self._slow[model] = {
                name: pace / fastest
                for name, (pace, seconds) in best.items()
                if pace >= _LEAST_SLOWDOWN * fastest and seconds >= _SHORTEST_CALL
            }

    def keep_only(self, backends: Sequence[Backend]) -> None:
        names = {backend.name for backend in backends}
        for model, name in [key for key in self._heard if key[1] not in names]:
            del self._heard[model, name], self._samples[model][name]
            self._slow.get(model, {}).pop(name, None)
