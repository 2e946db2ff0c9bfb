"""A node's HTTP API. Everything but /health needs the mesh's key."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import GatewayError, fan_out, invalid
from llmgate_mesh.client import MIB, Client
from llmgate_mesh.node.completion import Completion
from llmgate_mesh.node.membership import Membership
from llmgate_mesh.node.model import Model
from llmgate_mesh.node.pipeline import Pipeline
from llmgate_mesh.node.request import ChatRequest
from llmgate_mesh.node.runner import Runner
from llmgate_mesh.node.settings import Settings
from llmgate_mesh.server import application, json_response, read_as, read_body, require_key
from llmgate_mesh.topology import MAX_ROUTE_NODES, Shard, check_order, span
from llmgate_mesh.wire import Envelope, WireError

_MAX_CHAT_BYTES = 16 * MIB
_Hops = Annotated[list[Shard], msgspec.Meta(max_length=MAX_ROUTE_NODES)]


class NodeServer:
    def __init__(self, model: Model, settings: Settings, membership: Membership | None = None) -> None:
        self.runner = Runner(model, settings)
        self._model = model
        self._settings = settings
        self._membership = membership
        self._client = Client(settings.networks, settings.key, settings.timeout)
        routes = [
            Route("/forward", self._forward, methods=["POST"]),
            Route("/sessions/{name}", self._close_session, methods=["DELETE"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/models", self._models),
        ]
        self.app = application(routes, self._lifespan)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(self.runner):
            async with contextlib.aclosing(self._client), fan_out() as tasks:
                tasks.start_soon(self._sweep)
                if self._membership:
                    tasks.start_soon(self._membership.keep_alive)
                yield

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._settings.expiry / 4)
            self.runner.sessions.sweep()

    async def _models(self, request: Request) -> Response:
        require_key(request, self._settings.key)
        entry = {
            "id": self._settings.name,
            "object": "model",
            "shard_start": self._model.layers[0],
            "shard_end": self._model.layers[-1],
            "sessions": len(self.runner.sessions),
        }
        return json_response({"object": "list", "data": [entry]})

    async def _forward(self, request: Request) -> Response:
        require_key(request, self._settings.key)
        try:
            envelope = Envelope.parse(request.headers)
            self._check_forward(request, envelope)
            position = _position(request)
            tensor = envelope.unpack(await read_body(request, envelope.body_limit))
        except WireError as error:
            raise invalid(f"The request breaks the wire format: {error}.") from None
        tensor = await self.runner.advance(envelope.session, position, tensor)
        return Response(envelope.pack(tensor), headers=envelope.headers)

    async def _close_session(self, request: Request) -> Response:
        require_key(request, self._settings.key)
        self.runner.sessions.close(request.path_params["name"])
        return Response(status_code=204)

    async def _chat(self, request: Request) -> Any:
        require_key(request, self._settings.key)
        chat = await read_as(request, ChatRequest, _MAX_CHAT_BYTES)
        self._check_model(chat.model)
        return Completion(chat, self.runner, Pipeline(self.runner, self._hops(request), self._client, self._settings))

    def _check_model(self, name: str) -> None:
        if name != self._settings.name:
            raise GatewayError(404, f"This node serves only {self._settings.name!r}.", code="model_not_found")

    def _check_forward(self, request: Request, envelope: Envelope) -> None:
        self._check_model(unquote(request.headers.get("x-meshnet-model", "")) or self._settings.name)
        ours, (_, tokens, width) = span(self._model.layers), envelope.shape
        if request.headers.get("x-meshnet-layers", ours) != ours:
            raise GatewayError(409, f"This node has the layers {ours}.", code="wrong_layers")
        if width != self._model.width:
            raise invalid(f"This model's hidden size is {self._model.width}, not {width}.")
        if tokens > self.runner.context:
            message = f"A tensor has at most {self.runner.context} tokens (--context)."
            raise GatewayError(413, message, code="limit_exceeded")

    def _hops(self, request: Request) -> list[Shard]:
        """The later nodes. An unusable route is a 404, so that the gateway notes it and tries another."""
        model = self._model
        try:
            if not model.is_head:
                raise ValueError("only a node with layer 0 can start one")
            hops: list[Shard] = msgspec.json.decode(request.headers.get("x-meshnet-route", "[]"), type=_Hops)
            if (end := check_order(hops, model.layers.stop)) != model.depth:
                raise ValueError(f"it ends at layer {end - 1}, and the model at {model.depth - 1}")
        except ValueError as error:
            message = f"This node has the layers {span(model.layers)}, and cannot use the route: {error}."
            raise GatewayError(404, message, code="wrong_route") from None
        return hops


def _position(request: Request) -> int | None:
    if (text := request.headers.get("x-meshnet-position")) is None:
        return None
    if not re.fullmatch("[0-9]{1,9}", text):
        raise WireError("X-Meshnet-Position must be a whole number")
    return int(text)
