"""The status page, and the data behind it."""

import functools
import hashlib
import os
import time
from base64 import b64encode
from collections import Counter, deque
from importlib.resources import files
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from llmgate import Count, Endpoint, Gateway, Record, __version__, checked, hookimpl
from llmgate.builtin.status.history import History


class Status:
    """Serves a live page at /status, and its data at /admin/status."""

    @checked
    def __init__(self, recent_calls: Count = 50) -> None:
        self._recent: deque[Record] = deque(maxlen=recent_calls)
        self._history = History()

    @hookimpl
    def observe(self, record: Record) -> None:
        self._recent.append(record)
        self._history.add(record)

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        # The page itself holds no data, and a browser cannot send a key for it.
        return [
            Endpoint(Route("/status", _serve_page), "anyone"),
            Endpoint(Route("/admin/status", self._data), "viewers"),
        ]

    async def _data(self, request: Request) -> Response:
        gateway: Gateway = request.app
        reports = await gateway.status()
        data = {
            "version": __version__,
            "worker": os.getpid(),
            "now": time.time(),
            "backends": [backend.describe() for backend in gateway.pool],
            "queue": Counter(call.caller.name for call in gateway.waiting),
            "history": self._history.periods(),
            "calls": [_call(record) for record in reversed(self._recent)],
            "chain": gateway.chain,
            "plugins": reports,
        }
        body = msgspec.json.encode(data, enc_hook=str)
        return Response(body, media_type="application/json", headers={"cache-control": "no-store"})


def _call(record: Record) -> dict[str, Any]:
    shown = ("id", "started", "caller", "requested_model", "backend", "status", "outcome", "error", "first_event")
    tries = [f"{attempt.backend}: {attempt.error or attempt.reason}" for attempt in record.attempts]
    why = record.attempts[0].reason if len(tries) == 1 else "; ".join(tries)
    return {name: getattr(record, name) for name in (*shown, "waited", "waited_for", "duration", "usage")} | {
        "why": why
    }


async def _serve_page(request: Request) -> Response:
    return HTMLResponse(*_page())


@functools.cache
def _page() -> tuple[str, int, dict[str, str]]:
    """One document, so that it works under any prefix. Its policy lets nothing else run or load."""
    html, style, script = ((files(__name__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    style_hash, script_hash = (b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script))
    policy = (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
    )
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    return html, 200, {"content-security-policy": policy, "referrer-policy": "no-referrer"}
