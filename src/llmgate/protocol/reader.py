"""Turns the chunks of a backend's stream into the events that the client is to see."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import UNSET, Struct

from llmgate.protocol import jsontext
from llmgate.protocol.dialects import Dialect
from llmgate.protocol.events import Event, Framer
from llmgate.protocol.meters import Meter
from llmgate.protocol.stencil import Stencil

_DELTAS_BETWEEN_STENCILS = 8  # Some servers never repeat themselves, and a stencil of each delta would only cost more.


class Reader(Struct, eq=False):
    """Gives nothing from an error on, or after the end. The meter says whether either has come."""

    _framer: Framer
    _meter: Meter
    _dialect: Dialect
    _shown_model: str = ""
    _hides_usage: bool = False
    _stencil: Stencil | None = None
    _next_stencil: int = 0

    def repeat(self, chunk: bytes) -> Sequence[Event] | None:
        """What `feed` would give, if the chunk is one more delta like an earlier one."""
        if self._stencil is None or (event := self._stencil.fill(chunk)) is None:
            return None
        self._meter.deltas += 1
        return (event,)

    def feed(self, chunk: bytes) -> list[Event]:
        """An empty chunk is the end. Raises `EventTooLargeError`."""
        framer, meter, deltas = self._framer, self._meter, self._meter.deltas
        came = framer.feed(chunk) if chunk else framer.finish()
        shown = []
        for event in came:
            if event.data is None:
                shown.append(event)
                continue
            meter.see(event.data)
            if meter.error or event.name == "error":
                meter.error = meter.error or event.json() or "It gave no reason."
                break
            if self._shown_model:
                renamed = self._dialect.rename(event.data, self._shown_model)
                event = event if renamed is event.data else event.with_data(renamed)
            shown.append(event)
            if meter.ended:
                break
        if self._hides_usage:
            shown = _without_usage(shown)
        if meter.deltas - deltas != len(came) or not framer.between_events:
            self._stencil = None
        elif deltas >= self._next_stencil and len(shown) == 1 and came[0].raw == chunk:
            self._stencil = Stencil.cut(came[0], shown[0], framer.limit)
            self._next_stencil = deltas + _DELTAS_BETWEEN_STENCILS
        return shown


def _without_usage(events: list[Event]) -> list[Event]:
    """Usage comes in a chunk with no choices, and OpenAI puts a null one in every other."""
    shown = []
    for event in events:
        if event.data is None or b'"usage"' not in event.data or "usage" not in (chunk := event.json() or {}):
            shown.append(event)
        elif chunk.get("choices") or not chunk["usage"]:
            shown.append(event.with_data(jsontext.replace_at(event.data, ("usage",), UNSET)))
    return shown
