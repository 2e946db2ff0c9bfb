"""Edits a Responses stream, which says each text again in the events that end its part, its item and the response."""

from collections.abc import Iterable, Iterator

from llmgate.protocol.blocks import Block, Edit, Kind, edit_answer
from llmgate.protocol.editor import Editor, Unit
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json

_TEXTS: dict[str, Kind] = {
    **dict.fromkeys(("response.output_text", "response.refusal"), "text"),
    **dict.fromkeys(("response.reasoning", "response.reasoning_text", "response.reasoning_summary_text"), "reasoning"),
}
_CALLS = {"response.function_call_arguments": "arguments", "response.custom_tool_call_input": "input"}
_CALL_ITEMS = {
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
_ENDS = ("response.completed", "response.incomplete")


class ResponsesEditor(Editor):
    def __init__(self, edit: Edit, unit: Unit) -> None:
        super().__init__(edit, unit)
        self._number: int | None = None
        self._open: dict[str, tuple[Json, list[str], list[str]]] = {}
        """For each text that is being streamed: a delta of it, and its pieces before and after the edit."""
        self._calls: dict[str, Json] = {}
        """The event that began each tool call which is held."""
        self._known: dict[tuple[bool, str, str], Block] = {}
        """What each whole block became, so that it is edited only once."""

    def _edited(self, event: Event, data: Json) -> Iterable[Event]:
        events = []
        if self._number is None:  # A stream may be read from its middle.
            self._number = first - 1 if type(first := data.get("sequence_number")) is int else -1
        for fields in self._steps(data):
            self._number += 1
            events.append(Event.sse(fields | {"sequence_number": self._number}, fields.get("type")))
        return events

    def _steps(self, data: Json) -> Iterator[Json]:
        (subject, _, step), item = str(data.get("type")).rpartition("."), data.get("item") or {}
        if step == "delta" and subject in _TEXTS:
            yield from self._text(data, _TEXTS[subject])
        elif step == "added" and item.get("type") in _CALL_ITEMS:
            self._calls[str(item.get("call_id"))] = data
        elif subject not in _CALLS:
            if step == "done" or data.get("type") in _ENDS:
                yield from self._end_texts(str(data.get("item_id") or item.get("id") or ""))
            self._repeat(data, _TEXTS.get(subject))
            if added := self._calls.pop(str(item.get("call_id")), None):
                yield from _call_steps(added, item)
            yield data

    def _text(self, data: Json, kind: Kind) -> Iterator[Json]:
        key = str([data.get(name) for name in ("item_id", "type", "content_index", "summary_index")])
        _, before, after = self._open.setdefault(key, (data, [], []))
        before.append(data["delta"])
        if text := self._release(key, kind, data["delta"]):
            after.append(text)
            yield data | {"delta": text}

    def _end_texts(self, item_id: str) -> Iterator[Json]:
        for key, (delta, before, after) in list(self._open.items()):
            if item_id in ("", delta.get("item_id")):
                kind = _TEXTS[self._open.pop(key)[0]["type"].removesuffix(".delta")]
                rest = self._release(key, kind, last=True)
                self._known[False, "", "".join(before)] = Block(kind, "".join([*after, rest]))
                if rest:
                    yield delta | {"delta": rest}

    def _repeat(self, data: Json, kind: Kind | None) -> None:
        if kind:
            edit_answer(data, self._as_before)
        for name in ("part", "item", "response"):
            edit_answer(data.get(name), self._as_before)

    def _as_before(self, block: Block) -> None:
        key = block.kind == "tool_call", block.name, block.text
        if key in self._known:
            block.text, block.name = self._known[key].text, self._known[key].name
        else:
            self._edit(block)
            self._known[key] = block


def _call_steps(added: Json, item: Json) -> Iterator[Json]:
    field = _CALLS[subject := _CALL_ITEMS[item["type"]]]
    place = {"item_id": item.get("id", ""), "output_index": added.get("output_index", 0)}
    yield added | {"item": added["item"] | {"name": item.get("name"), field: ""}}
    yield place | {"type": f"{subject}.delta", "delta": item.get(field, "")}
    yield place | {"type": f"{subject}.done", "name": item.get("name"), field: item.get(field, "")}
