"""The steps of a call, in the order that they happened."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from llmgate import Attempt, Wait
from llmgate.builtin.calls.entries import Entry
from llmgate.builtin.calls.summary import ending_of
from llmgate.builtin.calls.words import awaited, code_of, cost_of, failed, seconds, tokens

_NOTICEABLE_SECONDS = 0.15
_REASONS = {
    "ranked first": "it had room, and the routing put it first",
    "holds the conversation": "it had been sent this conversation before, and so may have it cached",
}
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


def timeline_of(entry: Entry, *, for_admin: bool) -> list[Step]:
    record = entry.record
    steps = [_wait(entry, wait, "running") for wait in entry.waiting]
    steps += [_wait(entry, wait, "failed") for wait in record.waits_in_vain]
    for index, attempt in enumerate(record.attempts):
        if attempt.waited:
            began = attempt.started - attempt.waited
            wait = Wait(attempt.model, began, attempt.waited, attempt.waited_for, attempt.wait_detail)
            steps.append(_wait(entry, wait, "ok"))
        steps.append(_attempt(entry, index, attempt))
    notes = (_note(name, note, for_admin) for name, note in record.notes.items() if name not in _SHOWN_ELSEWHERE)
    ending = [*(Step("note", record.duration, 0, text) for text in notes if text), _end(entry)]
    steps = [*_with_gaps(sorted(steps, key=lambda step: step.at), record.duration), *ending]
    return steps if for_admin else [replace(step, error_text=None) for step in steps]


def _with_gaps(steps: list[Step], duration: float) -> Iterator[Step]:
    """Adds a step for each stretch in which the call neither waited in the queue nor was at a backend."""
    until, cause = 0.0, "Receiving the request, and the plugins' work before it was sent, took"
    for step in [*steps, None]:
        if steps and (gap := (step.at if step else duration) - until) > max(_NOTICEABLE_SECONDS, duration / 20):
            yield Step("note", until, gap, f"{cause} {seconds(gap)}.")
        if step is not None:
            yield step
            until = max(until, step.at + step.seconds)
            failure = step.kind == "attempt" and step.outcome == "failed"
            cause = "The pause after that failure took" if failure else "Plugins, or the client's reading, then took"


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
        yield f"Why this backend: {_REASONS.get(attempt.reason, attempt.reason)}."
    if attempt.loads_model:
        yield "It had to load the model first."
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


def _note(name: str, note: Any, for_admin: bool) -> str | None:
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
            if abstained := note.get("abstained"):
                dissent += f", {abstained} failed or had no answer"
            return f"Of the vote's {asked} ballots, {agreed} agreed, {dissent}, and {unneeded}."
    return f"Note from {name}: {json.dumps(note, ensure_ascii=False, default=str)[:500]}" if for_admin else None


def _end(entry: Entry) -> Step:
    record, details = entry.record, []
    if record.usage.prompt_tokens or record.usage.completion_tokens:
        details.append(f"In all, it used {tokens(record.usage)}.")
    if cost := cost_of(record):
        details.append(f"It cost {cost['amount']} {cost['currency']}.")
    if code := code_of(record):
        details.append(f"The error's code is {code}.")
    return Step("end", record.duration, 0, ending_of(entry), details, entry.outcome, None, entry.client_was_told)
