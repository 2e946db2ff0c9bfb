import itertools
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from llmgate_mesh.topology import Node, check_order
from llmgate_mesh.tracker.planner import plan


def nodes(*shards):
    return [Node(f"n{n}:1", first, last, f"n{n}", None, *score) for n, (first, last, *score) in enumerate(shards)]


def names(routes):
    return sorted("+".join(node.name for node in route) for route in routes)


def sharing(routes):
    """How often a pair of routes has a node in common."""
    return sum(n * (n - 1) // 2 for n in Counter(node.name for route in routes for node in route).values())


def every_route(pool, layers, at=0):
    if at == layers:
        return [[]]
    firsts = [node for node in pool if node.shard_start == at]
    return [[node, *rest] for node in firsts for rest in every_route(pool, layers, node.shard_end + 1)]


shards = st.tuples(st.integers(0, 3), st.integers(0, 3), st.sampled_from([0.1, 1, 5]))


@given(st.lists(shards.map(lambda s: (*sorted(s[:2]), s[2])), min_size=4, max_size=10), st.integers(1, 4))
def test_no_routes_share_less_than_those_planned(shards, count):
    pool = nodes(*shards)
    routes, possible = plan(pool, 4, count), every_route(pool, 4)
    assert len(routes) == (count if possible else 0)
    assert [check_order(route) for route in routes] == [4] * len(routes)
    assert sharing(routes) == min(map(sharing, itertools.combinations_with_replacement(possible, count)), default=0)
    assert plan(pool[::-1], 4, count) == routes


def test_the_best_route_gives_way_to_two_that_share_nothing():
    pool = nodes((0, 0, 9), (1, 1, 9), (2, 2, 9), (0, 1, 1), (1, 2, 1))
    assert names(plan(pool, 3, 1)) == ["n0+n1+n2"]
    assert names(plan(pool, 3, 2)) == ["n0+n4", "n3+n2"]


def test_a_lone_route_is_repeated_and_a_gap_gives_none():
    assert names(plan(nodes((0, 4), (5, 9)), 10, 3)) == ["n0+n1"] * 3
    assert plan(nodes((0, 4), (6, 9)), 10, 3) == []
