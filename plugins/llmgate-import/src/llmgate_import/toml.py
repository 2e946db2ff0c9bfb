"""Lays the TOML out as a person would: a header for each backend, plugin and server, and short values on one line."""

from decimal import Decimal
from typing import Any

import tomli_w

from llmgate_import.result import Table
from llmgate_import.variables import spelled

_WIDTH = 120


def dumps(config: Table) -> str:
    return "\n".join(_table(config, "")).strip() + "\n"


def _table(table: Table, header: str) -> list[str]:
    lines, below = [], []
    for key, value in table.items():
        name = f"{header}.{_key(key)}".removeprefix(".")
        line = f"{_key(key)} = {_inline(value)}"
        if name in ("backends", "plugins", "plugins.servers"):
            below += [text for entry in value for text in ("", f"[[{name}]]", *_table(entry, name))]
        elif isinstance(value, dict) and value and (len(line) > _WIDTH or not header):
            inner = _table(value, name)
            below += ["", f"[{name}]", *inner] if inner[0] else inner
        elif isinstance(value, list) and len(line) > _WIDTH:
            lines += [f"{_key(key)} = [", *_rows(value), "]"]
        else:
            lines.append(line)
    return lines + below


def _rows(items: list[Any]) -> list[str]:
    """Each of a command's flags starts a row."""
    rows: list[str] = []
    for text in map(_inline, items):
        if rows and not text.startswith(('"-', "{")) and len(rows[-1]) + len(text) + 2 <= _WIDTH:
            rows[-1] += f" {text},"
        else:
            rows.append(f"    {text},")
    return rows


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{_key(key)} = {_inline(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, Decimal):
        digits = f"{value.normalize():f}"
        return digits if Decimal(repr(float(value))) == value else f'"{digits}"'
    return tomli_w.dumps({"v": spelled(value) if isinstance(value, str) else value}).removeprefix("v = ").strip()


def _key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
