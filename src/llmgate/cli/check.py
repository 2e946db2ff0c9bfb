import asyncio
import logging
from argparse import ArgumentParser, Namespace

from llmgate import Gateway
from llmgate.cli.common import Run, add_source, describe, load_gateway


def command(parser: ArgumentParser) -> Run:
    """Validate the configuration and print the chain."""
    add_source(parser)
    parser.add_argument("--probe", action="store_true", help="also contact each backend, and fail if one is not ready")
    return _run


def _run(options: Namespace) -> int:
    logging.getLogger("llmgate").setLevel(logging.ERROR)  # The listing says the same.
    return asyncio.run(_check(load_gateway(options), options.probe))


async def _check(gateway: Gateway, probe: bool) -> int:
    await (gateway.start() if probe else gateway.foresee())
    try:
        print(*describe(gateway, probed=probe), sep="\n")
        for warning in await gateway.check():
            print(f"Warning: {warning}")
        failing = [backend.name for backend in gateway.pool if probe and (not backend.live or backend.note)]
    finally:
        await gateway.stop()
    print(f"Not ready: {', '.join(failing)}." if failing else "The configuration is valid.")
    return 1 if failing else 0
