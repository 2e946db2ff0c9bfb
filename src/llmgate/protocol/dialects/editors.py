"""Where each dialect's events have their text and tool calls. A tool call is held until it is whole."""

from collections.abc import Iterable, Iterator

from llmgate.protocol import jsontext
from llmgate.protocol.blocks import Block, Edit, Kind, edit_answer
from llmgate.protocol.dialects.completions import add_tool_call, choices_of
from llmgate.protocol.editor import Editor, Unit
from llmgate.protocol.events import DONE, Event
from llmgate.protocol.jsontext import Json

_BLOCKS: dict[str, Kind] = {"text": "text", "thinking": "reasoning"}


class ChatEditor(Editor):
    def __init__(self, edit: Edit, unit: Unit) -> None:
        super().__init__(edit, unit)
        self._calls: dict[int, list[Json]] = {}
        self._functions: dict[int, list[Json]] = {}
        """Calls in the form that came before `tool_calls`."""
        self._open: dict[int, Json] = {}
        """For each choice that has not finished, an empty chunk."""

    def feed(self, event: Event) -> Iterable[Event]:
        if event.data != DONE.data:
            return super().feed(event)
        for chunk in (rest := list(self._open.values())):  # Some servers give no finish reason.
            self._edit_choice(chunk["choices"][0], last=True)
        return [*map(Event.sse, rest), event]

    def _edited(self, event: Event, data: Json) -> Iterable[Event]:
        for choice in choices_of(data):
            index, last = choice.get("index", 0), bool(choice.get("finish_reason"))
            self._open[index] = data | {"choices": [{"index": index, **({"delta": {}} if "delta" in choice else {})}]}
            self._edit_choice(choice, last=last)
            if last:
                del self._open[index]
        return (event.with_data(data),)

    def _edit_choice(self, choice: Json, *, last: bool) -> None:
        index, delta = choice.get("index", 0), choice
        if "text" not in choice:
            delta = choice["delta"] = choice.get("delta") or {}
        if isinstance(delta.get("content"), list):
            _flatten(delta)
        self._release_fields(index, delta, last=last)
        edit_answer(delta.get("audio"), self._edit)
        if function := delta.pop("function_call", None):
            add_tool_call(self._functions.setdefault(index, []), {"index": 0, "function": function})
        if last and (functions := self._functions.pop(index, None)):
            edit_answer({"tool_calls": functions}, self._edit)
            delta["function_call"] = functions[0]["function"]
        for piece in delta.pop("tool_calls", None) or ():
            add_tool_call(self._calls.setdefault(index, []), {"index": 0} | piece)
        if last and (calls := self._calls.pop(index, None)):
            edit_answer({"tool_calls": calls}, self._edit)
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]


def _flatten(delta: Json) -> None:
    """Mistral writes a delta's text and reasoning as a list of parts."""
    parts = [part for part in delta["content"] if isinstance(part, dict)]
    delta["content"] = "".join(part.get("text", "") for part in parts)
    if thought := "".join(inner.get("text", "") for part in parts for inner in part.get("thinking") or ()):
        delta["reasoning_content"] = thought


class OllamaEditor(Editor):
    def _edited(self, event: Event, data: Json) -> Iterable[Event]:
        delta = data["message"] if isinstance(data.get("message"), dict) else data
        self._release_fields(0, delta, last=bool(data.get("done")))
        edit_answer({"tool_calls": delta.get("tool_calls")}, self._edit)
        return (event.with_data(data),)


class LlamaEditor(Editor):
    def _edited(self, event: Event, data: Json) -> Iterable[Event]:
        self._release_fields(str(data.get("index")), data, last=data.get("stop") is True)
        return (event.with_data(data),)


class MessagesEditor(Editor):
    def __init__(self, edit: Edit, unit: Unit) -> None:
        super().__init__(edit, unit)
        self._texts: dict[int, str] = {}
        """The type of each open block of text or thinking."""
        self._calls: dict[int, tuple[Json, list[str]]] = {}

    def _edited(self, event: Event, data: Json) -> Iterator[Event]:
        step, index, delta = data.get("type"), data.get("index", -1), data.get("delta") or {}
        if step == "content_block_start":
            yield from self._start(index, data)
        elif index in self._calls and step == "content_block_delta":
            self._calls[index][1].append(delta.get("partial_json", ""))
        elif index in self._texts and self._texts[index] in delta:
            yield from self._text(index, delta[self._texts[index]])
        elif step == "message_delta":  # Anthropic does not stop a block that its token cap has cut.
            for index in [*self._calls, *self._texts]:
                yield from self._flush(index)
            yield event
        else:
            yield from self._flush(index) if step == "content_block_stop" or "signature" in delta else ()
            yield event

    def _start(self, index: int, data: Json) -> Iterator[Event]:
        block = data["content_block"]
        if "input" in block:
            self._calls[index] = data, []
        elif (name := block.get("type")) in _BLOCKS:
            self._texts[index] = name
            yield Event.sse(data | {"content_block": block | {name: ""}}, data["type"])
            yield from self._text(index, block.get(name, ""))
        else:
            edit_answer(block, self._edit)
            yield Event.sse(data, data["type"])

    def _flush(self, index: int) -> Iterator[Event]:
        if index in self._texts:
            yield from self._text(index, last=True)
        elif index in self._calls:
            start, pieces = self._calls.pop(index)
            block = start["content_block"]
            call = Block("tool_call", "".join(pieces) or jsontext.encode(block["input"]).decode(), block["name"])
            self._edit(call)
            yield Event.sse(start | {"content_block": block | {"name": call.name, "input": {}}}, start["type"])
            yield _block_delta(index, {"type": "input_json_delta", "partial_json": call.text})

    def _text(self, index: int, piece: str = "", *, last: bool = False) -> Iterator[Event]:
        name = self._texts[index]
        if text := self._release(index, _BLOCKS[name], piece, last=last):
            yield _block_delta(index, {"type": f"{name}_delta", name: text})


def _block_delta(index: int, delta: Json) -> Event:
    return Event.sse({"type": "content_block_delta", "index": index, "delta": delta}, "content_block_delta")
