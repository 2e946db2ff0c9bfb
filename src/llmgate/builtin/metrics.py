"""Prometheus metrics at /metrics.

They are counted in plain dicts, and the client library only writes them out. Counting with its own locked objects
costs a request 6% more CPU (see docs/benchmarks.md).
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import Call, Count, Endpoint, Gateway, Record, State, checked, hookimpl

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OTHER = "other"

_COUNTERS = {
    "calls": ("Calls that have ended.", ("route", "model", "caller", "status")),
    "retries": ("Attempts that failed, by the failure's class.", ("backend", "failure")),
    "waits": ("Attempts that waited in the queue, by what they waited for.", ("model", "reason")),
    "votes": ("Votes, by how they came out.", ("result",)),
    "vote_dissents": ("Ballots that lost a vote.", ("backend",)),
    "prompt_tokens": ("Prompt tokens, cached ones included.", ("model", "backend")),
    "cached_tokens": ("Prompt tokens that came from a cache.", ("model", "backend")),
    "completion_tokens": ("Tokens generated.", ("model", "backend")),
    "estimated_prompt_tokens": ("Those prompt tokens that no server counted.", ("model", "backend")),
    "estimated_completion_tokens": ("Those generated tokens that no server counted.", ("model", "backend")),
}
_HISTOGRAMS = {
    "queue_wait_seconds": "Time in the queue.",
    "first_token_seconds": "From a call's arrival to the first event of its answer.",
    "call_seconds": "From a call's arrival to its end.",
}


class Metrics:
    """Counts calls, tokens and times, for Prometheus."""

    @checked
    def __init__(self, most_labels: Count = 200) -> None:
        self._most_labels = most_labels
        self._labels: defaultdict[str, set[str]] = defaultdict(set)
        self._counts: dict[str, dict[tuple[Any, ...], int]] = {name: defaultdict(int) for name in _COUNTERS}
        # For each model and histogram: a count for each bucket, one for the rest, and the sum.
        self._times: dict[str, list[list[float]]] = defaultdict(lambda: [[0] * (len(BUCKETS) + 2) for _ in _HISTOGRAMS])

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        counts, label = self._counts, self._label
        # A name that no backend was found for may be anything that a client made up.
        routed = record.attempts or record.waited_in_vain
        model = label("model", record.model) if routed else OTHER
        counts["calls"][call.route.name, model, label("caller", record.caller or ""), record.status] += 1
        for attempt in record.attempts:
            key, usage = (model, backend := label("backend", attempt.backend)), attempt.usage
            counts["prompt_tokens"][key] += usage.prompt_tokens
            counts["cached_tokens"][key] += usage.cached_tokens
            counts["completion_tokens"][key] += usage.completion_tokens
            if usage.estimated:
                counts["estimated_prompt_tokens"][key] += usage.prompt_tokens
                counts["estimated_completion_tokens"][key] += usage.completion_tokens
            if attempt.waited_for:
                counts["waits"][model, attempt.waited_for] += 1
            if attempt.failure:
                counts["retries"][backend, attempt.failure] += 1
        if routed:
            waits, firsts, totals = self._times[model]
            for row, seconds in ((waits, record.waited), (firsts, record.first_event), (totals, record.duration)):
                if seconds is not None:
                    row[bisect_left(BUCKETS, seconds)] += 1
                    row[-1] += seconds
        match record.notes.get("vote"):
            case {"asked": int(asked), "agreed": int(agreed), "dissenters": list(dissenters)}:
                counts["votes"]["split" if 2 * agreed <= asked else "majority" if dissenters else "agreed",] += 1
                for name in dissenters:
                    counts["vote_dissents"][label("backend", str(name or "")),] += 1

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(Route("/metrics", self._serve), "viewers")]

    def _label(self, kind: str, value: str) -> str:
        if value not in (known := self._labels[kind]):
            if len(known) >= self._most_labels:
                return OTHER
            known.add(value)
        return value

    async def _serve(self, request: Request) -> Response:
        from prometheus_client import generate_latest

        text = generate_latest(SimpleNamespace(collect=lambda: self._families(request.app)))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    def _families(self, gateway: Gateway) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for name, (about, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"llmgate_{name}", about, labels=labels)
            for values, count in self._counts[name].items():
                counter.add_metric([str(value) for value in values], count)
            yield counter
        for index, (name, about) in enumerate(_HISTOGRAMS.items()):
            histogram = HistogramMetricFamily(f"llmgate_{name}", about, labels=["model"])
            for model, rows in self._times.items():
                *counts, total = rows[index]
                bounds = [*map(str, map(float, BUCKETS)), "+Inf"]
                histogram.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), total)
            yield histogram
        slots = GaugeMetricFamily("llmgate_slots", "A backend's slots, where it has a limit.", labels=["backend"])
        in_use = GaugeMetricFamily("llmgate_slots_in_use", "Slots that this gateway's calls hold.", labels=["backend"])
        states = GaugeMetricFamily("llmgate_backend_state", "1 for a backend's state.", labels=["backend", "state"])
        memory = GaugeMetricFamily("llmgate_kv_tokens", "The size of a rank's KV memory.", labels=["backend", "rank"])
        held = GaugeMetricFamily("llmgate_kv_tokens_in_use", "What running calls hold.", labels=["backend", "rank"])
        for backend in gateway.pool:
            for rank, load in enumerate(backend.loads):
                if load.kv_tokens:
                    memory.add_metric([backend.name, str(rank)], load.kv_tokens)
                    held.add_metric([backend.name, str(rank)], load.tokens_in_use)
            if backend.slots:
                slots.add_metric([backend.name], backend.slots)
            in_use.add_metric([backend.name], backend.in_flight)
            for state in State:
                states.add_metric([backend.name, state], backend.state is state)
        yield from (slots, in_use, states, memory, held)
        yield GaugeMetricFamily("llmgate_queue_calls", "Calls that are waiting for a slot.", len(gateway.waiting))
