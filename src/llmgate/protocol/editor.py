"""Edits the text and the tool calls of a stream. Each dialect's subclass knows where its events have them."""

import re
from collections.abc import Hashable, Iterable
from typing import Literal

from llmgate.protocol.blocks import REASONING_FIELDS, Block, Edit, Kind, edit_answer, remove_tokens
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json

Unit = Literal["word", "line", "whole"]
_UP_TO_LAST_BREAK = {"word": re.compile(r".*\s", re.DOTALL), "line": re.compile(r".*\n", re.DOTALL), "whole": None}
_FIELDS: dict[str, Kind] = {
    **dict.fromkeys(REASONING_FIELDS, "reasoning"),
    **dict.fromkeys(("content", "text", "response", "refusal"), "text"),
}


class Editor:
    """This base takes each event for a whole answer."""

    def __init__(self, edit: Edit, unit: Unit) -> None:
        self._edit, self._ready = edit, _UP_TO_LAST_BREAK[unit]
        self._held: dict[Hashable, list[str]] = {}

    def feed(self, event: Event) -> Iterable[Event]:
        """The events to send in its place."""
        if (data := event.json()) is None:
            return (event,)
        remove_tokens(data)
        return self._edited(event, data)

    def _edited(self, event: Event, data: Json) -> Iterable[Event]:
        edit_answer(data, self._edit)
        return (event.with_data(data),)

    def _release(self, key: Hashable, kind: Kind, piece: str = "", *, last: bool = False) -> str:
        """Adds a piece to the text held under `key`, and returns the whole units, edited."""
        found = self._ready.match(piece) if self._ready else None
        if not (last or found):
            self._held.setdefault(key, []).append(piece)
            return ""
        end = found.end() if found and not last else len(piece)
        block = Block(kind, "".join([*self._held.pop(key, ()), piece[:end]]))
        if not last:
            self._held[key] = [piece[end:]]
        if block.text:
            self._edit(block)
        return block.text

    def _release_fields(self, index: Hashable, delta: Json, *, last: bool) -> None:
        """For a delta that has the fields of a whole message. Reasoning ends where the text begins."""
        speaks = any(delta.get(name) for name, kind in _FIELDS.items() if kind == "text")
        for name, kind in _FIELDS.items():
            piece = delta.get(name)
            if isinstance(piece, str) or (piece is None and (index, name) in self._held):
                text = self._release((index, name), kind, piece or "", last=last or (speaks and kind == "reasoning"))
                if text or piece:
                    delta[name] = text
