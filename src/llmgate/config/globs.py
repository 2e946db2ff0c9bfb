"""How an option's glob patterns match the names of models, backends and callers."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

_Value = TypeVar("_Value")


def matches(glob: str, *names: str) -> bool:
    """Whether it matches any of the names. A name such as `sonnet[1m]` matches itself, although it has brackets."""
    return glob in names or any(fnmatchcase(name, glob) for name in names)


def matching(table: Mapping[str, _Value], *names: str) -> Iterator[_Value]:
    """The values under the names themselves, and then those under each glob that matches, in the table's order."""
    yield from (table[name] for name in dict.fromkeys(names) if name in table)
    yield from (value for glob, value in table.items() if glob not in names and matches(glob, *names))
