"""The part of OpenAI's chat request that a node serves. What it cannot honour is refused, not ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llmgate import Count

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1000)]


def _refuse(fields: Struct, *names: str) -> None:
    for name in names:
        if getattr(fields, name):
            raise ValueError(f"a mesh node does not support `{name}`")


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: str
    content: str | list[TextPart] | None = None
    tool_calls: Any = None
    function_call: Any = None

    def __post_init__(self) -> None:
        _refuse(self, "tool_calls", "function_call")

    @property
    def plain(self) -> dict[str, str]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    model: str
    messages: Annotated[list[Message], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: int | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] | None = None

    n: Literal[1] | None = None
    """The gateway splits a call for more, once a node has refused it."""
    tools: Any = None
    functions: Any = None
    logprobs: Any = None
    logit_bias: Any = None
    response_format: Any = None
    audio: Any = None
    # Other servers' ways to constrain or continue an answer.
    grammar: Any = None
    json_schema: Any = None
    structured_outputs: Any = None
    continue_final_message: Any = None

    def __post_init__(self) -> None:
        if self.response_format == {"type": "text"}:
            self.response_format = None
        _refuse(self, "tools", "functions", "logprobs", "logit_bias", "response_format", "audio")
        _refuse(self, "grammar", "json_schema", "structured_outputs", "continue_final_message")

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]
