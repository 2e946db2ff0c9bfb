"""What the operator must know. It names settings by their paths, and never shows a value."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from llmgate import printable
from llmgate_import.result import Result, Table
from llmgate_import.setting import Setting
from llmgate_import.variables import VARIABLE

_DISTRIBUTIONS = ("keys", "launch", "ledger", "redis")
_UNKNOWN = "This command knows no equivalent. A setting that only defines YAML anchors needs none."
_REPEATED = "The key is written twice, and only its last value is read."
_WIDTH = 116


def lines(source: str, result: Result, config: Table, hints: Mapping[str, str]) -> list[str]:
    """`hints` gives the reason for a setting that was not read, by a pattern for its key."""
    lost: dict[str, list[str]] = defaultdict(list)
    changed: dict[str, list[str]] = defaultdict(list)

    def visit(setting: Setting) -> None:
        if setting.repeated:
            lost[_REPEATED].append(setting.path)
        if setting.lost:
            return lost[setting.lost].append(setting.path)
        if setting and not any(inner.was_read or inner.lost for inner in setting.walk()):
            hint = next((hint for key, hint in hints.items() if re.fullmatch(key, setting.key)), None)
            if hint or not setting.fields:
                return lost[hint or _UNKNOWN].append(setting.path)
        for how in setting.changes:
            changed[how].append(setting.path)
        for child in setting.children:
            visit(child)

    for root in result.files:
        for section in root.children:
            visit(section)
    needed = [f"llmgate-{name}" for name in _DISTRIBUTIONS if name in result.plugins]
    postgres = any("url" in result.plugins.get(name, ()) for name in ("keys", "ledger"))
    sections = {
        "Install:": [f"  {name}" for name in needed] + ["  psycopg[binary], for PostgreSQL"] * postgres,
        "Set these variables:": list(_variables(config, result.secrets.origins)),
        "Not carried:": list(_by_reason(lost)),
        "Carried with a changed meaning:": list(_by_reason(changed)),
        "Also:": [line for note in result.notes for line in _wrapped(note)],
    }
    found = [f"Imported from a {source} file.{'' if lost else ' Every setting was carried.'}"]
    found += [line for title, body in sections.items() if body for line in ("", title, *body)]
    return [printable(line) for line in found]


def _variables(config: Table, origins: Mapping[str, str]) -> Iterator[str]:
    uses = [use for text in _texts(config) for use in VARIABLE.findall(text)]
    required = {name for name, default in uses if not default}
    for name in dict.fromkeys(name for name, _ in uses):
        origin = f": its value is in {origins[name]}" if name in origins else ""
        yield f"  {name}{'' if name in required else ' (optional)'}{origin}"


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts(item)
    elif isinstance(data, str):
        yield data


def _by_reason(paths: Mapping[str, list[str]]) -> Iterator[str]:
    for reason, listed in paths.items():
        yield from _wrapped(reason)
        yield from (f"      {path}" for path in _joined(listed))


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)


def _joined(paths: list[str]) -> Iterator[str]:
    """Paths that differ only in their first index become one, as in `model_list[0-2,5].x`."""
    indexes: dict[tuple[str, str], list[int]] = {}
    for path in paths:
        if found := re.fullmatch(r'([^"\[]*)\[(\d+)\](.*)', path):
            indexes.setdefault((found[1], found[3]), []).append(int(found[2]))
        else:
            yield path
    for (before, after), numbers in indexes.items():
        groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        runs = [[number for _, number in group] for _, group in groups]
        yield f"{before}[{','.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}]{after}"
