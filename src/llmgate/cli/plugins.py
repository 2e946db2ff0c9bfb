import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

import msgspec

from llmgate import ConfigError
from llmgate.cli.common import Run
from llmgate.config.validation import parameters
from llmgate.hooks.loader import DEFAULTS, Installed
from llmgate.hooks.specs import HOOKS


def command(parser: ArgumentParser) -> Run:
    """List the installed plugins, with their hooks and options."""
    return _run


def _run(options: Namespace) -> None:
    installed = Installed()
    for name, (point, *_) in sorted(installed.points.items()):
        origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
        print(f"{name}  ({origin}{', on by default' * (name in DEFAULTS)})")
        try:
            print(*(f"  {line}" for line in _about(installed.load(name))), sep="\n", end="\n\n")
        except ConfigError as error:
            print(f"  {error}\n")


def _about(factory: Any) -> Iterator[str]:
    if summary := inspect.getdoc(factory):
        yield summary.splitlines()[0]
    yield f"hooks:   {', '.join(hook for hook in HOOKS if hasattr(getattr(factory, hook, None), 'llmgate_impl'))}"
    yield f"options: {', '.join(map(_option, parameters(factory).values())) or 'none'}"


def _option(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return f"{parameter.name} (required)"
    if parameter.default is None:
        return parameter.name
    return f"{parameter.name} = {msgspec.json.encode(parameter.default, enc_hook=str).decode()}"
