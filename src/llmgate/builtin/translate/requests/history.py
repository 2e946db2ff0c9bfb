"""Builds chat messages that any template takes, such that each turn's extend the last's."""

from itertools import groupby

from msgspec import Struct

from llmgate import invalid
from llmgate.builtin.translate.hub import REASONING, SIGNED
from llmgate.builtin.translate.tools import invalid_arguments, parsed_arguments
from llmgate.protocol import Json, encode

Content = list[str | Json]
"""Texts, and chat's parts for anything else."""


class _Call(Struct):
    id: str
    name: str
    arguments: str
    result: Content | None = None


class _Turn(Struct):
    role: str
    content: Content = []
    reasoning: list[str] = []
    signed: list[Json] = []
    calls: list[_Call] = []
    afterword: Content = []
    """System messages that came after the calls."""
    answered: bool = False


class History:
    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._calls: dict[str, list[_Call]] = {}
        self._ids: set[str] = set()

    def system(self, content: Content) -> None:
        """Many templates refuse a late one, and at the top it would spoil the cache. So it joins its neighbour."""
        if not any(content):  # An empty one would still replace the template's own.
            return
        last = self._turns[-1] if self._turns else None
        if last and last.calls:
            last.afterword += content  # After a user's turn, templates drop the reasoning that led to the calls.
        elif all(isinstance(part, str) for part in content) and (last is None or last.role == "system"):
            self._turn("system").content += content
        else:
            self.user(content)

    def user(self, content: Content) -> None:
        self._turn("user").content += content

    def assistant(self, content: Content) -> None:
        self._turn("assistant").content += content

    def reasoning(self, text: str, signed: Json | None = None) -> None:
        turn = self._turn("assistant")
        turn.reasoning.append(text)
        turn.signed += [signed] if signed else []

    def call(self, call_id: str, name: str, arguments: str) -> None:
        if parsed_arguments(arguments) is None:
            arguments = encode(invalid_arguments(arguments)).decode()
        unique = call_id
        while unique in self._ids:
            unique = f"{call_id}_{len(self._ids)}" if unique == call_id else f"{unique}_"
        self._ids.add(unique)
        self._turn("assistant").calls.append(call := _Call(unique, name, arguments))
        self._calls.setdefault(call_id, []).append(call)

    def result(self, call_id: str, content: Content, place: str) -> None:
        """Results may come in any order, and a call may have several."""
        if not (calls := self._calls.get(call_id)):
            message = f"A tool result in `{place}` names the call {call_id[:100]!r}, which no earlier message made."
            error = invalid(message, place)
            error.summary = "A tool result names a call that no earlier message made."
            raise error
        call = next((call for call in calls if call.result is None), calls[-1])
        call.result = [*(call.result or ()), *content]
        self._turns[-1].answered = True

    @property
    def ends_with_assistant_text(self) -> bool:
        return bool(self._turns) and self._turns[-1].role == "assistant" and not self._turns[-1].calls

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        attached: Content = []
        for turn in self._turns:
            if attached and turn.role != "user":
                messages.append({"role": "user", "content": _spelled(attached)})
            content, attached = attached + turn.content if turn.role == "user" else turn.content, []
            messages.append(message := {"role": turn.role, "content": _spelled(content)})
            if turn.calls or turn.reasoning:
                message |= _of_assistant(turn)
                messages += _results(turn, attached)
        return [*messages, {"role": "user", "content": _spelled(attached)}] if attached else messages

    def _turn(self, role: str) -> _Turn:
        """Neighbours of one role are joined, since some templates want the roles to alternate."""
        if not self._turns or self._turns[-1].role != role or (self._turns[-1].answered and self._turns[-1].calls):
            self._turns.append(_Turn(role))
        return self._turns[-1]


def image_part(url: str, detail: object = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail in ("low", "high") else {})}


def file_part(data_url: str, name: str | None) -> Json:
    return {"type": "file", "file": {"filename": name or "document.pdf", "file_data": data_url}}


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def _of_assistant(turn: _Turn) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    fields = {REASONING: "".join(turn.reasoning), SIGNED: turn.signed, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _results(turn: _Turn, attached: Content) -> list[Json]:
    """A tool message can hold only text. The rest goes to `attached`, for a user message after the last of them."""
    texts = {}
    for call in turn.calls:
        if call.result is not None:
            texts[call.id] = [part for part in call.result if isinstance(part, str)]
            if media := [part for part in call.result if not isinstance(part, str)]:
                texts[call.id].append("[The rest of this result is attached to the next user message.]")
                attached += [f"Attached to the result of {call.name} ({call.id}):", *media]
    if texts and not attached and all(isinstance(part, str) for part in turn.afterword):
        texts[next(reversed(texts))] += map(str, turn.afterword)
    else:
        attached += turn.afterword
    return [{"role": "tool", "tool_call_id": call_id, "content": _joined(parts)} for call_id, parts in texts.items()]


def _spelled(content: Content) -> str | list[Json]:
    """Text alone is a string, however the client wrote it."""
    if len(content) == 1 and isinstance(content[0], str):
        return content[0]
    parts: list[Json] = []
    for is_text, run in groupby(content, key=lambda part: isinstance(part, str)):
        same = list(run)
        parts += [{"type": "text", "text": _joined(same)}] if is_text else [p for p in same if isinstance(p, dict)]
    if len(parts) > 1 or (parts and parts[0]["type"] != "text"):
        return [part for part in parts if part.get("text") != ""]
    return parts[0]["text"] if parts else ""


def _joined(texts: Content | list[str]) -> str:
    return "\n\n".join([text for text in texts if text and isinstance(text, str)])
