"""The tracker's own file: the mesh's key, its models, and who may join."""

from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from llmgate import ConfigError, Seconds, read_toml
from llmgate_mesh.client import secret
from llmgate_mesh.topology import NodeId, Score, Wallet, origin


class NodeConfig(Struct, forbid_unknown_fields=True):
    id: NodeId
    token: str
    wallet: Wallet | None = None
    score: Score = 1.0
    models: list[str] | None = None
    endpoint: str | None = None

    def __post_init__(self) -> None:
        self.token = secret(self.token, f"the token of {self.id!r}")
        self.endpoint = self.endpoint and origin(self.endpoint)

    def __repr__(self) -> str:
        return f"<NodeConfig {self.id}>"


class TrackerConfig(Struct, forbid_unknown_fields=True):
    key: str
    models: dict[str, Annotated[int, Meta(gt=0, le=10_000)]]
    """How many layers each has. Nodes are not trusted to report that."""
    nodes: list[NodeConfig]
    expiry: Seconds = 30
    version: Literal[1] = 1

    def __post_init__(self) -> None:
        self.key = secret(self.key, "key")
        ids, secrets = set[str](), {self.key}
        for node in self.nodes:
            if node.id in ids:
                raise ValueError(f"there are two nodes with the id {node.id!r}")
            if node.token in secrets:
                raise ValueError(f"the token of {node.id!r} is also the key or another node's token")
            if unknown := set(node.models or ()) - self.models.keys():
                raise ValueError(f"{node.id!r} has the model {min(unknown)!r}, which `models` does not list")
            ids.add(node.id)
            secrets.add(node.token)

    def __repr__(self) -> str:
        return f"<TrackerConfig of {len(self.nodes)} nodes>"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return msgspec.convert(read_toml(path), cls, strict=False)
        except (ConfigError, ValueError) as error:
            raise ConfigError(f"{path}: {str(error).replace('`$.', '`').rstrip('.')}.") from None
