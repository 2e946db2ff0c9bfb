"""A multipart form. Its parts are kept as offsets, so that one field can change and nothing else."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from msgspec import UNSET
from multipart import MultipartError, MultipartSegment, PushMultipartParser

from llmgate.errors import invalid
from llmgate.protocol import estimate, jsontext
from llmgate.protocol.body import Body, refuse_ambiguous

MOST_PARTS = 1000
# `multipart` ends an unquoted value at its first `=` or `[`, which clients do put in boundaries and names.
_PARAMETER = re.compile(r""";\s*+([^;=\s]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^;]*+))""")


class _Part(NamedTuple):
    name: str
    start: int
    content: int
    end: int


class FormBody(Body):
    def __init__(self, raw: bytes, content_type: bytes) -> None:
        super().__init__(raw, content_type)
        if not (boundary := content_type_parameter(content_type, "boundary").encode("latin-1")):
            raise invalid("The form's Content-Type names no boundary.")
        self._delimiter = b"--" + boundary
        try:
            self._parts = list(self._split(boundary))
        except MultipartError as error:
            raise invalid(f"The form is malformed or cut short: {error.args[0]}.") from None
        if raw.count(self._delimiter) != len(self._parts) + 1:  # A lenient server would find more parts than we did.
            raise invalid("The form has its boundary inside a part, or parts after its closing boundary.")
        refuse_ambiguous([part.name for part in self._parts])

    def _split(self, boundary: bytes) -> Iterator[_Part]:
        start = self.raw.find(self._delimiter)
        parser = PushMultipartParser(boundary, max_header_size=8192, max_header_count=32, header_charset="latin-1")
        with parser:
            segments = (event for event in parser.parse(self.raw) if isinstance(event, MultipartSegment))
            found = list(islice(segments, MOST_PARTS + 1))
            if len(found) > MOST_PARTS:
                raise invalid(f"The form has more than {MOST_PARTS} parts.")
        for segment in found:
            content = self.raw.index(b"\r\n\r\n", start) + 4
            yield _Part(_only_name(segment), start, content, content + segment.size)
            start = content + segment.size + 2

    def __contains__(self, name: str) -> bool:
        return any(part.name == name for part in self._parts)

    def view(self, name: str) -> memoryview | None:
        return next((memoryview(self.raw)[p.content : p.end] for p in self._parts if p.name == name), None)

    def get(self, name: str, default: Any = None) -> Any:
        if (value := self.view(name)) is None:
            return default
        try:
            text = str(value, "utf-8")
        except UnicodeDecodeError:
            raise invalid(f"The form's `{name}` is not valid UTF-8. Use UTF-8.", param=name) from None
        if name == "stream":
            return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
        return int(text) if name == "n" and text.isdecimal() and len(text) < 20 else text

    def tokens(self) -> int:
        return min(estimate.tokens(len(self.raw)), estimate.MEDIA_TOKENS)

    def edited(self, changes: Mapping[str, Any]) -> Body:
        view = memoryview(self.raw)
        first = self.raw.find(self._delimiter)
        pieces: list[bytes | memoryview] = [view[:first]]
        for name, value in changes.items():
            if value is not UNSET and name not in self:
                head = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'
                pieces += (self._delimiter, head.encode(), self._content(value), b"\r\n")
        for part in self._parts:
            if part.name not in changes:
                pieces.append(view[part.start : part.end + 2])
            elif changes[part.name] is not UNSET:
                pieces += (view[part.start : part.content], self._content(changes[part.name]), b"\r\n")
        pieces.append(view[self._parts[-1].end + 2 if self._parts else first :])
        return FormBody(b"".join(pieces), self.content_type)

    def _content(self, value: Any) -> bytes:
        content = value.encode() if isinstance(value, str) else jsontext.encode(value)
        if self._delimiter in content:
            raise invalid("A field of the form would contain its boundary.")
        return content


def content_type_parameter(content_type: bytes, name: str) -> str:
    return next((value for key, value in _parameters(content_type.decode("latin-1")) if key == name), "")


def _parameters(header: str) -> list[tuple[str, str]]:
    found = _PARAMETER.findall(header)
    return [(key.lower(), re.sub(r"\\(.)", r"\1", quoted) or bare.strip()) for key, quoted, bare in found]


def _only_name(segment: MultipartSegment) -> str:
    """Servers disagree on which of two names counts, and on whether `name*` is one."""
    dispositions = [value for header, value in segment.headerlist if header == "Content-Disposition"]
    names = [pair for pair in _parameters(dispositions[0]) if pair[0].partition("*")[0] == "name"]
    if len(dispositions) != 1 or [key for key, _ in names] != ["name"]:
        raise invalid("Each part of the form must have exactly one name.")
    return names[0][1]
