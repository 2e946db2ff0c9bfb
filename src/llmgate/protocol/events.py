"""Cuts streams into whole events: server-sent events, and lines of JSON."""

import re
from typing import Any, Self

from msgspec import Struct

from llmgate.protocol import jsontext

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"

_BLANK_LINE = re.compile(rb"(?:\r\n|\r(?!\n)|\n)(?:\r\n|\r|\n)")
_TWO_LF = re.compile(rb"\n\n")  # Far quicker, where there is no CR.
_CR = ord("\r")
_BOM = b"\xef\xbb\xbf"


class Event(Struct, frozen=True, gc=False):
    """One event. `raw` is its bytes on the wire; `data` is None for a comment."""

    raw: bytes
    data: bytes | None = None
    name: str | None = None

    @classmethod
    def sse(cls, data: Any, name: str | None = None) -> Self:
        """An event whose data is these bytes, or this value as JSON."""
        payload = data if isinstance(data, bytes) else jsontext.encode(data)
        head = b"event: %b\n" % name.encode() if name else b""
        return cls(b"%bdata: %b\n\n" % (head, b"\ndata: ".join(payload.splitlines())), payload, name)

    @classmethod
    def line(cls, data: Any) -> Self:
        payload = data if isinstance(data, bytes) else jsontext.encode(data)
        return cls(payload + b"\n", payload)

    @classmethod
    def comment(cls, text: str) -> Self:
        return cls(b"".join(b": %b\n" % line for line in text.encode().splitlines() or [b""]) + b"\n")

    def json(self) -> dict[str, Any] | None:
        """The data as an object, or None where it is not one, as for a comment or `[DONE]`."""
        if self.data is None or self.data == b"[DONE]":
            return None
        try:
            value = jsontext.loads(self.data)
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def with_data(self, data: Any) -> "Event":
        """The same kind of event, with other data."""
        return Event.line(data) if self.raw.lstrip().startswith(b"{") else Event.sse(data, self.name)


DONE = Event.sse(b"[DONE]")


class EventTooLargeError(ValueError):
    pass


class Framer:
    """Takes a stream in chunks cut anywhere and gives whole events, in time linear in its length."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._pending = bytearray()
        self._after_cr = False

    @property
    def between_events(self) -> bool:
        return not (self._pending or self._after_cr)

    def feed(self, chunk: bytes) -> list[Event]:
        line, _, rest = chunk.partition(b"\n")
        alone = rest == b"\n" and not self._pending and len(chunk) <= self.limit
        if alone and line[:6] == b"data: " and _CR not in line:  # As nearly every chunk is.
            self._after_cr = False
            return [Event(chunk, line[6:])]
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]  # The rest of a CRLF that closed the last event.
            self._after_cr = False
        pending, events, start = self._pending, [], 0
        searched = max(len(pending) - 2, 0)
        pending += chunk
        blank_line = _TWO_LF if pending.find(_CR, searched) < 0 else _BLANK_LINE
        for blank in list(blank_line.finditer(pending, searched)):
            self._check(blank.end() - start)
            raw = bytes(pending[start : blank.end()])
            start = blank.end()
            self._after_cr = start == len(pending) and raw.endswith(b"\r")
            # Go on as if its LF had come too, since clients wait to see what follows a CR.
            events.append(_parse(raw + b"\n" if raw.endswith(b"\r") else raw))
        del pending[:start]
        if pending:
            self._after_cr = False
        self._check(len(pending))
        return events

    def finish(self) -> list[Event]:
        """The last event, if the stream ended with it whole but not closed."""
        events = self.feed(b"\n\n") if self._pending.strip() else []
        return [event for event in events if event.data == b"[DONE]" or event.json() is not None]

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise EventTooLargeError


class LineFramer(Framer):
    def feed(self, chunk: bytes) -> list[Event]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._pending:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        self._pending += rest
        self._check(max([len(self._pending), *map(len, lines)]))
        return [Event(line + b"\n", line.strip() or None) for line in lines]


def _parse(raw: bytes) -> Event:
    data, name, has_id = [], None, False
    for line in raw.removeprefix(_BOM).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip().decode(errors="replace")
        elif field in (b"error", b'{"error"'):  # Older llama.cpp has a field for it, and some proxies write bare JSON.
            data, name = [value.strip() if field == b"error" else line], "error"
        has_id |= field == b"id"
    if has_id:  # Once OpenAI's SDK has seen an id, it fails on the next comment, and so on a heartbeat.
        raw = b"".join(line for line in raw.splitlines(keepends=True) if not line.startswith(b"id:"))
    return Event(raw, b"\n".join(data) if data else None, name)
