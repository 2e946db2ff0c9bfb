"""Keeps the prompts and answers of chosen calls, while an admin has it turned on."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import (
    Call,
    CallNext,
    Endpoint,
    Gateway,
    GatewayError,
    History,
    Replying,
    Seconds,
    Stage,
    checked,
    fan_out,
    hookimpl,
    read_json,
)
from llmgate.builtin.capture.rule import Rule
from llmgate.builtin.capture.transcript import Transcript
from llmgate.protocol import encode

logger = logging.getLogger("llmgate")

_RULE, _HISTORY = "capture/1/rule", "capture/1"  # The 1 is the format's version.
_TRANSCRIPT = "capture.transcript"
_SWEEP_SECONDS = 60


class Capture:
    """Lets an admin keep the prompts and answers of chosen callers or models, for a limited time."""

    stage = Stage.GUARD.before  # To see what the client sent and got, before and after any other plugin.

    @checked
    def __init__(
        self,
        longest_seconds: Seconds = 86400,
        keep_seconds: Seconds = 86400,
        part_bytes: Annotated[int, Meta(ge=1024, le=8 << 20)] = 512 << 10,
        most_bytes: Annotated[int, Meta(ge=16_384)] = 64 << 20,
    ) -> None:
        if most_bytes < 8 * part_bytes:
            raise ValueError("most_bytes must be at least 8 times part_bytes, or one call might not fit.")
        self._longest_seconds, self._part_bytes = longest_seconds, part_bytes
        self._history = History(_HISTORY, most_bytes, keep_seconds)
        self._rule = Rule()

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        if self._rule.covers_caller(call.caller.name):
            call.shared[_TRANSCRIPT] = Transcript(call, self._part_bytes)
        return call

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        transcript: Transcript | None = call.shared.get(_TRANSCRIPT)
        if transcript is None or not self._rule.covers_model(call):
            return call_next(call)
        return transcript.of_reply(call_next(call))

    @hookimpl
    def observe(self, call: Call) -> None:
        transcript: Transcript | None = call.shared.pop(_TRANSCRIPT, None)
        if transcript is not None and self._rule.covers_model(call) and not call.record.postponed:
            call.record.notes["captured"] = True
            call.gateway.stores.history.add(self._history, call.caller.name, transcript.encoded())

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        routes = [
            Route("/admin/capture", self._change_or_show, methods=["GET", "POST", "DELETE"]),
            Route("/admin/capture/calls", self._delete, methods=["DELETE"]),
            Route("/admin/capture/calls/{id}", self._one),
        ]
        return [Endpoint(route, "admins") for route in routes]

    @hookimpl
    def status(self) -> dict[str, Any]:
        return self._rule.described()

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        return [] if gateway.providers("authenticate") else ["only an admin can start it, so list `auth` too."]

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        unfollow = gateway.stores.follow(_RULE, self._on_rule)
        try:
            async with fan_out() as tasks:
                tasks.start_soon(self._drop_expired, gateway)
                yield
        finally:
            unfollow()

    def _on_rule(self, key: str, value: bytes | None) -> None:
        self._rule = msgspec.json.decode(value, type=Rule) if value else Rule()

    async def _change_or_show(self, request: Request) -> Response:
        gateway: Gateway = request.app
        admin = request.user.name
        if request.method == "POST":
            rule = Rule.asked(await read_json(request), admin, self._longest_seconds)
            await gateway.stores.memos.put(_RULE, encode(rule))
            said = "%r turned capture on for %.0f s, for the callers %r and the models %r."
            logger.warning(said, admin, rule.until - time.time(), rule.callers or ["*"], rule.models or ["*"])
        elif request.method == "DELETE":
            await gateway.stores.memos.put(_RULE, None)
            logger.warning("%r turned capture off.", admin)
        return _private(encode(self._rule.described()))

    async def _one(self, request: Request) -> Response:
        gateway: Gateway = request.app
        if not gateway.is_admin(request.user):
            raise GatewayError(403, "This route needs an admin's key.", code="admin_only")
        start = b'{"id":%b,' % encode(call_id := request.path_params["id"])
        if (found := await self._first(gateway, start)) is None:
            if gateway.stores.unavailable():
                raise GatewayError(503, "The store that has the captures is away.", code="store_unavailable")
            message = "This call was not captured, or its capture has expired or been deleted."
            raise GatewayError(404, message, code="call_not_found")
        logger.warning("%r read the capture of %s.", request.user.name, call_id)
        return _private(found)

    async def _delete(self, request: Request) -> Response:
        await request.app.stores.history.clear(self._history)
        return _private(b'{"deleted":true}')

    async def _first(self, gateway: Gateway, containing: bytes) -> bytes | None:
        async with aclosing(gateway.stores.history.read(self._history, containing)) as entries:
            return await anext(entries, None)

    async def _drop_expired(self, gateway: Gateway) -> None:
        """A store need not let go of an expired entry until it is read."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self._first(gateway, b"")


def _private(body: bytes) -> Response:
    return Response(body, media_type="application/json", headers={"cache-control": "no-store"})
