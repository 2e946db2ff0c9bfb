"""Prometheus metrics at /metrics."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import Call, Count, Endpoint, Gateway, Record, State, checked, hookimpl

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OTHER = "other"


class Metrics:
    """Counts calls, tokens and times, for Prometheus."""

    @checked
    def __init__(self, most_labels: Count = 200) -> None:
        self._most_labels = most_labels
        self._labels: defaultdict[str, set[str]] = defaultdict(set)
        self._registry = CollectorRegistry()
        counter = functools.partial(Counter, namespace="llmgate", registry=self._registry)
        histogram = functools.partial(Histogram, namespace="llmgate", registry=self._registry, buckets=BUCKETS)
        self._calls = counter("calls", "Calls that have ended.", ("route", "model", "caller", "status"))
        self._retries = counter("retries", "Attempts that failed, by the failure's class.", ("backend", "failure"))
        self._votes = counter("votes", "Votes, by how they came out.", ("result",))
        self._dissents = counter("vote_dissents", "Ballots that lost a vote.", ("backend",))
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.", ("model", "backend"))
        self._cached = counter("cached_tokens", "Prompt tokens that came from a cache.", ("model", "backend"))
        self._completion = counter("completion_tokens", "Tokens generated.", ("model", "backend"))
        self._waits = histogram("queue_wait_seconds", "Time in the queue.", ("model",))
        self._firsts = histogram("first_token_seconds", "From a call's arrival to its answer's start.", ("model",))
        self._totals = histogram("call_seconds", "From a call's arrival to its end.", ("model",))
        self._series = functools.cache(lambda metric, *labels: metric.labels(*labels))

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        series, label = self._series, self._label
        # A name that reached no backend may be anything that a client made up.
        model = label("model", record.model) if record.attempts else OTHER
        series(self._calls, call.route.name, model, label("caller", record.caller or ""), record.status).inc()
        for attempt in record.attempts:
            backend, usage = label("backend", attempt.backend), attempt.usage
            series(self._prompt, model, backend).inc(usage.prompt_tokens)
            series(self._cached, model, backend).inc(usage.cached_tokens)
            series(self._completion, model, backend).inc(usage.completion_tokens)
            if attempt.failure:
                series(self._retries, backend, attempt.failure).inc()
        if record.attempts:
            series(self._waits, model).observe(record.waited)
            series(self._totals, model).observe(record.duration)
            if record.first_event is not None:
                series(self._firsts, model).observe(record.first_event)
        match record.notes.get("vote"):
            case {"asked": int(asked), "agreed": int(agreed), "dissenters": list(dissenters)}:
                series(self._votes, "split" if 2 * agreed <= asked else "majority" if dissenters else "agreed").inc()
                for name in dissenters:
                    series(self._dissents, label("backend", str(name or ""))).inc()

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
        text = generate_latest(_Scrape(self._registry, request.app))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


class _Scrape:
    def __init__(self, registry: CollectorRegistry, gateway: Gateway) -> None:
        self._registry, self._gateway = registry, gateway

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        slots = GaugeMetricFamily("llmgate_slots", "A backend's slots, where it has a limit.", labels=["backend"])
        in_use = GaugeMetricFamily("llmgate_slots_in_use", "Slots that this gateway's calls hold.", labels=["backend"])
        states = GaugeMetricFamily("llmgate_backend_state", "1 for a backend's state.", labels=["backend", "state"])
        for backend in self._gateway.pool:
            if backend.slots:
                slots.add_metric([backend.name], backend.slots)
            in_use.add_metric([backend.name], backend.in_flight)
            for state in State:
                states.add_metric([backend.name, state], backend.state is state)
        yield from (slots, in_use, states)
        yield GaugeMetricFamily("llmgate_queue_calls", "Calls that are waiting for a slot.", len(self._gateway.waiting))
