"""Puts nodes together into routes that share as few nodes as they can.

Each node is an edge from its first layer to the one after its last, so N routes are a flow of N from layer 0 to the
end. Every use of a node costs more than the one before, and the cheapest flow is found one route at a time. A later
route may undo part of an earlier one: taking the best route first, for good, can block two that share nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from llmgate_mesh.topology import Node


@dataclass(eq=False)
class _Edge:
    node: Node
    start: int
    end: int
    cost: int
    """Among equals, prefers high scores and few hops. A whole number, so that rounding cannot make a cycle."""
    flow: int = 0
    taken: int = 0


def plan(nodes: Sequence[Node], layers: int, count: int) -> list[list[Node]]:
    """Exactly `count` routes, the same again where there are no others; or none, if the nodes make no whole model."""
    edges = [
        _Edge(node, node.shard_start, node.shard_end + 1, _cost(node))
        for node in sorted(nodes, key=lambda node: (node.shard_start, node.name))
    ]
    reuse_cost = count * sum(edge.cost for edge in edges) + 1  # More than any difference in costs.
    for _ in range(count):
        if not _add_route(edges, layers, reuse_cost):
            return []
    return [_take_route(edges, layers) for _ in range(count)]


def _cost(node: Node) -> int:
    score = 1 if node.score is None else max(node.score, 1e-6)
    return round(1000 * len(node.layers) / score) + 100


def _add_route(edges: list[_Edge], layers: int, reuse_cost: int) -> bool:
    """Bellman-Ford, where going against the flow refunds an edge's last use."""
    moves = [(edge.start, edge.end, edge.cost + reuse_cost * edge.flow, edge) for edge in edges]
    moves += [(edge.end, edge.start, -edge.cost - reuse_cost * (edge.flow - 1), edge) for edge in edges if edge.flow]
    costs: dict[int, int] = {0: 0}
    reached_by: dict[int, _Edge] = {}
    improved = True
    while improved:
        improved = False
        for source, target, cost, edge in moves:
            if source in costs and (target not in costs or costs[source] + cost < costs[target]):
                costs[target], reached_by[target], improved = costs[source] + cost, edge, True
    if layers not in costs:
        return False
    at = layers
    while at:
        edge = reached_by[at]
        forwards = edge.end == at
        edge.flow += 1 if forwards else -1
        at = edge.start if forwards else edge.end
    return True


def _take_route(edges: list[_Edge], layers: int) -> list[Node]:
    route, at = [], 0
    while at < layers:
        left = [edge for edge in edges if edge.start == at and edge.taken < edge.flow]
        edge = min(left, key=lambda edge: (edge.taken, edge.cost / len(edge.node.layers)))
        edge.taken += 1
        route.append(edge.node)
        at = edge.end
    return route
