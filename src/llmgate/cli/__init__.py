"""The `llmgate` command. A distribution adds a subcommand with an entry point in `llmgate.commands`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from llmgate import ConfigError, GatewayError, __version__
from llmgate.cli import calls, check, demo, explain, generate, plugins, schema, serve, status
from llmgate.errors import suggest
from llmgate.hooks.loader import Installed

COMMANDS = {
    "serve": serve.command,
    "demo": demo.command,
    "check": check.command,
    "status": status.command,
    "calls": calls.command,
    "explain": explain.command,
    "init": generate.init,
    "keygen": generate.keygen,
    "plugins": plugins.command,
    "schema": schema.command,
    "new-plugin": generate.new_plugin,
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the terminal's encoding.
    parser = argparse.ArgumentParser(prog="llmgate", description="One gateway in front of your own model servers.")
    parser.add_argument("--version", action="version", version=f"llmgate {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    try:
        commands = dict(COMMANDS)
        asked = arguments[0] if arguments else "--help"
        if asked not in commands:  # Only then are other distributions imported.
            added = Installed("llmgate.commands")
            commands |= {name: added.load(name) for name in added.points if name not in commands}
        if asked not in commands and not asked.startswith("-"):
            hint = suggest(asked, commands) or " If a distribution adds it, install that beside llmgate."
            raise ConfigError(f"there is no command {asked!r}.{hint}")
        for name, command in commands.items():
            subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
            subparser.set_defaults(run=command(subparser))
        options = parser.parse_args(arguments or ["--help"])
        return int(options.run(options) or 0)
    except ConfigError as error:
        print(f"llmgate: {error}", file=sys.stderr)
        return 2
    except GatewayError as error:
        print(f"llmgate: {error.message}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
