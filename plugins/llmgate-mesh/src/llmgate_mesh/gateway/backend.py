"""A route, as the pool sees it."""

from collections.abc import Mapping
from typing import Self

import msgspec

from llmgate import Backend
from llmgate_mesh.network import GuardedTransport, Networks
from llmgate_mesh.topology import Node, Route, Shard

_LEAST_WEIGHT = 1e-9  # A member cannot weigh nothing, and one with a score of 0 must still count as shared.


class RouteBackend(Backend):
    route: Route

    @classmethod
    def of(cls, route: Route, networks: Networks, key: str | None, slots: int, tags: Mapping[str, str]) -> Self:
        head, *rest = route.nodes
        hops = [Shard(node.endpoint, node.shard_start, node.shard_end) for node in rest]
        backend = cls(
            head.endpoint,
            name=route.name,
            models=[route.model],
            kind="openai",
            routes=["chat"],
            slots=slots,
            tags=tags,
            members={node.name: _weight(node) for node in route.nodes},
            owner={node.name: node.wallet_address for node in route.nodes if node.wallet_address},
            api_key=key,
            headers={"x-meshnet-route": msgspec.json.encode(hops).decode()} if hops else None,
            transport=GuardedTransport(networks),
        )
        backend.route = route
        return backend


def _weight(node: Node) -> float:
    return max(len(node.layers) * (1 if node.score is None else node.score), _LEAST_WEIGHT)
