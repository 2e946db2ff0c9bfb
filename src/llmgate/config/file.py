"""Reads llmgate.toml, however it was saved."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmgate.config.settings import Settings
from llmgate.config.validation import check_options, parameters, unknown_key
from llmgate.errors import ConfigError, suggest

_VARIABLE = re.compile(r"\$(\$?)\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")


def read_toml(path: Path) -> dict[str, Any]:
    """A file's keys, with variables filled in. A `ConfigError` leaves the file's name to the caller."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from None
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"not valid TOML: {error}.{_toml_hint(text, str(error))}") from None
    return {key: _filled(value, key) for key, value in document.items()}


def read_config(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    known = ["backends", "plugins", *parameters(Settings)]
    for key in document:
        if key not in known:
            raise unknown_key("", key, known)
    for key in ("backends", "plugins"):
        if not isinstance(document.get(key, []), list):
            raise ConfigError(f"{key}: expected a list. Write [[{key}]], with two brackets, above each.")
    return document


def make_settings(options: Mapping[str, Any]) -> Settings:
    return Settings(**check_options(Settings, options, ""))


def _filled(value: Any, where: str) -> Any:
    if isinstance(value, dict):
        if "use" in value and str(_filled(value.get("enabled"), f"{where}.enabled")).lower() in ("false", "0"):
            return value | {"enabled": False}  # What is turned off need not have its variables set.
        return {key: _filled(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, f"{where}[{index}]") for index, item in enumerate(value)]
    return _VARIABLE.sub(lambda found: _variable(found, where), value) if isinstance(value, str) else value


def _variable(found: re.Match[str], where: str) -> str:
    escaped, name, default = found.groups()
    if escaped:
        return found[0][1:]
    if name is None:
        raise ConfigError(f"{where}: write a variable as ${{NAME}} or ${{NAME:-default}}, and a literal ${{ as $${{.")
    value = os.environ.get(name)
    if value is None and default is None:
        hint = suggest(name, os.environ, parts=False)
        raise ConfigError(f"{where}: the environment variable {name} is not set.{hint}")
    return value or default or ""


def _toml_hint(text: str, problem: str) -> str:
    """The line itself is not shown, since it may hold a key."""
    at = re.search(r"line (\d+)", problem)
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    if "immutable namespace" in problem and (table := re.match(r"\s*\[\[\s*(\w+)", line)):
        return f" Write all of `{table[1]}` one way: as a list, or as [[{table[1]}]] tables."
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return ' Use straight quotes ("), not curly ones.'
    if "\u00a0" in line:
        return " The line has a no-break space; type an ordinary one."
    if "\\" in line:
        return " Put a Windows path in single quotes."
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return " Write true and false in lower case."
    return " Put text in quotes." if "Invalid value" in problem else ""
