import asyncio
import contextlib
import functools
import logging
import signal
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn
from uvicorn.loops.auto import auto_loop_factory

from llmgate import ConfigError, Gateway, __version__
from llmgate.builtin.log import LineHandler
from llmgate.cli.common import Run, add_source, config_path, describe, load_gateway
from llmgate.cli.connection import protocol_for
from llmgate.cli.reloading import reloading
from llmgate.cli.tuning import raise_file_limit, tune_process
from llmgate.config.file import read_config
from llmgate.server.local import is_loopback

logger = logging.getLogger("llmgate")
_LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
Footer = Callable[[str], str]
"""The last lines of what is printed at the start, given the gateway's URL."""


def command(parser: ArgumentParser) -> Run:
    """Run the gateway."""
    add_source(parser)
    add_address(parser)
    parser.add_argument("--watch", action="store_true", help="reload when the file changes, as SIGHUP does")
    parser.add_argument("--workers", type=int, help="processes; more than one needs the `redis` plugin")
    return _run


def add_address(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=4000, help="0 picks a free one (default: 4000)")
    parser.add_argument("--open", action="store_true", help="allow a non-loopback address with no authenticator")
    drain = "how long running calls get to end on SIGTERM (default: 30)"
    parser.add_argument("--drain", type=_seconds, default=30, metavar="SECONDS", help=drain)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 86400:
            return float(text)
    raise ArgumentTypeError("expected a number of seconds, from 0 to 86400")


def _run(options: Namespace) -> int:
    gateway = _load(options)
    if (workers := gateway.settings.workers) == 1:
        return run(gateway, options)
    from llmgate.cli.workers import supervise

    _log_to_terminal()
    with _listen(options.host, options.port) as listener:
        return supervise(workers, functools.partial(_work, options, listener))


def _load(options: Namespace) -> Gateway:
    path, written = config_path(options), {}
    if options.watch and path is None:
        raise ConfigError("--watch needs a file to watch. Give one with --config.")
    with contextlib.suppress(ConfigError):  # Loading reports it, with the file's name.
        written = read_config(path) if path else {}
    # Fixed here, so that no reload can take away what several workers need.
    options.workers = written.get("workers", 1) if options.workers is None else options.workers
    return load_gateway(options, **exposure(options, written), workers=options.workers)


def _work(options: Namespace, listener: socket.socket, announce: bool) -> None:
    _run_on(listener, _load(options), options, (lambda url: f"Workers: {options.workers}") if announce else None)


def exposure(options: Namespace, written: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that keep a gateway with no authenticator to this machine, across reloads too."""
    if options.open:
        return {"open": True}
    if not is_loopback(options.host):
        return {} if written.get("open") is True else {"open": False}
    listed = written.get("hosts", [])
    return {"hosts": [*_LOCAL_NAMES, options.host, *listed] if isinstance(listed, list) else listed}


def run(gateway: Gateway, options: Namespace, footer: Footer | None = None) -> int:
    _run_on(_listen(options.host, options.port), gateway, options, footer or (lambda url: ""))
    return 0


def _run_on(listener: socket.socket, gateway: Gateway, options: Namespace, footer: Footer | None) -> None:
    """With no footer, nothing is announced."""
    _log_to_terminal()
    raise_file_limit()
    with listener, asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(_serve(gateway, listener, options, footer))


async def _serve(gateway: Gateway, listener: socket.socket, options: Namespace, footer: Footer | None) -> None:
    async with gateway.lifespan(), reloading(gateway, watch=getattr(options, "watch", False)):
        if footer is not None:
            host = f"[{options.host}]" if ":" in options.host else options.host
            url = f"http://{host}:{listener.getsockname()[1]}"
            lines = [f"llmgate {__version__} is serving at {url}/v1", *describe(gateway, probed=True)]
            lines += [f"Warning: {warning}" for warning in await gateway.check()]
            print("\n".join([*lines, footer(url)]).rstrip() + "\n\n", end="", flush=True)
        tune_process()
        await _Server(gateway, options.drain).serve([listener])


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, drain: float) -> None:
        config = uvicorn.Config(
            gateway,
            http=protocol_for(gateway),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # Longer than a load balancer keeps an idle connection.
            timeout_graceful_shutdown=int(drain) + 2,
        )
        super().__init__(config)
        self._gateway = gateway
        self._drain = drain

    def handle_exit(self, sig: int, frame: object) -> None:
        # uvicorn would raise the signal again on its way out, before the plugins had stopped.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping. Running calls have %g s to end.", self._drain)
        draining = asyncio.create_task(self._gateway.drain(self._drain))
        await super().shutdown(sockets)
        draining.cancel()
        if self.force_exit:  # Tell the calls that are left, and give them a moment to pass it on.
            for seconds in (0, 1):
                await self._gateway.drain(seconds)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _log_to_terminal() -> None:
    """Calls go to standard output, each line with its own time. All else goes to standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)
    calls = logging.getLogger("llmgate.calls")
    calls.handlers = [LineHandler(sys.stdout)]
    calls.propagate = False
