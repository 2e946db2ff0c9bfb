"""Answers one HTTP request: as a call through the pipeline, from an endpoint, or with a refusal."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from llmgate import pipeline
from llmgate.call import Call
from llmgate.concurrency import BackgroundTasks, InFlight
from llmgate.config.settings import Settings
from llmgate.errors import GatewayError, suggest
from llmgate.headers import NO_HEADERS
from llmgate.hooks.chain import Chain
from llmgate.protocol import OPENAI
from llmgate.reply import Reply
from llmgate.request import new_call, new_id
from llmgate.routes import Endpoint, ModelRoute, passthrough_route
from llmgate.server import cors, local
from llmgate.server.disconnect import DisconnectWatches
from llmgate.server.memory import Memory
from llmgate.server.request import request_headers, with_deadline
from llmgate.server.requester import HttpRequester
from llmgate.server.response import error_reply
from llmgate.server.router import Router, normalise, own_path

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

_PASSTHROUGH_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


@dataclass(eq=False)
class HttpApp:
    gateway: Gateway
    settings: Settings
    router: Router
    chain: Chain
    calls: InFlight
    watches: DisconnectWatches
    background: BackgroundTasks
    memory: Memory

    def serve(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[object]:
        """Not a coroutine itself, since every chunk of a stream would pass through one more frame."""
        settings, router = self.settings, self.router
        path, method, headers = own_path(scope), scope["method"], request_headers(scope)
        route, endpoint = router.gated.get(path), None
        if route is None:
            path = normalise(path)
            route = router.model_route(path)
            endpoint = None if route else router.endpoint(scope, path)
            route = route or (None if endpoint else router.passthrough(path))

        refusal, origin = None, None
        try:
            if settings.hosts:
                local.check_host(headers, settings.hosts)
            if not (settings.open or self.chain.authenticate or (endpoint and endpoint[0].access == "anyone")):
                local.check_local(scope, headers, settings.hosts)
            if b"origin" in headers.raw or b"sec-fetch-site" in headers.raw:
                origin = cors.foreign_origin(headers, method, settings.origins)
            if origin is not None:
                send = cors.with_cors(send, origin, headers, settings.origins)
            if not self.gateway.running:
                raise GatewayError(503, "The gateway could not start. The log has the cause.", code="not_started")
        except GatewayError as error:
            refusal = error

        # An endpoint or an unknown path has a route too, which says the dialect of its errors.
        called, call_id = route or passthrough_route(path), new_id()
        client = HttpRequester(self.watches, receive, send, headers, called, call_id, settings, self.memory)
        call = new_call(self.gateway, call_id, called, headers, scope, client)
        if refusal is not None:
            return client.fail(refusal)
        if origin is not None and method == "OPTIONS":
            return client.answer(Reply(200, NO_HEADERS))
        if endpoint is not None:
            return self._serve_endpoint(call, client, *endpoint, receive, send)
        if route is None:
            near = suggest(path, router.paths())
            return client.fail(GatewayError(404, f"There is no route {path[:200]!r}.{near}", code="route_not_found"))
        if method != "POST" and (route.gated or method not in _PASSTHROUGH_METHODS):
            return client.fail(no_websocket() if b"sec-websocket-key" in headers.raw else _wrong_method(route))
        return self._serve_call(call, client)

    async def _serve_call(self, call: Call, client: HttpRequester) -> None:
        with self.calls:
            try:
                async with pipeline.run(self.chain, call, client, self.background) as reply:
                    if reply.stream is not None:
                        await client.write_stream(reply)
                    client.stop_watching()  # A client that leaves now must not cut short the plugins' clean-up.
            except GatewayError as error:
                await client.fail(error)
            except ClientDisconnect:
                pass
            finally:
                client.close()

    async def _serve_endpoint(
        self, call: Call, client: HttpRequester, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send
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
                call = await pipeline.authenticate(self.chain, call)
            client.caller = call.caller.name
            _check_access(call, endpoint.access, authenticated=bool(self.chain.authenticate))
            scope.pop("starlette.exception_handlers", None)  # Our errors are ours to spell, not the host's.
            scope.update(app=self.gateway, user=call.caller, state={**scope.get("state", {}), "call": call})
            await endpoint.route.handle(scope, with_deadline(receive, self.settings.timeouts.upload), sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            if isinstance(error, HTTPException):
                error = GatewayError(error.status_code, error.detail, headers=error.headers)
            await client.fail(await pipeline.record_failure(self.chain, call, error))
        finally:
            client.close()


async def refuse_websocket(scope: Scope, send: Send) -> None:
    if "websocket.http.response" not in (scope.get("extensions") or {}):
        return await send({"type": "websocket.close"})
    reply = error_reply(no_websocket(), OPENAI)
    await send(
        {"type": "websocket.http.response.start", "status": reply.status, "headers": [*reply.headers.raw.items()]}
    )
    return await send({"type": "websocket.http.response.body", "body": reply.body})


def no_websocket() -> GatewayError:
    """This status makes Codex go on over HTTP at once."""
    return GatewayError(426, "The gateway has no WebSockets. Send a POST.", code="no_websocket")


def _check_access(call: Call, access: str, *, authenticated: bool) -> None:
    reads = call.method in ("GET", "HEAD")
    if call.caller.viewer and not reads:
        raise pipeline.read_only()
    if access in ("anyone", "callers") or (access == "viewers" and call.caller.viewer):
        return
    if authenticated and not call.caller.admin:
        whose = "a viewer's or an admin's" if access == "viewers" and reads else "an admin's"
        raise GatewayError(403, f"This route needs {whose} key.", code="admin_only")
    if not authenticated and not reads:
        raise GatewayError(403, "With no authenticator, routes that change anything are off.", code="admin_only")


def _wrong_method(route: ModelRoute) -> GatewayError:
    allowed = "POST" if route.gated else ", ".join(_PASSTHROUGH_METHODS)
    message = f"{route.path[:200]} takes {allowed}."
    return GatewayError(405, message, code="method_not_allowed", headers={"allow": allowed})
