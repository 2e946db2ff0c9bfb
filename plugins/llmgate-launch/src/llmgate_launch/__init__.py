"""Starts, restarts and stops the gateway's model servers."""

from llmgate_launch.options import Device, Server
from llmgate_launch.plugin import Launch

__all__ = ["Device", "Launch", "Server"]
