"""`llmgate launch`: one model behind the gateway, with no file to write."""

import json
import os
import runpy
import shlex
import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from llmgate import ConfigError

_RESERVED_FLAGS = {
    "--port": "Put it before the --, for the gateway. llama-server gets a free one.",
    "--host": "Put it before the --, for the gateway. llama-server stays on loopback.",
    "--api-key": "It would not guard the gateway. Write a file with --print, and list the `auth` plugin in it.",
    "--api-key-file": "It would not guard the gateway. Write a file with --print, and list the `auth` plugin in it.",
}


def command(parser: ArgumentParser) -> Callable[[Namespace], None]:
    """Serve a GGUF model: start llama-server, and the gateway in front of it."""
    parser.usage = "%(prog)s MODEL.gguf [options] [-- FLAG ...]"
    parser.add_argument("model", type=Path, metavar="MODEL.gguf", help="the model's file")
    flags = parser.add_argument("flags", nargs="+", default=[], metavar="-- FLAG", help="more flags for llama-server")
    flags.required = False  # With "*", argparse would match none as soon as it had the model.
    parser.add_argument("--name", help="what clients call the model (default: the file's name, less .gguf)")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH", help="default: the one on PATH")
    parser.add_argument("--print", action="store_true", help="print the configuration, and start nothing")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=4000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--open", action="store_true", help="allow a non-loopback address, with no key")
    parser.add_argument("--drain", type=float, default=30, metavar="SECONDS", help="as for `serve`")
    return _run


def _run(options: Namespace) -> None:
    name = options.name or options.model.stem
    configuration = _configuration(name, _command_line(name, options))
    if options.print:
        return print(configuration, end="")
    with tempfile.TemporaryDirectory(prefix="llmgate-") as folder:
        path = Path(folder, "llmgate.toml")
        path.write_text(configuration, encoding="utf-8")
        if options.port:
            print(_usage_hint(name, options), file=sys.stderr)
        # In this process, so that whatever ends the command ends the gateway.
        address = [f"--host={options.host}", f"--port={options.port}", *["--open"] * options.open]
        sys.argv[1:] = ["serve", f"--config={path}", f"--drain={options.drain}", *address]
        runpy.run_module("llmgate", run_name="__main__")


def _command_line(name: str, options: Namespace) -> list[str]:
    model = options.model.expanduser().absolute()
    try:
        with model.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ConfigError(f"{options.model} is not a GGUF model.")
    except OSError as error:
        raise ConfigError(f"cannot read {options.model}: {error.strerror}.") from None
    if (program := shutil.which(os.path.expanduser(options.llama_server))) is None:
        raise ConfigError(f"cannot find {options.llama_server}. Install llama.cpp, or give --llama-server PATH.")
    if options.flags and not options.flags[0].startswith("-"):
        raise ConfigError("give one model, and llama-server's flags after --. For several, write a file with --print.")
    for flag in _RESERVED_FLAGS.keys() & {word.partition("=")[0] for word in options.flags}:
        raise ConfigError(f"{flag} cannot go to llama-server. {_RESERVED_FLAGS[flag]}")
    address = ["--host", "127.0.0.1", "--port", "{port}"]
    return [os.path.abspath(program), "-m", str(model), "--alias", name, *address, *options.flags]


def _configuration(name: str, command_line: list[str]) -> str:
    return (
        '[[plugins]]\nuse = "launch"\n\n[[plugins.servers]]\n'
        f"models = {_toml([name])}\ncommand = {_toml(command_line)}\ncwd = {_toml(os.getcwd())}\n"
    )


def _toml(value: str | list[str]) -> str:
    """JSON's strings are TOML's, but for DEL. The gateway would read `${` as a variable."""
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f").replace("${", "$${")
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise ConfigError("a path or a flag is not valid UTF-8. Rename it.")
    return text


def _usage_hint(name: str, options: Namespace) -> str:
    host = f"[{options.host}]" if ":" in options.host else options.host
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}]})
    url = f"http://{host}:{options.port}/v1/chat/completions"
    return f"Calls wait while the model loads. Try:\n\n  {shlex.join(['curl', url, '-d', body])}\n"
