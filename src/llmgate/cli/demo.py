import json
from argparse import ArgumentParser, Namespace

from llmgate import Backend, Gateway
from llmgate.cli import serve
from llmgate.cli.common import Run


def command(parser: ArgumentParser) -> Run:
    """Serve two simulated model servers, to try the gateway with no model."""
    serve.add_address(parser)
    return _run


def _run(options: Namespace) -> int:
    from llmgate.testing import SimulatedServer

    servers = {
        name: SimulatedServer(["demo"], slots=2, prefill_rate=500, decode_rate=20) for name in ("sim-a", "sim-b")
    }
    backends = [Backend(name=name, app=server) for name, server in servers.items()]
    return serve.run(Gateway(backends, ["vote"], **serve.exposure(options, {})), options, _invitation)


def _invitation(url: str) -> str:
    body = json.dumps({"model": "demo", "stream": True, "messages": [{"role": "user", "content": "Hello"}]})
    return (
        "\nThis is a demo: its answers are simulated, and no model is running. Try:\n\n"
        f"  curl -N {url}/v1/chat/completions -d '{body}'\n\n"
        f"Watch it at {url}/status\n"
        "For real answers, give your servers' URLs in place of `demo`: llmgate serve http://localhost:8080"
    )
