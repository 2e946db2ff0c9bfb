"""Anthropic's headers, error envelope and list of models."""

import secrets
from collections.abc import Mapping, Sequence

from llmgate.protocol import Json
from llmgate.testing.script import Refusal

_VERSIONS = ("2026-10-21", "2023-06-01", "2023-01-01")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_envelope(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": f"req_{secrets.token_hex(12)}"}


def header_refusal(headers: Mapping[str, str], api_key: str | None) -> Refusal | None:
    # Anthropic's own Python SDK sends the key as a bearer token.
    given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    if api_key and given != api_key:
        return Refusal(401, "invalid x-api-key" if given else "x-api-key header is required")
    if (version := headers.get("anthropic-version")) is None:
        return Refusal(400, "anthropic-version: header is required")
    if version not in _VERSIONS:
        return Refusal(400, f'anthropic-version: "{version}" is not a valid version')
    return None


def page_of_models(models: Sequence[str], query: Mapping[str, str], context: int, max_output: int) -> Json | Refusal:
    given = query.get("limit", "20")
    if not given.isdecimal() or not 1 <= (limit := int(given)) <= 1000:
        return Refusal(400, "limit: Input should be an integer from 1 to 1000")
    for name in ("after_id", "before_id"):
        if name in query and query[name] not in models:
            return Refusal(400, f"{name}: no model has the id {query[name]}")
    if "before_id" in query:
        rest = models[: models.index(query["before_id"])]
        page = rest[-limit:]
    else:
        rest = models[models.index(query["after_id"]) + 1 :] if "after_id" in query else models
        page = rest[:limit]
    facts = {"type": "model", "created_at": "2026-01-01T00:00:00Z", "lifecycle": "active"}
    limits = {"max_input_tokens": context, "max_tokens": max_output}
    return {
        "data": [{"id": name, "display_name": name, **facts, **limits} for name in page],
        "has_more": len(rest) > limit,
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
    }
