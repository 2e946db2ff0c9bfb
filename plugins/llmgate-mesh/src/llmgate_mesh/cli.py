"""`llmgate mesh`. Each subcommand imports what it needs only when it runs."""

import asyncio
import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from llmgate import ConfigError
from llmgate_mesh import server
from llmgate_mesh.auditor import audit
from llmgate_mesh.client import secret
from llmgate_mesh.network import Networks
from llmgate_mesh.node.membership import Membership
from llmgate_mesh.node.settings import Settings
from llmgate_mesh.topology import origin, span
from llmgate_mesh.tracker.app import Tracker
from llmgate_mesh.tracker.config import TrackerConfig
from llmgate_mesh.wire import ITEM_BYTES

Run = Callable[[Namespace], int | None]


def command(parser: ArgumentParser) -> Run:
    """Run a mesh's tracker or one of its nodes, or audit its answers."""
    subparsers = parser.add_subparsers(title="commands", metavar="{tracker,node,audit}", required=True)
    for name, declare in (("tracker", _tracker), ("node", _node), ("audit", _audit)):
        subparser = subparsers.add_parser(name, help=declare.__doc__, description=declare.__doc__)
        subparser.set_defaults(run_mesh=declare(subparser))
    return lambda options: options.run_mesh(options)


def _tracker(parser: ArgumentParser) -> Run:
    """Keep track of the nodes, and tell gateways of routes."""
    parser.add_argument("--config", "-c", type=Path, default="tracker.toml", help="its file (default: %(default)s)")
    _add_address(parser, 4100)

    def run(options: Namespace) -> None:
        tracker = Tracker(TrackerConfig.read(options.config))
        listener, url = server.bind(options.host, options.port)
        server.run(tracker.app, listener, f"The tracker is serving at {url}")

    return run


def _node(parser: ArgumentParser) -> Run:
    """Serve some of a model's layers. It takes the mesh's key from LLMGATE_MESH_KEY."""
    add, default = parser.add_argument, " (default: %(default)s)"
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add("--name", help="what the mesh calls the model (default: MODEL)")
    add("--layers", type=_layers, metavar="FIRST-LAST", help="counted from 0, both included (default: all)")
    _add_address(parser, 4200)
    add("--networks", type=lambda text: text.split(","), default=[], help="where later nodes may be, with commas")
    add("--tracker", type=_origin, metavar="URL", help="register there, with the token in LLMGATE_MESH_TOKEN")
    add("--endpoint", type=_origin, metavar="URL", help="where others reach this node (default: its host and port)")
    add("--dtype", choices=ITEM_BYTES, default="float32", help="of its weights, and of what it sends" + default)
    add("--device", default="cpu", help="as PyTorch names it" + default)
    add("--threads", type=_count, help="for PyTorch (default: its own choice)")
    add("--context", type=_count, default=Settings.context, help="the most tokens in a session" + default)
    add("--sessions", type=_count, default=Settings.sessions, help="the most sessions at once" + default)
    add("--expiry", type=_seconds, default=Settings.expiry, help="seconds that an idle session is kept" + default)
    add("--chunk-tokens", type=_count, default=Settings.chunk_tokens, help="of a prompt, in each chunk" + default)
    add("--bytes-in-flight", type=_count, default=Settings.bytes_in_flight, help="of one prompt's chunks" + default)
    add("--timeout", type=_seconds, default=Settings.timeout, help="seconds for a later node to answer" + default)
    add("--compress", action="store_true", help="send tensors with zstd")
    return _run_node


def _run_node(options: Namespace) -> None:
    names = ("context", "sessions", "expiry", "chunk_tokens", "bytes_in_flight", "timeout", "compress", "threads")
    settings = Settings(
        options.name or options.model,
        _from_environment("LLMGATE_MESH_KEY", "the key that the mesh's gateways and nodes share"),
        Networks.parse(options.networks),
        **{name: getattr(options, name) for name in names},
    )
    token = options.tracker and _from_environment("LLMGATE_MESH_TOKEN", "this node's token in the tracker's file")
    if options.tracker and not options.endpoint and options.host in ("0.0.0.0", "::", ""):
        raise ConfigError("give --endpoint, since the tracker cannot tell others to reach this node at every address.")
    listener, url = server.bind(options.host, options.port)
    with listener:
        try:
            from llmgate_mesh.node.app import NodeServer
            from llmgate_mesh.node.checkpoint import Checkpoint
            from llmgate_mesh.node.model import Model
        except ModuleNotFoundError as error:
            hint = 'From a clone, run: pip install . "plugins/llmgate-mesh[node]"'
            raise ConfigError(f"a node needs {error.name}, which is not installed. {hint}") from None
        checkpoint = Checkpoint(options.model)
        layers = options.layers or range(checkpoint.depth)
        if layers[0] == 0 and len(layers) < checkpoint.depth and not options.networks:
            raise ConfigError("a route's first node needs --networks, as in 10.0.0.0/24: where later nodes may be.")
        model = Model(checkpoint, layers, options.dtype, options.device)
        endpoint = options.endpoint or url
        membership = Membership(options.tracker, token, endpoint, settings.name, layers) if token else None
        banner = f"Layers {span(layers)} of {settings.name}, which has {checkpoint.depth}, are serving at {url}"
        server.run(NodeServer(model, settings, membership).app, listener, banner)


def _audit(parser: ArgumentParser) -> Run:
    """Have a running gateway replay sampled calls on other nodes. It takes an admin's key from LLMGATE_KEY."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the mesh plugin's audit_file")
    parser.add_argument("--gateway", default="http://127.0.0.1:4000", metavar="URL", help="(default: %(default)s)")
    parser.add_argument("--last", type=_count, metavar="N", help="replay only the newest N calls")

    def run(options: Namespace) -> int:
        key = _from_environment("LLMGATE_KEY", "an admin's key for the gateway")
        return asyncio.run(audit(options.file, options.gateway, key, options.last))

    return run


def _add_address(parser: ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=port, help="0 picks a free one (default: %(default)s)")


def _from_environment(name: str, meaning: str) -> str:
    """Not from a flag, which every user of the machine could read."""
    if not os.environ.get(name):
        raise ConfigError(f"set {name} to {meaning}.")
    return secret(os.environ[name], name)


def _layers(text: str) -> range:
    found = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", text)
    if not found or not (layers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ArgumentTypeError("expected the first layer and the last, as in 0-9")
    return layers


def _origin(text: str) -> str:
    try:
        return origin(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]*", text):
        raise ArgumentTypeError("expected a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) < math.inf:
        raise ArgumentTypeError("expected a number of seconds above 0")
    return float(text)
