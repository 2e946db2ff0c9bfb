"""`llmgate import`: the TOML on standard output, and the report on standard error."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from llmgate import ConfigError


def command(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Print the llmgate.toml for a LiteLLM or llama-swap file, and list what it could not carry."""
    parser.add_argument("file", type=Path, metavar="FILE", help="a LiteLLM config.yaml, or a llama-swap file")
    return _run


def _run(options: Namespace) -> None:
    from llmgate_import.convert import convert  # Every other command would pay for loading YAML.

    try:
        toml, report = convert(options.file)
    except RecursionError:
        raise ConfigError(f"{options.file}: it nests too deeply, or an anchor contains itself.") from None
    sys.stdout.flush()
    sys.stdout.buffer.write(toml.encode())  # TOML is UTF-8, whatever the terminal's encoding.
    sys.stdout.buffer.flush()
    print(report, file=sys.stderr)
