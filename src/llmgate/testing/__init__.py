"""A simulated model server, and a rig to test a plugin in."""

from llmgate.testing.batching import Hardware
from llmgate.testing.clock import run_in_virtual_time
from llmgate.testing.contract import check_plugin
from llmgate.testing.harness import Recorder, Rig, chat_body, loopback_client, rig
from llmgate.testing.script import Answer, Received, Refusal
from llmgate.testing.server import DEFAULT_ANSWER, SimulatedServer
from llmgate.testing.sockets import Served, serve, until

__all__ = [
    "DEFAULT_ANSWER",
    "Answer",
    "Hardware",
    "Received",
    "Recorder",
    "Refusal",
    "Rig",
    "Served",
    "SimulatedServer",
    "chat_body",
    "check_plugin",
    "loopback_client",
    "rig",
    "run_in_virtual_time",
    "serve",
    "until",
]
