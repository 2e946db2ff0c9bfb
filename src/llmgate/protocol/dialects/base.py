"""What a dialect knows. The defaults are OpenAI's, which the others vary."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from msgspec import UNSET

from llmgate.errors import GatewayError
from llmgate.protocol import jsontext
from llmgate.protocol.blocks import Block, places
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.completions import usage_object
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.dialects.operation import ANY_PROMPT, Operation
from llmgate.protocol.editor import Editor
from llmgate.protocol.events import SSE, Event
from llmgate.protocol.jsontext import Json
from llmgate.protocol.overflow import Overflow
from llmgate.record import Usage

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
Place = tuple[str, str | None]
"""A top-level field, and the member within it if there is one."""


def at_top(*names: str) -> dict[str, Place]:
    return {name: (name, None) for name in names}


class Beats:
    """The keep-alive events of one stream."""

    edits_events = False
    """Whether the backend's events must go through `edit`, to fit around the beats."""
    alias: tuple[str, str] | None = None
    """An id that a beat gave the answer, and the backend's own id for it."""

    def __init__(self, beat: bytes) -> None:
        self._beat = beat

    def beat(self) -> bytes:
        return self._beat

    def edit(self, event: Event) -> Event | None:
        """None leaves the event out."""
        return event

    def number(self, event: Event) -> Event:
        """For each event as it is written, since plugins further out may hold events back or add some."""
        return event


class Dialect:
    """One API's requests, answers, streams and errors."""

    name: ClassVar[str]
    operations: ClassVar[Mapping[str, Operation]] = {}
    """By the path that a backend has it at."""
    default_operation: ClassVar[Operation] = ANY_PROMPT
    """For any other path, such as a plugin's own route."""
    meter: ClassVar[type[Meter]] = Meter
    editor: ClassVar[type[Editor]] = Editor
    stream_type: ClassVar[str] = SSE
    envelope: ClassVar[str | None] = None
    """The member under which some events carry the answer's id and model."""
    previous_id_field: ClassVar[str | None] = None
    """The field in which a request names an earlier answer that the backend has stored."""
    settings: ClassVar[Mapping[str, Place] | None] = None
    """Where it has each setting, by chat's name or else its own. None is any name, at the top level."""
    reshaped: ClassVar[Mapping[str, Place]] = {}
    """Where it has those whose values have another form than chat's. They can be found and removed, but not set."""

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    # Requests.

    def prompt_parts(self, operation: Operation, body: Body) -> tuple[list[Any], int]:
        return operation.prompt_parts(body)

    def takes_setting(self, name: str) -> bool:
        """Whether it has a place for the setting, in the form that chat gives it."""
        return self.settings is None or name in self.settings

    def setting(self, body: Body, name: str) -> Any:
        outer, inner = self._place_of(name)
        value = body.get(outer)
        return value if inner is None else value.get(inner) if isinstance(value, dict) else None

    def setting_changes(self, body: Body, name: str, value: Any) -> Json:
        """The top-level fields to change. Ollama reads a field in any letter case, so other spellings go."""
        outer, inner = self._place_of(name)
        changes: Json = dict.fromkeys(body.spellings([outer.casefold(), name.casefold()]), UNSET)
        if inner is not None:
            held = old if isinstance(old := body.get(outer), dict) else {}
            others = {key: item for key, item in held.items() if key.casefold() != inner}
            value = (others if value is None else others | {inner: value}) or None
        return changes if value is None else changes | {outer: value}

    def end_user(self, body: Body) -> str:
        if not body.views(("user", "metadata", "safety_identifier")):
            return ""
        value = self.setting(body, "user") or body.get("safety_identifier")
        return value[:1000] if isinstance(value, str) else ""

    def _place_of(self, name: str) -> Place:
        return (self.settings or {}).get(name) or self.reshaped.get(name) or (name, None)

    def knows_answer_count(self, body: Body) -> bool:
        """Whether a server makes no more answers than the request's choices times its prompts."""
        return body.get("best_of") in (None, 1)

    def asking_for_usage(self, body: Body, *, silent_stream: bool) -> Json | None:
        """The fields that make the answer report its usage, if it would not. A silent stream does so only if asked."""
        return None

    # Answers.

    def without_usage(self, data: bytes, body: Body) -> bytes | None:
        """Takes out of a plain answer or an event what `asking_for_usage` added to `body`. None drops the event."""
        return data

    def usage_of(self, answer: bytes) -> Usage:
        """What a plain answer reports. A count that it lacks is 0."""
        (meter := self.meter()).see_whole(answer)
        prompt, completion = meter.prompt_tokens or 0, meter.completion_tokens or 0
        return Usage(prompt, completion, meter.cached_tokens, reasoning_tokens=meter.reasoning_tokens)

    def with_usage(self, answer: Json, usage: Usage) -> Json:
        """A decoded answer that reports these counts."""
        return answer | {"usage": usage_object(usage)}

    def blocks_of(self, answer: Json) -> list[Block]:
        """The text, reasoning and tool calls of a decoded answer."""
        return [place.read() for place in places([answer], 0)]

    def text_in(self, event: Json) -> str | None:
        """The text that a decoded event adds to the answer. None if it adds anything else, or ends the answer."""
        return None

    def answer_id(self, data: Json) -> str | None:
        """The id in a plain answer, or in an event that has it."""
        answer = data.get(self.envelope or "", data)
        return answer["id"] if isinstance(answer, dict) and isinstance(answer.get("id"), str) else None

    def rename(self, data: bytes, model: str) -> bytes:
        """Shows `model` in a plain answer or an event's data."""
        if b'"model"' not in data:
            return data
        if self.envelope:
            data = jsontext.replace_at(data, (self.envelope, "model"), model)
        return jsontext.replace_at(data, ("model",), model)

    def as_events(self, answer: Json, *, include_usage: bool = False) -> Iterable[Event] | None:
        """The stream that says what a plain answer says, or None if there is no such stream."""
        return None

    def beats(self, operation: Operation, model: str, comment: bytes) -> Beats:
        """`comment` is the beat where a client accepts one."""
        return Beats(comment)

    # Errors.

    def error_body(self, error: GatewayError) -> Json:
        kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_events(self, error: GatewayError, sent: bytes, opening: bytes = b"") -> list[Event]:
        """Ends a stream in a way that the dialect's SDK raises. `sent` was written to it last, and `opening` first."""
        return [Event.sse(self.error_body(error))]

    def overflow_message(self, message: str, counts: Overflow | None = None) -> str:
        """Says that a prompt is too long, in the words that the dialect's clients look for."""
        return message
