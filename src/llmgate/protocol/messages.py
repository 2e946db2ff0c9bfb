"""A request's prompt as a list of messages, whatever its dialect. What a message does not show stays as it was."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct

from llmgate.protocol.blocks import Block, Place, places
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.operation import ANY_PROMPT, Operation
from llmgate.protocol.jsontext import Json

_OTHER_TEXT = ("input", "prompt", "suffix", "input_suffix", "query", "documents", "content", "prediction")
_ROLES = {"reasoning": "assistant", "tool_call": "assistant", "tool_result": "tool", "text": "user"}


class _Source(Struct, frozen=True):
    field: str
    box: list[Any]
    """Holds the client's own value, so that a string can be replaced too."""
    places: list[Place]
    listed: bool
    """Whether it is one entry of its field, and not all of it."""


class Message:
    """One message. `Message(role, text)` makes a new one."""

    def __init__(self, role: str, text: str = "", source: _Source | None = None) -> None:
        self.role, self.source = role, source
        self.blocks = tuple(place.read() for place in source.places) if source else (Block("text", text),)

    @property
    def text(self) -> str:
        return "\n".join(block.text for block in self.blocks if block.kind in ("text", "tool_result"))

    def __repr__(self) -> str:
        return f"<Message {self.role} of {len(self.blocks)} blocks>"


def read_messages(operation: Operation, body: Body) -> list[Message]:
    messages, system, lists = [], _system_fields(operation), _described(operation).messages
    for field in _fields(operation, body):
        value = body.get(field)
        listed = field in lists and isinstance(value, list)
        for box in [[item] for item in value] if listed else [[value]]:
            found = list(places(box, 0))
            stated = box[0].get("role") if isinstance(box[0], dict) else None
            role = "system" if field in system else stated or _ROLES[found[0].kind if found else "text"]
            messages.append(Message(str(role), source=_Source(field, box, found, listed)))
    return messages


def write_messages(operation: Operation, body: Body, messages: Sequence[Message]) -> Json:
    """The fields to change. Raises `ValueError` for a new message that the request has no place for."""
    main = next((name for name in operation.messages if name in body or name == "messages"), None)
    system, values = next(iter(_system_fields(operation)), None), dict[str, list[Any]]()
    whole, leading = set(), True
    for message in messages:
        leading &= message.role == "system"
        if source := message.source:
            for place, block in zip(source.places, message.blocks, strict=True):
                place.write(block)
            values.setdefault(source.field, []).append(source.box[0])
            whole |= set() if source.listed else {source.field}
        elif leading and system and operation.has_prompt:
            values.setdefault(system, []).append(message.text)
        elif main:
            values.setdefault(main, []).append({"role": message.role, "content": message.text})
        else:
            raise ValueError(f"this request has no place for another {message.role} message")
    changes: Json = {name: [] if name == main else UNSET for name in _fields(operation, body)}
    for name, listed in values.items():
        if name == system:
            changes[name] = _joined_system(listed)
        elif name in whole and len(listed) == 1:
            changes[name] = listed[0]
        else:
            changes[name] = [{"role": "user", "content": v} if name in whole and type(v) is str else v for v in listed]
    return {name: value for name, value in changes.items() if value != body.get(name, UNSET)}


def _described(operation: Operation) -> Operation:
    return operation if operation.has_prompt else ANY_PROMPT


def _system_fields(operation: Operation) -> list[str]:
    return [name for name in _described(operation).preamble if name != "tools"]


def _fields(operation: Operation, body: Body) -> list[str]:
    known = _described(operation)
    names = dict.fromkeys((*_system_fields(operation), *known.messages, *known.text, *_OTHER_TEXT))
    # Ollama reads a field in any letter case, so an edit must reach those too.
    return [found for name in names for found in body.spellings([name]) if bytes(body.view(found) or b"") != b"null"]


def _joined_system(values: list[Any]) -> Any:
    if all(isinstance(value, str) for value in values):
        return "\n\n".join(values)
    return [block for v in values for block in (v if isinstance(v, list) else [{"type": "text", "text": v}])]
