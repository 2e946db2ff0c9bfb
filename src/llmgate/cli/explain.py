import asyncio
import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from llmgate import Call, Caller, ConfigError, Gateway, GatewayError, hookimpl, printable
from llmgate.cli.common import Run, add_source, load_gateway
from llmgate.errors import suggest


def command(parser: ArgumentParser) -> Run:
    """Show what each step would do with a request. Nothing is sent."""
    add_source(parser)
    request = parser.add_mutually_exclusive_group(required=True)
    request.add_argument("--model", help="stands for a short chat with this model")
    request.add_argument("--request", metavar="FILE", help="a JSON body, or - for standard input")
    parser.add_argument("--path", default="/v1/chat/completions", help="default: /v1/chat/completions")
    parser.add_argument("--caller", help="the name of a key; needed if there are several")
    parser.add_argument("--header", action="append", default=[], metavar="'NAME: VALUE'")
    parser.add_argument("--probe", action="store_true", help="ask the backends what they have, in place of assuming")
    return _run


class _Assumption:
    """Comes after every other rewrite, so that it sees the name that the pool is asked for."""

    name = "(assumed)"

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        for backend in call.gateway.pool:
            if not backend.models_known:
                call.gateway.pool.learn(backend, models={call.model: call.model})
            if backend.kind is None and not backend.has_route(call.route):
                having = (name for name, kind in call.gateway.pool.kinds.items() if kind.has_route(call.route))
                call.gateway.pool.learn(backend, kind=next(having, None))
        return call


def _run(options: Namespace) -> int:
    logging.getLogger("llmgate").setLevel(logging.ERROR)
    if not all(":" in header for header in options.header):
        raise ConfigError("write a header as --header 'NAME: VALUE'.")
    try:
        return asyncio.run(_explain(load_gateway(options, plugins=[] if options.probe else [_Assumption()]), options))
    except (GatewayError, ValueError) as error:
        raise ConfigError(str(error)) from None


async def _explain(gateway: Gateway, options: Namespace) -> int:
    headers = {name.strip(): value for name, _, value in (header.partition(":") for header in options.header)}
    await (gateway.start() if options.probe else gateway.foresee())
    if not options.probe and (unknown := [backend.name for backend in gateway.pool if not backend.models_known]):
        print(printable(f"Assuming that {', '.join(unknown)} can serve it. --probe asks.\n"))
    try:
        steps = await gateway.explain(
            options.path, _body(options), caller=await _caller(gateway, options.caller), headers=headers
        )
    finally:
        await gateway.stop()
    steps = [step for step in steps if step[1] != _Assumption.name]
    width = max(len(who) for _, who, _ in steps)
    for hook, who, effect in steps:
        print(printable(f"{hook:8} {who:{width}}  {effect}"))
    return 1 if steps[-1][0] == "refused" else 0


def _body(options: Namespace) -> bytes | dict[str, object]:
    if options.model is not None:
        return {"model": options.model, "messages": [{"role": "user", "content": "Hello"}]}
    try:
        return sys.stdin.buffer.read() if options.request == "-" else Path(options.request).read_bytes()
    except OSError as error:
        raise ConfigError(f"{options.request} cannot be read: {error.strerror}.") from None


async def _caller(gateway: Gateway, name: str | None) -> Caller:
    found = {caller.name: caller for caller in await gateway.callers(name)}
    if len(found) == 1:
        return found.popitem()[1]
    known = sorted({caller.name for caller in await gateway.callers()})
    if not known and not gateway.providers("callers"):
        return Caller(name or "anonymous")  # A host's own login, which cannot say what the caller may do.
    if name is None:
        raise ConfigError(f"say who is calling with --caller: {', '.join(known[:10]) or 'no authenticator lists any'}.")
    raise ConfigError(f"no authenticator knows the caller {name!r}.{suggest(name, known)}")
