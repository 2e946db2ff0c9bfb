"""The tracker's HTTP API. It keeps nothing on disk: after a restart, each node's next keep-alive registers it again."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmgate import GatewayError, invalid
from llmgate_mesh.server import application, has_bearer_token, json_response, read_as, require_key
from llmgate_mesh.topology import MAX_ROUTES, Node, Shard, coverage, span
from llmgate_mesh.tracker.config import NodeConfig, TrackerConfig
from llmgate_mesh.tracker.planner import plan

logger = logging.getLogger("llmgate")

_MAX_REGISTRATION_BYTES = 16 * 1024


class Registration(Shard):
    """All that a node may say of itself. Its id, wallet and score come with its token."""

    model: str


@dataclass
class _Entry:
    model: str
    node: Node
    expires: float


class Tracker:
    def __init__(self, config: TrackerConfig, clock: Callable[[], float] = monotonic) -> None:
        self._config = config
        self._clock = clock
        self._started = clock()
        self._entries: dict[str, _Entry] = {}
        self.app = application(
            [
                Route("/v1/nodes", self._register, methods=["POST"]),
                Route("/v1/nodes", self._leave, methods=["DELETE"]),
                Route("/v1/models", self._models),
                Route("/v1/head-workers/{model:path}", self._head_workers),
                Route("/v1/route", self._route),
                Route("/v1/routes", self._routes),
            ]
        )

    async def _register(self, request: Request) -> Response:
        known = self._authenticate(request)
        shard = await read_as(request, Registration, _MAX_REGISTRATION_BYTES)
        self._check(known, shard)
        node = Node(shard.endpoint, shard.shard_start, shard.shard_end, known.id, known.wallet, known.score)
        if known.id not in self._entries or self._entries[known.id].node != node:
            logger.info("Node %r has layers %s of %r at %s.", known.id, span(node.layers), shard.model, node.endpoint)
        self._entries[known.id] = _Entry(shard.model, node, self._clock() + self._config.expiry)
        return json_response({"node_id": known.id, "expires_in": self._config.expiry})

    async def _leave(self, request: Request) -> Response:
        known = self._authenticate(request)
        if self._entries.pop(known.id, None):
            logger.info("Node %r has left.", known.id)
        return Response(status_code=204)

    async def _models(self, request: Request) -> Response:
        require_key(request, self._config.key)
        data = [
            {"id": model, "object": "model", "shard_coverage_percentage": coverage(self._nodes(model), layers)}
            for model, layers in self._config.models.items()
        ]
        return json_response({"object": "list", "data": data})

    async def _head_workers(self, request: Request) -> Response:
        require_key(request, self._config.key)
        model = request.path_params["model"]
        layers = self._layers(model)
        return json_response({"head_workers": [node for node in self._nodes(model) if len(node.layers) == layers]})

    async def _route(self, request: Request) -> Response:
        require_key(request, self._config.key)
        return json_response(self._plan(request, 1)[0])

    async def _routes(self, request: Request) -> Response:
        require_key(request, self._config.key)
        count = request.query_params.get("redundancy", "1")
        if not re.fullmatch("[0-9]{1,3}", count) or not 1 <= int(count) <= MAX_ROUTES:
            raise invalid(f"`redundancy` must be a whole number from 1 to {MAX_ROUTES}.")
        return json_response({"routes": self._plan(request, int(count))})

    def _plan(self, request: Request, count: int) -> list[dict[str, Any]]:
        if not (model := request.query_params.get("model")):
            raise invalid("Name a `model`.")
        layers, avoid = self._layers(model), set(request.query_params.getlist("avoid"))
        nodes = [node for node in self._nodes(model) if node.name not in avoid]
        if routes := plan(nodes, layers, count):
            return [{"route": [node.endpoint for node in route], "nodes": route} for route in routes]
        if not avoid and self._clock() < self._started + self._config.expiry / 2:
            # A failure, unlike a 404, makes a gateway keep the routes that it had before the restart.
            raise GatewayError(503, "The tracker has just started, and has no whole route yet.", code="starting")
        message = f"The nodes make no whole route: they have {coverage(nodes, layers):g}% of the layers."
        raise GatewayError(404, message, code="no_route")

    def _authenticate(self, request: Request) -> NodeConfig:
        for known in self._config.nodes:
            if has_bearer_token(request, known.token):
                return known
        raise GatewayError(401, "This needs the token of a node in the tracker's file.", code="invalid_api_key")

    def _check(self, known: NodeConfig, shard: Registration) -> None:
        layers = self._layers(shard.model)
        if known.models is not None and shard.model not in known.models:
            raise GatewayError(403, f"This node may not serve {shard.model!r}.", code="model_not_allowed")
        if known.endpoint not in (None, shard.endpoint):
            raise GatewayError(403, "The tracker's file gives this node another endpoint.", code="wrong_endpoint")
        if shard.shard_end >= layers:
            raise invalid(f"{shard.model!r} has only the layers {span(range(layers))}.")
        owners = {other.id for other in self._config.nodes if other.endpoint == shard.endpoint}
        owners |= {entry.node.name for entry in self._alive() if entry.node.endpoint == shard.endpoint}
        if owners - {known.id}:
            raise GatewayError(409, "Another node has this endpoint.", code="endpoint_taken")

    def _layers(self, model: str) -> int:
        if model not in self._config.models:
            raise GatewayError(404, f"The tracker's file lists no model {model[:200]!r}.", code="model_not_found")
        return self._config.models[model]

    def _nodes(self, model: str) -> list[Node]:
        return [entry.node for entry in self._alive() if entry.model == model and entry.node.score]

    def _alive(self) -> list[_Entry]:
        for name, entry in list(self._entries.items()):
            if entry.expires <= self._clock():
                del self._entries[name]
                logger.warning("Node %r has expired.", name)
        return list(self._entries.values())
