"""Turns tokens into text that is safe to send: whole characters, and no part of a stop sequence."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes each token behind the one before it, since a tokenizer may drop the space that starts a text."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._sent: list[int] = []
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._sent, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        return self._decode(self._sent + self._waiting)[len(self._decode(self._sent)) :]


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str, *, last: bool = False) -> str:
        """The text that is now known to come before any stop sequence."""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
