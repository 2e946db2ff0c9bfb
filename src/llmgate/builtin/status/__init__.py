"""The status page, and the data behind it."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import Call, Count, Endpoint, Gateway, Record, __version__, checked, hookimpl
from llmgate.builtin.status.document import BrowsersRoute, lead_to_page, serve_page
from llmgate.builtin.status.history import History

_MOST_LISTED = 1000  # All that /admin/calls gives at once.


class Status:
    """Serves a live page at /status, its data at /admin/status, and a caller's own usage at /v1/account."""

    @checked
    def __init__(self, recent_calls: Count = 50) -> None:
        self._recent_calls = recent_calls
        self._history = History()

    @hookimpl
    def observe(self, record: Record) -> None:
        if not record.only_postponed:
            self._history.add(record)

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        # The page itself holds no data, and a browser cannot send a key for it.
        return [
            Endpoint(Route("/status", serve_page), "anyone"),
            Endpoint(BrowsersRoute("/", lead_to_page, include_in_schema=False), "anyone"),
            Endpoint(Route("/admin/status", self._status), "viewers"),
            Endpoint(Route("/v1/account", _account)),
        ]

    async def _status(self, request: Request) -> Response:
        gateway: Gateway = request.app
        reports, now = await gateway.status(for_admin=gateway.is_admin(request.user)), time.time()
        data = {
            "version": __version__,
            "worker": os.getpid(),
            "shares_state": gateway.shares_state,
            "now": now,
            "caller": _caller(request.state.call),
            "backends": [backend.describe() for backend in gateway.pool],
            "queue": Counter(call.caller.name for call in gateway.waiting),
            "queue_by_model": _by_model(gateway.waiting),
            **self._history.describe(now),
            "recent_calls": min(self._recent_calls, _MOST_LISTED),
            "chain": gateway.chain,
            "plugins": reports,
        }
        return _uncached(data)


async def _account(request: Request) -> Response:
    call: Call = request.state.call
    models = [] if call.caller.viewer else [entry["id"] for entry in await call.gateway.models(call)]
    return _uncached(await call.gateway.account(call) | {"caller": _caller(call), "models": models})


def _caller(call: Call) -> dict[str, Any]:
    caller = call.caller
    role = "admin" if call.gateway.is_admin(caller) else "viewer" if caller.viewer else "user"
    return {"name": caller.name, "team": caller.team, "role": role}


def _by_model(waiting: Iterable[Call]) -> list[dict[str, Any]]:
    groups: defaultdict[str, list[Call]] = defaultdict(list)
    for call in waiting:
        groups[call.model].append(call)
    return [
        {
            "model": model,
            "calls": len(calls),
            "waits_for": sorted({call.claim.waits_for for call in calls} - {""}),
            "oldest": min(call.record.started for call in calls),
        }
        for model, calls in sorted(groups.items())
    ]


def _uncached(data: object) -> Response:
    body = msgspec.json.encode(data, enc_hook=str)
    return Response(body, media_type="application/json", headers={"cache-control": "no-store"})
