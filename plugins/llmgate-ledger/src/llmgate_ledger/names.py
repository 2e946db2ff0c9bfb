"""Names that other parties chose: how they are stored, and how the options match them."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

Value = TypeVar("Value")

LONGEST_NAME = 400
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def storable(name: str) -> str:
    """A name that every database can index, and that holds no terminal escape. A digest keeps changed names apart."""
    if len(name) <= LONGEST_NAME and not _UNSAFE.search(name):
        return name
    escaped = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], name[:LONGEST_NAME])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{escaped[: LONGEST_NAME - 17]}~{digest}"


def matching(options: Mapping[str, Value], *names: str) -> Iterator[Value]:
    """The values under one of these names, and then those of each glob that fits one."""
    yield from (options[name] for name in names if name in options)
    yield from (value for glob, value in options.items() if any(fnmatchcase(name, glob) for name in names))


def unmatched(globs: Iterable[str], names: Collection[str]) -> list[str]:
    return [glob for glob in globs if glob not in names and not any(fnmatchcase(name, glob) for name in names)]
