from __future__ import annotations

from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmgate.errors import ConfigError
from llmgate.server.router import own_path

if TYPE_CHECKING:
    from llmgate.gateway import Gateway


class GatewayMiddleware:
    """Serves the gateway's paths below `prefix`, passes all else to `app`, and joins its lifespan."""

    def __init__(self, app: ASGIApp, gateway: Gateway, prefix: str = "") -> None:
        self.app = app
        self.gateway = gateway
        self.prefix = f"/{prefix.strip('/')}".rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._join_lifespan(scope, receive, send)
        path = own_path(scope)
        if path.startswith(f"{self.prefix}/") and path.strip("/"):  # The root of the site is always the host's.
            root = scope.get("root_path", "").rstrip("/") + self.prefix
            path = path.removeprefix(self.prefix)
            inner = {**scope, "root_path": root, "path": root + path}
            if self.gateway.serves(inner | {"type": "http", "method": scope.get("method", "GET")}, path):
                return await self.gateway(inner, receive, send)
        await self.app(scope, receive, send)

    async def _join_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The gateway starts after the host and stops before it, so that plugins can use the host's resources."""
        asked: list[Message] = []
        answered = False

        async def receiving() -> Message:
            asked.append(await receive())
            if asked[-1]["type"] == "lifespan.shutdown":
                await self.gateway.stop()
            return asked[-1]

        async def sending(message: Message) -> None:
            nonlocal answered
            answered = True
            if message["type"] == "lifespan.startup.complete":
                try:
                    await self.gateway.start()
                except ConfigError as error:
                    message = {"type": "lifespan.startup.failed", "message": str(error)}
            await send(message)

        async def replaying() -> Message:
            return asked.pop() if asked else await receive()

        try:
            await self.app(scope, receiving, sending)
        except Exception:
            if answered:
                raise
        if not answered:  # Django has no lifespan, and raises to say so.
            await self.gateway(scope, replaying, send)
