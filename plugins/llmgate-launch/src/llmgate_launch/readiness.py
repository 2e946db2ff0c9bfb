"""What to ask a server that has just been started."""

from __future__ import annotations

import contextlib
from typing import Any

from llmgate import Backend, BackendError, Pool

NO_ANSWER = "nothing answered on 127.0.0.1 at its {port}"
_TIMEOUT = 30  # SGLang's /health generates a token.


async def why_not_ready(pool: Pool, backend: Backend, path: str | None) -> str:
    """Empty if the server is ready."""
    try:
        reply = await pool.fetch(backend, asked := path or "/health", timeout=_TIMEOUT)
        if reply.status == 404 and path is None:
            reply = await pool.fetch(backend, asked := "/v1/models", timeout=_TIMEOUT)
    except BackendError:
        return NO_ANSWER
    return "" if 200 <= reply.status < 300 else f"GET {asked.partition('?')[0]} answered {reply.status}"


async def stated_slots(pool: Pool, backend: Backend) -> int | None:
    """Asked here, and not left to `health`, because waiting calls are let in the moment that the server is ready."""
    slots = (await _ask(pool, backend, "/props")).get("total_slots")
    if slots is None:
        with contextlib.suppress(KeyError, TypeError):
            ranks = (await _ask(pool, backend, "/v1/loads?include=core"))["loads"]
            slots = sum(rank["max_running_requests"] for rank in ranks)
    return slots if type(slots) is int and slots > 0 else None


async def _ask(pool: Pool, backend: Backend, path: str) -> dict[str, Any]:
    """No answer at all raises `BackendError`, since it does not show that there is no limit."""
    reply = await pool.fetch(backend, path, timeout=_TIMEOUT)
    with contextlib.suppress(ValueError):
        if reply.status == 200 and isinstance(document := reply.json(), dict):
            return document
    return {}
