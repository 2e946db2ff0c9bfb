"""The steps of a call, in the order that they happened."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from llmgate import Attempt, Wait
from llmgate.builtin.calls.entries import Entry
from llmgate.builtin.calls.summary import ending_of
from llmgate.builtin.calls.words import awaited, code_of, cost_of, failed, seconds, tokens

_NOTICEABLE_SECONDS = 0.25
_SHOWN_ELSEWHERE = ("cost", "trace_id", "captured")


class Step(Struct):
    kind: Literal["wait", "attempt", "note", "end"]
    at: float
    """Seconds from the call's arrival."""
    seconds: float
    text: str
    details: list[str] = []
    outcome: str | None = None
    first_event: float | None = None
    error_text: str | None = None
    """It may quote the prompt."""


def timeline_of(entry: Entry) -> list[Step]:
    record = entry.record
    steps = [_wait(entry, wait, "running") for wait in entry.waiting]
    steps += [_wait(entry, wait, "failed") for wait in record.waits_in_vain]
    for index, attempt in enumerate(record.attempts):
        if attempt.waited:
            began = attempt.started - attempt.waited
            wait = Wait(attempt.model, began, attempt.waited, attempt.waited_for, attempt.wait_detail)
            steps.append(_wait(entry, wait, "ok"))
        steps.append(_attempt(entry, index, attempt))
    steps.sort(key=lambda step: step.at)
    if steps and steps[0].at > _NOTICEABLE_SECONDS:
        text = f"Receiving the request and running the plugins took {seconds(steps[0].at)}."
        steps.insert(0, Step("note", 0, steps[0].at, text))
    notes = [_note(name, note) for name, note in record.notes.items() if name not in _SHOWN_ELSEWHERE]
    return [*steps, *(Step("note", record.duration, 0, text) for text in notes), _end(entry)]


def _wait(entry: Entry, wait: Wait, outcome: str) -> Step:
    verb = "has waited" if outcome == "running" else "waited"
    text = f"It {verb} {seconds(wait.waited)} for {awaited(wait.waited_for)}{', in vain' * (outcome == 'failed')}."
    details = [f"When the wait began, {wait.wait_detail}."] if wait.wait_detail else []
    return Step("wait", max(wait.started - entry.record.started, 0), wait.waited, text, details, outcome)


def _attempt(entry: Entry, index: int, attempt: Attempt) -> Step:
    at, backend = max(attempt.started - entry.record.started, 0), attempt.backend
    outcome, took = str(attempt.outcome), attempt.duration
    if entry.running and not took:
        outcome, took = "running", entry.record.duration - at
        text = f"{backend} has been working on it for {seconds(took)}."
    elif attempt.failure:
        status = f" ({attempt.status})" if (attempt.status or 0) >= 300 else ""
        text = f"After {seconds(took)}, {failed(backend, attempt.failure)}{status}."
    elif outcome == "ok":
        text = f"{backend} answered in {seconds(took)}."
    else:
        text = f"The work on {backend} was cancelled after {seconds(took)}."
    said = entry.backends_said.get(index, attempt.error)
    return Step("attempt", at, took, text, [*_details(entry, attempt)], outcome, attempt.first_event, said)


def _details(entry: Entry, attempt: Attempt) -> Iterator[str]:
    if attempt.reason:
        yield f"Why this backend: {attempt.reason}."
    if attempt.model != entry.record.requested_model:
        yield f"It was asked for the model {attempt.model}."
    if attempt.rank is not None:
        yield f"It went to rank {attempt.rank}."
    if attempt.first_event is not None and entry.record.stream:
        yield f"Its answer began after {seconds(attempt.first_event)}."
    if attempt.prefill is not None:
        yield f"It says that reading the prompt took {seconds(attempt.prefill)}."
    if attempt.usage.prompt_tokens or attempt.usage.completion_tokens:
        yield f"It used {tokens(attempt.usage)}."


def _note(name: str, note: Any) -> str:
    match name, note:
        case "translate", {"way": str(way)}:
            left_out = f" Left out: {', '.join(map(str, note['left_out']))}." if note.get("left_out") else ""
            if way == "native":
                return f"It was not translated.{left_out}"
            return f"It was translated from {way.replace('-to-', ' to ')} ({note.get('why')}).{left_out}"
        case "fallback", str(model):
            return f"It fell back to the model {model}."
        case "resumed_on", str(backend):
            return f"Its stream broke, and {backend} continued it."
        case "vote", {"asked": asked, "agreed": agreed, "dissenters": [*others], "cancelled": cancelled}:
            dissent = f"{len(others)} dissented" + (f" ({', '.join(map(str, others))})" if others else "")
            unneeded = f"{cancelled} {'was' if cancelled == 1 else 'were'} cancelled"
            return f"Of the vote's {asked} ballots, {agreed} agreed, {dissent}, and {unneeded}."
    return f"Note from {name}: {json.dumps(note, ensure_ascii=False, default=str)[:500]}"


def _end(entry: Entry) -> Step:
    record, details = entry.record, []
    if record.usage.prompt_tokens or record.usage.completion_tokens:
        details.append(f"In all, it used {tokens(record.usage)}.")
    if cost := cost_of(record):
        details.append(f"It cost {cost['amount']} {cost['currency']}.")
    if code := code_of(record):
        details.append(f"The error's code is {code}.")
    return Step("end", record.duration, 0, ending_of(entry), details, entry.outcome, None, entry.client_was_told)
