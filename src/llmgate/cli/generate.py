"""The commands that write something to start from: a configuration, a key or a plugin."""

import hashlib
import json
import keyword
import re
import secrets
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path
from string import Template

from llmgate import ConfigError
from llmgate.cli.common import DEFAULT_CONFIG, Run
from llmgate.hooks.loader import Installed


def init(parser: ArgumentParser) -> Run:
    """Write a commented starter configuration."""
    parser.add_argument("path", nargs="?", type=Path, default=DEFAULT_CONFIG, help=f"default: {DEFAULT_CONFIG}")
    return _run_init


def _run_init(options: Namespace) -> None:
    try:
        with options.path.open("xb") as file:
            file.write(files("llmgate.cli").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise ConfigError(f"{options.path} already exists, and was left as it is.") from None
    except OSError as error:
        raise ConfigError(f"{options.path} cannot be written: {error.strerror}.") from None
    flag = "" if options.path == DEFAULT_CONFIG else f" --config {options.path}"
    print(f"Wrote {options.path}. Put your server's URL in it, then run `llmgate serve{flag}`.")


def keygen(parser: ArgumentParser) -> Run:
    """Make an API key, and the lines that admit it."""
    parser.add_argument("name", nargs="?", default="me", help="the caller's name (default: me)")
    parser.add_argument("--admin", action="store_true", help="let it use the admin routes")
    parser.add_argument("--viewer", action="store_true", help="let it only read the status and the metrics")
    return _run_keygen


def _run_keygen(options: Namespace) -> None:
    key = f"lg-{secrets.token_urlsafe(32)}"
    digest = hashlib.sha256(key.encode()).hexdigest()
    name = json.dumps(options.name, ensure_ascii=False)
    print(f"Give this key to the caller. It is not stored, and cannot be shown again:\n\n  {key}\n")
    print("Add its hash to llmgate.toml (to `keys`, if `auth` is already listed):\n")
    print('[[plugins]]\nuse = "auth"')
    role = ', role = "viewer"' if options.viewer else ", admin = true" * options.admin
    print(f'keys = [{{ name = {name}, key = "sha256:{digest}"{role} }}]')


_FILES = {
    "pyproject": "pyproject.toml",
    "readme": "README.md",
    "plugin": "src/$package/__init__.py",
    "tests": "tests/test_$package.py",
}


def new_plugin(parser: ArgumentParser) -> Run:
    """Write a new folder with a typed, tested, installable plugin."""
    parser.add_argument("name", help="what `use` will call it, such as by-size")
    return _run_new_plugin


def _run_new_plugin(options: Namespace) -> None:
    name = re.sub(r"[ _]+", "-", options.name.strip().lower()).removeprefix("llmgate-")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or name == "asgi":
        raise ConfigError(f"{options.name!r} cannot name a plugin. Use letters, digits and hyphens, as in by-size.")
    if name in Installed().points:
        raise ConfigError(f"a plugin named {name!r} is already installed. Choose another name.")
    kind = name.title().replace("-", "")
    taken = keyword.iskeyword(kind) or kind in ("Backend", "Call", "SimulatedServer")
    words = {"name": name, "package": f"llmgate_{name.replace('-', '_')}", "kind": f"{kind}Plugin" if taken else kind}
    folder = Path(f"llmgate-{name}")
    try:
        folder.mkdir()
        for template, target in _FILES.items():
            path = folder / Template(target).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = files("llmgate.cli").joinpath("scaffold", f"{template}.txt").read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(words), encoding="utf-8")
        (folder / "src" / words["package"] / "py.typed").touch()
    except FileExistsError:
        raise ConfigError(f"{folder} already exists, and was left as it is.") from None
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written: {error.strerror}.") from None
    print(f"Wrote {folder}. Where llmgate is installed, run:\n")
    print(f"  pip install -e ./{folder} pytest\n  pytest {folder}\n")
    print(f'Then list it in llmgate.toml:\n\n  [[plugins]]\n  use = "{name}"')
