"""Counts each call that ends.

It counts in plain dicts, and not in the client library's objects, so that the workers' counts can be added up.
"""

from bisect import bisect_left
from contextlib import suppress
from operator import attrgetter

from llmgate import Attempt, Call, Record, Wait
from llmgate.builtin.metrics.families import COUNTERS, HISTOGRAMS, OTHER, SECONDS, TOKEN_SECONDS, Series
from llmgate.builtin.metrics.labels import LabelValues

_WAITED = attrgetter("waited")
_HIGHEST_COST = 1e15  # More would hide every later cost in a float's rounding.


class Counts:
    def __init__(self, labels: LabelValues, most_series: int) -> None:
        self._labels = labels
        self.series = {name: Series(family, most_series) for name, family in (COUNTERS | HISTOGRAMS).items()}

    def add(self, record: Record, call: Call) -> None:
        series, labels = self.series, self._labels
        routed = record.attempts or record.waits_in_vain
        model = labels.of_model(record.model, call.gateway) if record.model else "" if routed else OTHER
        caller, team = labels.of("caller", record.caller or ""), labels.of("team", record.team or "")
        series["calls"][call.route.name, model, caller, str(record.status)][0] += 1
        series["outcomes"][model, _outcome(record)][0] += 1
        # A vote's ballots are not streamed, though its answer may be.
        streamed = record.stream and call.claim.copies == 1 and call.generates
        for attempt in record.attempts:
            self._add_attempt(attempt, call, self._model_of(attempt, record, call, model), team, streamed)
        for wait in record.waits_in_vain:
            waited_on = self._model_of(wait, record, call, model)
            series["waits_in_vain"][waited_on, _cause(record)][0] += 1
            if wait.waited_for:
                series["waits"][waited_on, labels.of("reason", wait.waited_for)][0] += 1
        if routed:
            waits: list[Attempt | Wait] = [*record.attempts, *record.waits_in_vain]
            longest = max(waits, key=_WAITED) if len(waits) > 1 else waits[0]
            _time(series["queue_wait_seconds"][self._model_of(longest, record, call, model),], longest.waited)
            _time(series["call_seconds"][model,], record.duration)
            if record.first_event is not None:
                _time(series["first_token_seconds"][model,], record.first_event)
        if record.notes:
            self._add_notes(record, model, team)

    def _model_of(self, step: Attempt | Wait, record: Record, call: Call, usual: str) -> str:
        """After a fallback, the earlier steps were for another model than the call's."""
        return usual if step.model == record.model else self._labels.of_model(step.model, call.gateway)

    def _add_attempt(self, attempt: Attempt, call: Call, model: str, team: str, streamed: bool) -> None:
        series, usage = self.series, attempt.usage
        key = model, (backend := self._labels.of("backend", attempt.backend))
        series["attempts"][backend, attempt.outcome][0] += 1
        series["prompt_tokens"][key][0] += usage.prompt_tokens
        series["cached_tokens"][key][0] += usage.cached_tokens
        series["completion_tokens"][key][0] += usage.completion_tokens
        series["team_prompt_tokens"][team, model][0] += usage.prompt_tokens
        series["team_completion_tokens"][team, model][0] += usage.completion_tokens
        if usage.estimated:
            series["estimated_prompt_tokens"][key][0] += usage.prompt_tokens
            series["estimated_completion_tokens"][key][0] += usage.completion_tokens
        if attempt.waited_for:
            series["waits"][model, self._labels.of("reason", attempt.waited_for)][0] += 1
        if attempt.failure:
            series["retries"][backend, attempt.failure][0] += 1
        if attempt.outcome == "ok" and call.route.gated:
            _time(series["backend_seconds"][key], attempt.duration)
        if streamed and attempt.first_event is not None:
            _time(series["backend_first_token_seconds"][key], attempt.first_event)
            # The usage of several answers that were written side by side says nothing of any one's speed.
            if attempt.outcome == "ok" and usage.completion_tokens > 1 and call.choices * call.prompts == 1:
                writing = attempt.duration - attempt.first_event
                _time(
                    series["time_between_tokens_seconds"][key], writing / (usage.completion_tokens - 1), TOKEN_SECONDS
                )

    def _add_notes(self, record: Record, model: str, team: str) -> None:
        """Any plugin may have written these, so one of another shape is passed over."""
        series, label = self.series, self._labels.of
        match record.notes.get("cost"):
            case {"amount": str(amount), "currency": str(currency)}:
                with suppress(ValueError):
                    if 0 <= (cost := float(amount)) < _HIGHEST_COST:
                        series["cost"][team, model, label("currency", currency)][0] += cost
        match record.notes.get("vote"):
            case {"asked": int(asked), "agreed": int(agreed), "dissenters": list(dissenters)}:
                series["votes"]["split" if 2 * agreed <= asked else "majority" if dissenters else "agreed",][0] += 1
                voters = [attempt.backend for attempt in record.attempts]
                for name in dissenters:
                    series["vote_dissents"][label("backend", name) if name in voters else OTHER,][0] += 1


def _time(row: list[float], seconds: float, buckets: tuple[float, ...] = SECONDS) -> None:
    row[bisect_left(buckets, seconds)] += 1
    row[-1] += seconds


def _outcome(record: Record) -> str:
    if record.outcome != "failed":
        return record.outcome
    return "postponed" if record.postponed else "refused" if record.by_caller else "failed"


def _cause(record: Record) -> str:
    if record.postponed:
        return "postponed"
    if record.code in ("queue_full", "queue_timeout"):
        return record.code
    return "cancelled" if record.outcome == "cancelled" else OTHER
