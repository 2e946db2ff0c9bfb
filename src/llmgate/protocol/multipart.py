"""Finds the parts of a form without copying them, so that one field can change and nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any, NamedTuple

from msgspec import UNSET

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body, invalid, refuse_ambiguous

MOST_PARTS = 1000
_MOST_HEADER_BYTES = 8192


class _Part(NamedTuple):
    name: str
    start: int
    content: int
    end: int


class MultipartBody(Body):
    __slots__ = ("_delimiter", "_parts")

    def __init__(self, raw: bytes, content_type: bytes) -> None:
        super().__init__(raw, content_type)
        boundary = content_type_parameter(content_type, "boundary")
        if not boundary:
            raise invalid("The form's Content-Type names no boundary.")
        self._delimiter = b"--" + boundary.encode("latin-1", "replace")
        self._parts = list(self._split())
        refuse_ambiguous([part.name for part in self._parts])

    def _split(self) -> Iterator[_Part]:
        raw, delimiter = self.raw, self._delimiter
        start = raw.find(delimiter)
        for _ in range(MOST_PARTS + 1):
            after = start + len(delimiter)
            if start >= 0 and raw.startswith(b"--", after):
                if raw.find(delimiter, after) >= 0:
                    raise invalid("The form has parts after its closing boundary.")
                return
            blank = raw.find(b"\r\n\r\n", after, after + _MOST_HEADER_BYTES)
            end = raw.find(b"\r\n" + delimiter, blank + 2)
            if min(start, blank, end) < 0 or raw.find(delimiter, after, end) >= 0:
                raise invalid("The form is malformed or cut short.")
            yield _Part(_field_name(raw[after:blank].lstrip()), start, min(blank + 4, end), end)
            start = end + 2
        raise invalid(f"The form has more than {MOST_PARTS} parts.")

    def __contains__(self, name: str) -> bool:
        return any(part.name == name for part in self._parts)

    def view(self, name: str) -> memoryview | None:
        return next((memoryview(self.raw)[p.content : p.end] for p in self._parts if p.name == name), None)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.view(name)
        if value is None:
            return default
        text = str(value, "utf-8", "replace")
        if name == "stream":
            return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
        return int(text) if name == "n" and text.isdecimal() and len(text) < 20 else text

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
        return MultipartBody(b"".join(pieces), self.content_type)

    def _content(self, value: Any) -> bytes:
        content = value.encode() if isinstance(value, str) else jsontext.encode(value)
        if self._delimiter in content:
            raise invalid("A field of the form would contain its boundary.")
        return content


def content_type_parameter(content_type: bytes, name: str) -> str:
    message = Message()
    message["content-type"] = content_type.decode("latin-1")
    return collapse_rfc2231_value(message.get_param(name, ""))


def _field_name(head: bytes) -> str:
    headers = BytesHeaderParser().parsebytes(head)
    names = [value for key, value in headers.get_params([], "content-disposition") if key.lower() == "name"]
    if len(names) != 1 or len(headers.get_all("content-disposition", [])) != 1:
        raise invalid("Each part of the form must have exactly one name.")
    return collapse_rfc2231_value(names[0])
