"""Prometheus metrics at /metrics."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import Call, Count, Endpoint, Gateway, Record, State, checked, hookimpl

if TYPE_CHECKING:
    from prometheus_client import Metric

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OTHER = "other"
_BATCH = 64

_COUNTERS = {
    "calls": ("Calls that have ended.", ("route", "model", "caller", "status")),
    "retries": ("Attempts that failed, by the failure's class.", ("backend", "failure")),
    "votes": ("Votes, by how they came out.", ("result",)),
    "vote_dissents": ("Ballots that lost a vote.", ("backend",)),
}
_TOKENS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "cached_tokens": "Prompt tokens that came from a cache.",
    "completion_tokens": "Tokens generated.",
}
_HISTOGRAMS = {
    "queue_wait_seconds": "Time in the queue.",
    "first_token_seconds": "From a call's arrival to the first event of its answer.",
    "call_seconds": "From a call's arrival to its end.",
}


class Metrics:
    """Counts in plain dicts, since the client library's locks would cost as much as routing does."""

    @checked
    def __init__(self, most_labels: Count = 200) -> None:
        self._most_labels = most_labels
        self._uncounted: list[tuple[Record, str]] = []
        self._labels: defaultdict[str, set[str]] = defaultdict(set)
        self._counts: dict[str, dict[tuple[Any, ...], int]] = {name: defaultdict(int) for name in _COUNTERS}
        self._tokens: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0] * len(_TOKENS))
        # For each model and histogram: a count for each bucket, one for the rest, and the sum.
        self._times: defaultdict[str, list[list[float]]] = defaultdict(
            lambda: [[0] * (len(BUCKETS) + 2) for _ in _HISTOGRAMS]
        )

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        # Counting many in a row takes a fraction of the time, since the code stays in the processor's caches.
        self._uncounted.append((record, call.route.name))
        if len(self._uncounted) >= _BATCH:
            self._catch_up()

    def _catch_up(self) -> None:
        uncounted, self._uncounted = self._uncounted, []
        for record, route in uncounted:
            self._count(record, route)

    def _count(self, record: Record, route: str) -> None:
        counts, label = self._counts, self._label
        # A name that reached no backend may be anything that a client made up.
        model = label("model", record.model) if record.attempts else OTHER
        counts["calls"][route, model, label("caller", record.caller or ""), record.status] += 1
        for attempt in record.attempts:
            backend, usage = label("backend", attempt.backend), attempt.usage
            tokens = self._tokens[model, backend]
            tokens[0] += usage.prompt_tokens
            tokens[1] += usage.cached_tokens
            tokens[2] += usage.completion_tokens
            if attempt.failure:
                counts["retries"][backend, attempt.failure] += 1
        if record.attempts:
            waits, firsts, totals = self._times[model]
            for row, seconds in ((waits, record.waited), (firsts, record.first_event), (totals, record.duration)):
                if seconds is not None:
                    row[bisect_left(BUCKETS, seconds)] += 1
                    row[-1] += seconds
        if vote := record.notes.get("vote"):
            result = "split" if 2 * vote["agreed"] <= vote["asked"] else "majority" if vote["dissenters"] else "agreed"
            counts["votes"][result,] += 1
            for name in vote["dissenters"]:
                counts["vote_dissents"][label("backend", name or ""),] += 1

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(Route("/metrics", self._serve), "admins")]

    def _label(self, kind: str, value: str) -> str:
        known = self._labels[kind]
        if value not in known:
            if len(known) >= self._most_labels:
                return OTHER
            known.add(value)
        return value

    async def _serve(self, request: Request) -> Response:
        from prometheus_client import generate_latest

        self._catch_up()
        families = [*self._families(), *_gauges(request.app, await request.app.status())]
        collector: Any = type("Collected", (), {"collect": lambda _: families})()
        return Response(generate_latest(collector), media_type="text/plain; version=0.0.4; charset=utf-8")

    def _families(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

        for name, (about, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"llmgate_{name}", about, labels=labels)
            for values, count in self._counts[name].items():
                counter.add_metric([str(value) for value in values], count)
            yield counter
        for index, (name, about) in enumerate(_TOKENS.items()):
            counter = CounterMetricFamily(f"llmgate_{name}", about, labels=["model", "backend"])
            for values, tokens in self._tokens.items():
                counter.add_metric(values, tokens[index])
            yield counter
        for index, (name, about) in enumerate(_HISTOGRAMS.items()):
            histogram = HistogramMetricFamily(f"llmgate_{name}", about, labels=["model"])
            for model, rows in self._times.items():
                *counts, total = rows[index]
                bounds = [*map(str, map(float, BUCKETS)), "+Inf"]
                histogram.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), total)
            yield histogram


def _gauges(gateway: Gateway, status: dict[str, Any]) -> Iterator[Metric]:
    from prometheus_client.core import GaugeMetricFamily as Gauge

    slots = Gauge("llmgate_slots", "A backend's slots, where it has a limit.", labels=["backend"])
    in_use = Gauge("llmgate_slots_in_use", "Slots that this gateway's calls hold.", labels=["backend"])
    states = Gauge("llmgate_backend_state", "1 for the state that a backend is in.", labels=["backend", "state"])
    for backend in gateway.pool:
        if backend.slots:
            slots.add_metric([backend.name], backend.slots)
        in_use.add_metric([backend.name], backend.in_flight)
        for state in State:
            states.add_metric([backend.name, state], backend.state is state)
    yield from (slots, in_use, states)
    yield Gauge("llmgate_queue_calls", "Calls that are waiting for a slot.", status.get("slots", {}).get("waiting", 0))
