import re
from collections.abc import Iterator, Mapping
from typing import Any, Self
from urllib.parse import quote

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


class Headers(Mapping[str, str]):
    """Immutable headers with case-blind names. `raw` holds them as lower-case bytes."""

    __slots__ = ("raw",)

    def __init__(self, raw: dict[bytes, bytes]) -> None:
        self.raw = raw

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self:
        """Anything in a value that a header cannot hold is percent-encoded."""
        for name in headers:
            if not _NAME.fullmatch(name):
                start = _NAME.match(name)  # The rest may be a whole header line, with its key.
                raise ValueError(f"{name[: start.end() + 1 if start else 1] + '...'!r} is not a header name")
        return cls({name.lower().encode(): header_value(value) for name, value in headers.items()})

    def __or__(self, more: Mapping[str, str]) -> "Headers":
        return Headers(self.raw | Headers.of(more).raw)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.raw.get(name.lower().encode())
        return default if value is None else value.decode("latin-1")

    def __getitem__(self, name: str) -> str:
        return self.raw[name.lower().encode()].decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return iter(b" ".join(self.raw).decode("latin-1").split())

    def __len__(self) -> int:
        return len(self.raw)

    def __repr__(self) -> str:
        return f"Headers({', '.join(self)})"  # The values may be keys.


def header_value(text: str) -> bytes:
    if text.isascii() and text.isprintable():
        return text.strip().encode()
    return quote(text.strip(), safe=_PRINTABLE, errors="replace").encode()


NO_HEADERS = Headers({})
