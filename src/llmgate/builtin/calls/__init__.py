"""Keeps recent calls, so that whoever is on call can look one up."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Annotated, Any

from cachetools import TTLCache
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import Call, Endpoint, Gateway, GatewayError, History, Record, Seconds, checked, fan_out, hookimpl
from llmgate.builtin.calls import entries
from llmgate.builtin.calls.search import Query, Search
from llmgate.builtin.calls.views import in_brief, in_full, listed
from llmgate.protocol import encode

_SHARE_SECONDS = 1
_MOST_SHARED = 100
_SHARED = "calls.shared"
_OWN_CALLS, _OWN_CALLS_SECONDS = 20, 2


class Calls:
    """Keeps recent calls, and shows what happened to each at /admin/calls."""

    @checked
    def __init__(
        self,
        most_bytes: Annotated[int, Meta(ge=16_384)] = 16 << 20,
        keep_seconds: Seconds = 7 * 86400,
        slow_seconds: Seconds = 10,
    ) -> None:
        self._ended = History(f"calls/{entries.FORMAT}", most_bytes, keep_seconds)
        self._running = History(f"running/{entries.FORMAT}", most_bytes, 2.5 * _SHARE_SECONDS)
        self._slow_seconds = slow_seconds
        self._own: TTLCache[str, list[Any]] = TTLCache(1000, _OWN_CALLS_SECONDS)

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        if not record.only_postponed:
            call.gateway.stores.history.add(self._ended, self._group(record, call), entries.ended(call))
        if _SHARED in call.shared:
            call.gateway.stores.history.add(self._running, "", entries.ended(call))

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(Route(path, self._find), "viewers") for path in ("/admin/calls", "/admin/calls/{id:path}")]

    @hookimpl
    async def account(self, call: Call) -> dict[str, list[Any]]:
        if call.gateway.stores.unavailable():
            return {"missing": ["calls"]}
        # Any caller may ask, and each answer reads the whole history.
        if (own := self._own.get(name := call.caller.name)) is None:
            found = await self._search(call.gateway).find(Query(caller=name, limit=_OWN_CALLS))
            own = self._own[name] = list(map(in_brief, found))
        return {"calls": own}

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        async with fan_out() as tasks:
            tasks.start_soon(self._share_long_calls, gateway)
            yield

    def _group(self, record: Record, call: Call) -> str:
        """A run of one kind of call then pushes out no other kind."""
        if call.claim.task is not None:
            return f"task/{record.outcome}"
        if record.outcome != "ok":
            return str(record.status)
        if len(record.attempts) > 1 and any(attempt.failure for attempt in record.attempts):
            return "retried"
        return "slow" if (record.first_event or 0) > self._slow_seconds else "ok"

    def _search(self, gateway: Gateway) -> Search:
        return Search(gateway, self._ended, self._running)

    async def _find(self, request: Request) -> Response:
        gateway: Gateway = request.app
        query = Query.parse({**request.query_params, **request.path_params})
        found, for_admin = await self._search(gateway).find(query), gateway.is_admin(request.user)
        if (away := gateway.stores.unavailable()) and not found:
            raise GatewayError(
                503, "The store that has the calls is away. Try again shortly.", code="store_unavailable"
            )
        if query.id and not found:
            message = (
                "No call with this id is kept. It may be too old, or it was a request that named no model route, "
                "or it went to another worker that shares no store with this one."
            )
            raise GatewayError(404, message, code="call_not_found")
        data = [(in_full if query.id else listed)(entry, for_admin=for_admin) for entry in found]
        body = encode({"data": data, "texts_shown": for_admin, "store_away": away})
        return Response(body, media_type="application/json", headers={"cache-control": "no-store"})

    async def _share_long_calls(self, gateway: Gateway) -> None:
        """So that a call which seems to hang can be looked up at any worker."""
        while True:
            await asyncio.sleep(_SHARE_SECONDS)
            if gateway.shares_state:
                oldest, before = islice(gateway.in_progress.values(), _MOST_SHARED), time.time() - _SHARE_SECONDS
                calls = [call for call in oldest if call.record.started < before]
                for call, entry in zip(calls, entries.running(gateway, calls), strict=True):
                    call.shared[_SHARED] = True
                    gateway.stores.history.add(self._running, "", entries.encode(entry))
