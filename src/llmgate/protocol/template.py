"""Most chunks of a stream differ from an earlier one only in their text, and need not be parsed again.

Without this, a chunk costs 11% more CPU, or 42% more when its model is renamed (see docs/benchmarks.md).
"""

import re
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.events import Event
from llmgate.protocol.stream import EventReader

_IN_A_STRING = rb'(?:[^"\\]++|\\.)++'
_TEXT = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments|partial_json)": ?"(%b)"' % _IN_A_STRING
)
_ONLY_TEXT = re.compile(_IN_A_STRING)
_QUOTE, _CR, _LF = b'"\r\n'
# Some servers never repeat themselves, and making a template of each delta would only cost more.
_DELTAS_BETWEEN_TEMPLATES = 8


class TemplateReader(EventReader):
    """Gives the same events as its base."""

    template: "_Template | None" = None
    _next_template: int = 0

    def feed(self, chunk: bytes) -> Sequence[Event]:
        framer, meter = self._framer, self._meter
        if self.template is not None and (event := self.template.fill(chunk)) is not None:
            return (event,)
        deltas, received = meter.deltas, framer.feed(chunk) if chunk else framer.finish()
        shown = self._for_the_client(received)
        if meter.deltas - deltas != len(received) or not framer.between_events:
            self.template = None
        elif deltas >= self._next_template and len(shown) == 1 and received[0].raw == chunk:
            self.template = _Template.of(received[0], shown[0], framer.limit, meter)
            self._next_template = deltas + _DELTAS_BETWEEN_TEMPLATES
        return shown


class _Template(Struct, frozen=True, gc=False):
    """What stands around a delta's text as it comes, and as the client sees it."""

    _before: bytes
    _after: bytes
    _size: int
    _limit: int
    _shown_before: bytes | None
    """None if the client sees it as it comes."""
    _shown_after: bytes
    _data: slice
    _name: str | None
    _meter: Meter

    @classmethod
    def of(cls, received: Event, shown: Event, limit: int, meter: Meter) -> Self | None:
        """`limit` is the size of the largest event."""
        theirs, ours = _around_text(received), _around_text(shown)
        if theirs is None or ours is None or shown.data is None:
            return None
        start = shown.raw.index(shown.data)
        data = slice(start, start + len(shown.data) - len(shown.raw))
        before, after = (None, b"") if ours == theirs else ours
        return cls(*theirs, sum(map(len, theirs)), limit, before, after, data, shown.name, meter)

    def fill(self, chunk: bytes) -> Event | None:
        """The event to show for a chunk, if that is one whole event that fits. It is then counted."""
        text = chunk.removeprefix(self._before).removesuffix(self._after)
        if not self._size < self._size + len(text) == len(chunk) <= self._limit:
            return None
        if _LF in text or _CR in text or (_QUOTE in text and not _ONLY_TEXT.fullmatch(text)):
            return None  # It may be more than text.
        if self._shown_before is not None:
            chunk = self._shown_before + text + self._shown_after
        self._meter.deltas += 1
        return Event(chunk, chunk[self._data], self._name)


def _around_text(event: Event) -> tuple[bytes, bytes] | None:
    if not event.data or event.raw.count(event.data) != 1 or not (text := _TEXT.search(event.data)):
        return None
    start = event.raw.index(event.data)
    return event.raw[: start + text.start(1)], event.raw[start + text.end(1) :]
