"""Nodes and routes, as the tracker, the gateway and a route's first node tell each other of them."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Annotated
from urllib.parse import urlsplit

import idna
from msgspec import Meta, Struct

Layer = Annotated[int, Meta(ge=0, lt=10_000)]
Score = Annotated[float, Meta(ge=0, le=1_000_000)]
NodeId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")]
Wallet = Annotated[str, Meta(pattern=r"^[!-~]{1,200}\Z")]

MAX_ROUTE_NODES = 128
MAX_ROUTES = 64


class Shard(Struct, omit_defaults=True):
    """Some layers, and where they are served. Both ends are included."""

    endpoint: str
    shard_start: Layer
    shard_end: Layer

    def __post_init__(self) -> None:
        self.endpoint = origin(self.endpoint)
        if self.shard_end < self.shard_start:
            raise ValueError("shard_end is before shard_start")

    @property
    def layers(self) -> range:
        return range(self.shard_start, self.shard_end + 1)


class Node(Shard):
    node_id: NodeId | None = None
    wallet_address: Wallet | None = None
    score: Score | None = None

    @property
    def name(self) -> str:
        """Clients see it in a backend's name, so it is never an address."""
        return self.node_id or f"node-{digest(self.endpoint)}"


class Route(Struct):
    """The nodes that answer a call for a model together, in the order of their layers."""

    model: str
    nodes: Annotated[list[Node], Meta(min_length=1, max_length=MAX_ROUTE_NODES)]

    def __post_init__(self) -> None:
        check_order(self.nodes)
        if not len(self.nodes) == len(self.members) == len({node.endpoint for node in self.nodes}):
            raise ValueError("a route has the same node twice")

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys(node.name for node in self.nodes))

    @property
    def name(self) -> str:
        return f"{self.model}:{'+'.join(self.members)}"


def check_order(shards: Iterable[Shard], start: int = 0) -> int:
    """Raises `ValueError` unless each shard starts where the one before it ends. Returns the layer after the last."""
    for shard in shards:
        if shard.shard_start != start:
            raise ValueError(f"the route needs layer {start} next, but has a shard that starts at {shard.shard_start}")
        start = shard.shard_end + 1
    return start


def coverage(shards: Sequence[Shard], layers: int) -> float:
    """The percentage of a model's layers that some node has."""
    return round(100 * len({layer for shard in shards for layer in shard.layers}) / layers, 1)


def origin(url: str) -> str:
    """One spelling for each server. A node may not choose the path that it is asked for."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        host.encode("idna")
        if "xn--" in host:
            idna.decode(host)  # As httpx will, with each request.
        plain = parts.path.rstrip("/") in ("", "/v1") and not (parts.query or parts.fragment or "@" in parts.netloc)
    except ValueError:
        plain = False
    if not (plain and parts.scheme in ("http", "https") and re.fullmatch(r"[a-z0-9_.-]{1,253}|[0-9a-f:.]+", host)):
        raise ValueError("an address must look like http://host:port, with no path, query or login")
    return f"{parts.scheme}://{host_port(host, port)}"


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def span(layers: range) -> str:
    return f"{layers[0]}-{layers[-1]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
