"""Turns the chunks of a backend's stream into the events that the client is to see."""

from collections.abc import Sequence

from msgspec import Struct

from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.events import Event, Framer


class EventReader(Struct, eq=False):
    """Gives nothing from an error on, or after the end. The meter says whether either has come."""

    _framer: Framer
    _meter: Meter
    _dialect: Dialect
    _shown_model: str = ""
    _asked_usage_of: Body | None = None
    """The client's body, if the gateway added a request for usage to it."""

    def feed(self, chunk: bytes) -> Sequence[Event]:
        """An empty chunk is the end. Raises `EventTooLargeError`."""
        return self._for_the_client(self._framer.feed(chunk) if chunk else self._framer.finish())

    def _for_the_client(self, received: list[Event]) -> list[Event]:
        meter, shown = self._meter, []
        for event in received:
            if not (event.data or event.name == "error") or event.name == "ping":
                shown.append(event)
                continue
            meter.see(received_data := event.data or b"")
            if event.name == "error":
                meter.error = (
                    meter.error or event.json() or received_data.decode(errors="replace") or "It gave no reason."
                )
            elif meter.garbled and meter.marks_its_end:
                meter.error = "its stream has an event that is not JSON"
            if meter.error:
                break
            data: bytes | None = event.data
            if self._shown_model:
                data = self._dialect.rename(received_data, self._shown_model)
            if data and self._asked_usage_of is not None:
                data = self._dialect.without_usage(data, self._asked_usage_of)
            if data is not None:
                shown.append(event if data is event.data else event.with_data(data))
            if meter.ended:
                break
        return shown
