"""The gateway's HTTP side: from an ASGI request to a call, and from its reply back."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from llmgate import browsers, intake, journey
from llmgate.assembly import Assembly
from llmgate.call import Call
from llmgate.errors import GatewayError, suggest
from llmgate.headers import Headers
from llmgate.lifecycle import Lifecycle
from llmgate.line import Line, Switchboard
from llmgate.pacing import Pacer
from llmgate.paths import normalise, own_path
from llmgate.reply import Reply
from llmgate.routes import Endpoint, ModelRoute, passthrough_route

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

_PASSTHROUGH_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


class Front:
    def __init__(self, gateway: Gateway, lifecycle: Lifecycle) -> None:
        self._gateway = gateway
        self._lifecycle = lifecycle
        self._pacer = Pacer()
        self.board = Switchboard()

    def serve(self, assembly: Assembly, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Not a coroutine itself, since every chunk of a stream would pass through one more frame."""
        gateway, settings, paths = self._gateway, assembly.settings, assembly.paths
        path, method, headers = own_path(scope), scope["method"], intake.request_headers(scope)
        route, endpoint = paths.gated.get(path), None
        if route is None:
            path = normalise(path)
            route = paths.model_route(path)
            endpoint = None if route else paths.endpoint(scope, path)
            route = route or (None if endpoint else paths.passthrough(path))

        refusal, origin = None, None
        try:
            if settings.hosts:
                browsers.check_host(headers, settings.hosts)
            if b"origin" in headers.raw or b"sec-fetch-site" in headers.raw:
                origin = browsers.foreign_origin(headers, method, settings.origins)
            if origin is not None:
                send = browsers.with_cors(send, origin, headers, settings.origins)
            if not gateway.running:
                raise GatewayError(503, "The gateway could not start. The log has the cause.", code="not_started")
        except GatewayError as error:
            refusal = error

        shape = route or passthrough_route(path)
        record = gateway.new_record(shape.path)
        line = Line(self.board, receive, send, shape.dialect, record.id.encode(), settings.timeouts.client)
        query, keep_step = scope.get("query_string", b""), self._pacer.arrive(line.began)
        call = Call(gateway, record, shape, shape.path, method, query, headers, scope, line, keep_step)
        if refusal is not None:
            return line.fail(refusal)
        if origin is not None and method == "OPTIONS":
            return line.finish(Reply(200, Headers({})))
        if endpoint is not None:
            return self._serve_endpoint(assembly, call, line, *endpoint, receive, send)
        if route is None:
            near = suggest(path, {known.path for known in paths.gated.values()} | {"/v1/models"})
            return line.fail(GatewayError(404, f"There is no route {path[:200]!r}.{near}", code="route_not_found"))
        if method != "POST" and (route.gated or method not in _PASSTHROUGH_METHODS):
            return line.fail(_wrong_method(route))
        return self._serve_call(assembly, call, line, receive)

    async def _serve_call(self, assembly: Assembly, call: Call, line: Line, receive: Receive) -> None:
        chain, keep_step = assembly.chain, call.keep_step
        assembly.calls += 1
        try:
            call = await journey.authenticate(chain, call)
            call.record.caller = call.caller.name
            await keep_step()
            raw = await intake.read_body(receive, call.headers.raw, assembly.settings.limits.body_bytes)
            if len(raw) > intake.PARSE_IN_THREAD_ABOVE:
                call = intake.with_body(call, await asyncio.to_thread(intake.parse_body, call, raw))
            else:
                call = intake.with_body(call, intake.parse_body(call, raw))
            del raw
            line.open(call.stream)
            await keep_step()
            call = await journey.rewrite(chain, call)
            async with chain.handle(call) as reply:
                journey.note_reply(call, reply, line.began)
                if reply.stream is not None:
                    await line.relay(reply)
                line.release()
                await keep_step()
            await keep_step()
            # Only now, so that the slot is free by the time the client can send its next call.
            await line.finish(reply)
            journey.note_success(call, reply)
            await keep_step()
        except asyncio.CancelledError:
            if not line.release():
                raise
            if line.interruption is not None:
                await line.fail(await journey.note_failure(chain, call, line.interruption))
        except ClientDisconnect:
            pass
        except Exception as error:
            line.release()
            await line.fail(await journey.note_failure(chain, call, error))
        finally:
            line.release()
            journey.observe(chain, self._lifecycle, call, line.began)
            assembly.call_ended()

    async def _serve_endpoint(
        self, assembly: Assembly, call: Call, line: Line, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", call.id.encode())]}
            await send(message)

        try:
            if endpoint.access != "anyone":
                call = await journey.authenticate(assembly.chain, call)
            if endpoint.access == "admins":
                _require_admin(call, authenticated=bool(assembly.chain.authenticate))
            scope.pop("starlette.exception_handlers", None)  # Our errors are ours to spell, not the host's.
            scope.update(app=self._gateway, user=call.caller, state={**scope.get("state", {}), "call": call})
            await endpoint.route.handle(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            if isinstance(error, HTTPException):
                error = GatewayError(error.status_code, error.detail, headers=error.headers)
            await line.fail(await journey.note_failure(assembly.chain, call, error))


def _require_admin(call: Call, *, authenticated: bool) -> None:
    if authenticated and not call.caller.admin:
        raise GatewayError(403, "This route needs an admin's key.", code="admin_only")
    if not authenticated and call.method not in ("GET", "HEAD"):
        raise GatewayError(403, "With no authenticator, routes that change anything are off.", code="admin_only")


def _wrong_method(route: ModelRoute) -> GatewayError:
    allowed = "POST" if route.gated else ", ".join(_PASSTHROUGH_METHODS)
    return GatewayError(
        405, f"{route.path[:200]} takes {allowed}.", code="method_not_allowed", headers={"allow": allowed}
    )
