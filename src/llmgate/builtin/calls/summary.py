"""Says in a sentence or two how a call ended, and where its time went."""

from operator import attrgetter

from llmgate import Record
from llmgate.builtin.calls.entries import Entry
from llmgate.builtin.calls.words import awaited, cause_of, failed, seconds

_QUICK_SECONDS = 0.25


def summary_of(entry: Entry) -> str:
    record = entry.record
    if entry.outcome != "ok":
        return ending_of(entry)
    failures = [failed(attempt.backend, attempt.failure) for attempt in record.attempts if attempt.failure]
    sentences = [ending_of(entry), _longest_part(record), f"On one try, {failures[0]}." if failures else ""]
    return " ".join(filter(None, sentences))


def ending_of(entry: Entry) -> str:
    record, took = entry.record, seconds(entry.record.duration)
    if entry.waiting:
        return f"After {took}, it is waiting for {awaited(entry.waiting[0].waited_for)}."
    if entry.running:
        return f"After {took}, it is still running{f' on {record.backend}' if record.backend else ''}."
    if record.outcome == "failed" and record.stream and record.first_event is not None:
        return f"Its answer had begun, and broke off after {took}: {cause_of(record)}."
    if record.outcome == "failed":
        return f"It failed with {record.status} after {took}: {cause_of(record)}."
    if record.outcome == "cancelled":
        return f"The client hung up after {took}, {_moment_of_leaving(record)}."
    return f"It was answered in {took}."


def _moment_of_leaving(record: Record) -> str:
    if record.first_event is not None:
        return "during the answer"
    if running := [attempt for attempt in record.attempts if not attempt.failure]:
        return f"while {running[-1].backend} was still working on it"
    if record.waits_in_vain:
        return f"while the call waited for {awaited(record.waits_in_vain[-1].waited_for)}"
    return "while the gateway paused before another try" if record.attempts else "before any backend had the call"


def _longest_part(record: Record) -> str:
    if record.duration < _QUICK_SECONDS:
        return ""
    parts = [(record.waited, f"waiting for {awaited(record.waited_for)}")]
    parts.append((sum(attempt.duration for attempt in record.attempts if attempt.failure), "on tries that failed"))
    if served := [attempt for attempt in record.attempts if attempt.outcome == "ok"]:
        last = max(served, key=attrgetter("duration"))
        first = last.first_event or 0
        streamed = record.stream and last.duration - first > 0.001
        doing = "load the model and " * last.loads_model + ("begin its answer" if streamed else "answer")
        parts.append((first, f"waiting for {last.backend} to {doing}"))
        parts.append((last.duration - first, f"while {last.backend} wrote the answer"))
    longest, spent = max(parts)
    if longest < record.duration / 4:
        return "Most of that was spent in plugins, in pauses between tries, or on the client's connection."
    return f"Of that, {seconds(longest)} was spent {spent}."
