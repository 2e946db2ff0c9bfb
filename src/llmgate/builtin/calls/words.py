"""The record's terms, in words for somebody who has not read the docs."""

from llmgate import Attempt, Failure, Record, Usage

_WAITS = {
    "slot": "a free slot",
    "rate": "the backend's rate limit to allow it",
    "prefill": "the backend to finish reading other prompts",
    "memory": "room in the backend's KV memory",
    "warm conversations": "conversations that the backend had cached to go first",
}
_FAILURES = {
    Failure.UNREACHABLE: "could not be reached",
    Failure.DIED: "closed the connection before its answer was complete",
    Failure.PATH: "could not be reached, because DNS, TLS or a proxy failed",
    Failure.BUSY: "said that it was overloaded",
    Failure.NO_ROUTE: "does not have this route",
    Failure.MISCONFIGURED: "refused it for a reason of its set-up, such as its key, its models or its URL",
    Failure.SERVER: "had an error of its own",
    Failure.TIMEOUT: "was silent for too long",
    Failure.OVERFLOW: "found the prompt too long for its context",
    Failure.REJECTED: "refused the request",
}
_CODES = {
    "invalid_api_key": "the request had no valid key or login",
    "read_only": "the key is a viewer's, which cannot call models",
    "invalid_json": "the body was not valid JSON",
    "invalid_request": "the request was malformed",
    "model_not_found": "no backend has the model",
    "model_not_allowed": "the caller may not use the model",
    "unsupported_parameter": "no backend can serve a part of the request",
    "context_length_exceeded": "the prompt was too long for the model's context",
    "rate_limit_exceeded": "the caller or its team was at a rate limit",
    "queue_full": "the queue was full",
    "queue_timeout": "no backend had room for it in time",
    "no_backend": "no backend for the model was live",
    "no_route": "a routing plugin ruled out every backend",
    "no_majority": "the vote found no majority",
    "client_too_slow": "the client sent or read too slowly",
    "shutting_down": "the gateway was stopping",
    "internal_error": "a plugin or the gateway had a fault, whose traceback is in the log under this id",
}


def seconds(amount: float) -> str:
    return f"{amount * 1000:.0f} ms" if amount < 0.9995 else f"{amount:.1f} s"


def awaited(waited_for: str) -> str:
    return _WAITS.get(waited_for, waited_for or "a backend")


def failed(backend: str, failure: Failure) -> str:
    return f"{backend} {_FAILURES[failure]}"


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} from a cache)" if usage.cached_tokens else ""
    reasoning = f" ({usage.reasoning_tokens:,} of them reasoning)" if usage.reasoning_tokens else ""
    counts = f"{usage.prompt_tokens:,} prompt tokens{cached} and {usage.completion_tokens:,} output tokens{reasoning}"
    return f"an estimated {counts}" if usage.estimated else counts


def cause_of(record: Record) -> str:
    """Why a call failed, without the text of any error."""
    if (attempt := _blamed(record)) and attempt.failure:
        return failed(attempt.backend, attempt.failure)
    return _CODES.get(record.code or "") or (record.code or "a plugin ended it").replace("_", " ")


def code_of(record: Record) -> str | None:
    """A backend may put any text where its error has a code, so ours stands for it."""
    attempt = _blamed(record)
    return f"backend_{attempt.failure}" if attempt and record.code not in _CODES else record.code


def _blamed(record: Record) -> Attempt | None:
    """The attempt whose error the client got."""
    failures = (attempt for attempt in reversed(record.attempts) if attempt.failure)
    return next(
        (each for each in failures if record.error in (f"Backend {each.backend!r}: {each.error}", each.error)), None
    )


def cost_of(record: Record) -> dict[str, str] | None:
    match record.notes.get("cost"):
        case {"amount": str(amount), "currency": str(currency)}:
            return {"amount": amount, "currency": currency}
    return None
