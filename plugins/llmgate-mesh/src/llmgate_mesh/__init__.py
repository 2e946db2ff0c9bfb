"""Backends that are found in DNS or on a tracker, and nodes that share one model."""

from llmgate_mesh.gateway.dns import Dns
from llmgate_mesh.gateway.mesh import Mesh

__all__ = ["Dns", "Mesh"]
