from dataclasses import dataclass, field

from llmgate_mesh.client import MIB
from llmgate_mesh.network import Networks


@dataclass(frozen=True)
class Settings:
    """The flags of `llmgate mesh node`, which docs/mesh.md explains."""

    name: str
    key: str = field(repr=False)
    networks: Networks
    context: int = 4096
    sessions: int = 16
    expiry: float = 120
    chunk_tokens: int = 128
    bytes_in_flight: int = 8 * MIB
    timeout: float = 60
    compress: bool = False
    threads: int | None = None
