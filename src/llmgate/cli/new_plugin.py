import keyword
import re
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path
from string import Template

from llmgate import ConfigError
from llmgate.cli.common import Run
from llmgate.hooks.loader import Installed

_FILES = {
    "pyproject": "pyproject.toml",
    "readme": "README.md",
    "plugin": "src/$package/__init__.py",
    "tests": "tests/test_$package.py",
}


def command(parser: ArgumentParser) -> Run:
    """Write a new folder with a typed, tested, installable plugin."""
    parser.add_argument("name", help="what `use` will call it, such as by-size")
    return _run


def _run(options: Namespace) -> None:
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
    print(
        f"Wrote {folder}. Where llmgate is installed, run:\n\n  pip install -e ./{folder} pytest\n  pytest {folder}\n"
    )
    print(f'Then list it in llmgate.toml:\n\n  [[plugins]]\n  use = "{name}"')
