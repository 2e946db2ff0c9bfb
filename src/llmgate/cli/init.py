from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path

from llmgate import ConfigError
from llmgate.cli.common import DEFAULT_CONFIG, Run


def command(parser: ArgumentParser) -> Run:
    """Write a commented starter configuration."""
    parser.add_argument("path", nargs="?", type=Path, default=DEFAULT_CONFIG, help=f"default: {DEFAULT_CONFIG}")
    return _run


def _run(options: Namespace) -> None:
    try:
        with options.path.open("xb") as file:
            file.write(files("llmgate.cli").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise ConfigError(f"{options.path} already exists, and was left as it is.") from None
    except OSError as error:
        raise ConfigError(f"{options.path} cannot be written: {error.strerror}.") from None
    flag = "" if options.path == DEFAULT_CONFIG else f" --config {options.path}"
    print(f"Wrote {options.path}. Put your server's URL in it, then run `llmgate serve{flag}`.")
