"""Turns the chunks of a backend's stream into the events that the client is to see."""

from collections.abc import Sequence

from msgspec import Struct

from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.events import Event, Framer


class EventReader(Struct, eq=False):
    """Gives nothing from an error on, or after the end. The meter says whether either has come."""

    _framer: Framer
    _meter: Meter
    _dialect: Dialect
    _shown_model: str = ""
    _hides_usage: bool = False

    def feed(self, chunk: bytes) -> Sequence[Event]:
        """An empty chunk is the end. Raises `EventTooLargeError`."""
        return self._for_the_client(self._framer.feed(chunk) if chunk else self._framer.finish())

    def _for_the_client(self, received: list[Event]) -> list[Event]:
        meter, shown = self._meter, []
        for event in received:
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
        return self._dialect.without_usage(shown) if self._hides_usage else shown
