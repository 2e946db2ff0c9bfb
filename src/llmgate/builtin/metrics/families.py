"""Every metric's name and labels, and Prometheus's text format for them."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Literal

from msgspec import Struct

Labels = tuple[str, ...]
Rows = dict[Labels, list[float]]
"""A metric's series. A row has one value, or for a histogram a count for each bucket, one for the rest, and the sum."""

OTHER = "other"
SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
TOKEN_SECONDS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)
_NAMES = ("model", "backend", "caller", "team")
"""The labels whose values grow with the pool and its users."""


class Family(Struct, frozen=True):
    about: str
    labels: Labels = ()
    buckets: tuple[float, ...] = ()
    across_workers: Literal["sum", "max", "limit"] = "sum"
    """A limit is the whole of it in workers that share their state, and otherwise one worker's part."""


COUNTERS = {
    "calls": Family("Calls that have ended.", ("route", "model", "caller", "status")),
    "outcomes": Family("Calls that have ended, by how.", ("model", "outcome")),
    "attempts": Family("Attempts that have ended, by how.", ("backend", "outcome")),
    "retries": Family("Attempts that failed, by the failure's class.", ("backend", "failure")),
    "waits": Family("Waits in the queue, by what they were for.", ("model", "reason")),
    "waits_in_vain": Family("Waits that ended with no slot, by why.", ("model", "cause")),
    "votes": Family("Votes, by how they came out.", ("result",)),
    "vote_dissents": Family("Ballots that lost a vote.", ("backend",)),
    "prompt_tokens": Family("Prompt tokens, cached ones included.", ("model", "backend")),
    "cached_tokens": Family("Prompt tokens that came from a cache.", ("model", "backend")),
    "completion_tokens": Family("Tokens generated.", ("model", "backend")),
    "estimated_prompt_tokens": Family("Those prompt tokens that no server counted.", ("model", "backend")),
    "estimated_completion_tokens": Family("Those generated tokens that no server counted.", ("model", "backend")),
    "team_prompt_tokens": Family("A team's prompt tokens, cached ones included.", ("team", "model")),
    "team_completion_tokens": Family("Tokens generated for a team.", ("team", "model")),
    "cost": Family("What calls cost, in units of the currency.", ("team", "model", "currency")),
}
HISTOGRAMS = {
    "queue_wait_seconds": Family("Time in the queue.", ("model",), SECONDS),
    "first_token_seconds": Family("From a call's arrival to the first event of its answer.", ("model",), SECONDS),
    "call_seconds": Family("From a call's arrival to its end.", ("model",), SECONDS),
    "backend_first_token_seconds": Family("From sending to a stream's first event.", ("model", "backend"), SECONDS),
    "backend_seconds": Family("From sending to the end of the answer.", ("model", "backend"), SECONDS),
    "time_between_tokens_seconds": Family("A stream's mean time for a token.", ("model", "backend"), TOKEN_SECONDS),
}
GAUGES = {
    "slots": Family("A backend's slots, where it has a limit.", ("backend",), across_workers="limit"),
    "slots_in_use": Family("Slots that this gateway's calls hold.", ("backend",)),
    "model_slots": Family("The slots that a model can use.", ("model", "backend"), across_workers="limit"),
    "model_slots_in_use": Family("Those of a model's slots that calls hold.", ("model", "backend")),
    "model_loaded": Family("1 if a model is loaded on demand now.", ("model", "backend"), across_workers="max"),
    "model_backends": Family("The live backends that have a model.", ("model",), across_workers="max"),
    "backend_state": Family("1 for a backend's state.", ("backend", "state"), across_workers="max"),
    "kv_tokens": Family("The size of a rank's KV memory.", ("backend", "rank"), across_workers="max"),
    "kv_tokens_in_use": Family("What running calls hold.", ("backend", "rank"), across_workers="max"),
    "queue_calls": Family("Calls that are waiting for a slot."),
    "model_queue_calls": Family("Calls that are waiting for a model.", ("model", "background")),
    "caller_queue_calls": Family("A caller's waiting calls, apart from background work.", ("model", "caller")),
    "workers": Family("The worker processes that these metrics cover."),
}
FAMILIES = COUNTERS | HISTOGRAMS | GAUGES


class Series(Rows):
    """Makes each row at its first use. Once there are `most`, new ones share a row whose names are all `other`."""

    def __init__(self, family: Family, most: int) -> None:
        self._family, self._most = family, most

    def __missing__(self, labels: Labels) -> list[float]:
        family = self._family
        if len(self) >= self._most:
            pairs = zip(family.labels, labels, strict=True)
            labels = tuple(OTHER if name in _NAMES else value for name, value in pairs)
        return self.setdefault(labels, [0] * (len(family.buckets) + 2 if family.buckets else 1))


def exposition(metrics: Mapping[str, Rows]) -> bytes:
    from prometheus_client import generate_latest

    return generate_latest(SimpleNamespace(collect=lambda: _collect(metrics)))


def _collect(metrics: Mapping[str, Rows]) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

    for name, rows in metrics.items():
        family = FAMILIES[name]
        if family.buckets:
            histogram = HistogramMetricFamily(f"llmgate_{name}", family.about, labels=family.labels)
            bounds = [*map(str, map(float, family.buckets)), "+Inf"]
            for labels, (*counts, total) in rows.items():
                histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
            yield histogram
        else:
            kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
            metric = kind(f"llmgate_{name}", family.about, labels=family.labels)
            for labels, (value,) in rows.items():
                metric.add_metric(labels, value)
            yield metric
