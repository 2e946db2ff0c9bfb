"""A request as chat completions would have it. Every translation passes through this form."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from llmgate import Call, GatewayError, Retry
from llmgate.builtin.translate.tools import Tools
from llmgate.protocol import Json

REASONING = "reasoning_content"
SIGNED = "thinking_blocks"
"""An assistant message has its reasoning as text under the first name, and as Anthropic signed it under the second."""

# No dialect but chat defines these, but clients add them for the servers that read them.
_SERVER_FIELDS = frozenset(
    {"seed", "stop", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"}
    | {"logit_bias", "min_tokens", "ignore_eos", "chat_template_kwargs", "cache_prompt", "cache_salt", "id_slot"}
    | {"priority", "grammar", "structured_outputs"}
)


@dataclass
class Hub:
    fields: Json = field(default_factory=dict)
    """Without the model, the token cap and `stream`. A `reasoning_effort` of "auto" is on, at the model's own level."""
    tools: Tools = field(default_factory=Tools)
    left_out: list[str] = field(default_factory=list)
    continues: bool = False
    """The last message is the start of the answer."""
    compacts: bool = False
    place: str = ""
    """The part of the client's request that is being read, for an error."""

    def leave_out(self, name: str) -> None:
        if name not in self.left_out:
            self.left_out.append(name)

    def copy_fields(
        self, call: Call, *, carried: Mapping[str, str], read: Collection[str], refused: Collection[str]
    ) -> None:
        """`read` are those that the caller reads itself. An agent's next release may add a field to every call."""
        for name in call.body.names():
            if name in ("model", "stream", *read, *call.max_tokens_fields) or (value := call.get(name)) is None:
                continue
            if name in carried or name in _SERVER_FIELDS:
                self.fields[carried.get(name, name)] = value
            elif name in refused and value:
                raise unsupported(f"the field `{name}`", name)
            elif name not in refused:
                self.leave_out(name)

    def finish(self, messages: list[Json], choice: object = None) -> None:
        self.fields["messages"] = messages
        if self.tools.offered:
            self.fields["tools"] = list(self.tools.offered.values())
            self.fields |= {"tool_choice": choice} if choice not in (None, "auto") else {}
        elif choice not in (None, "auto", "none"):
            raise unsupported("a `tool_choice` that no offered tool can meet", "tool_choice")
        else:
            self.fields.pop("parallel_tool_calls", None)  # OpenAI refuses it without tools.


def unsupported(what: str, param: str) -> GatewayError:
    message = f"This call has to be translated for its backend, and translation cannot carry {what}."
    error = GatewayError(400, message, code="unsupported_parameter", param=param, retry=Retry.OTHER_MODEL)
    error.summary = f"Translation cannot carry something in `{param}`."  # The rest is the client's own text.
    return error


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: object, name: str | None = None, **more: object) -> Json:
    stated = {key: value for key, value in more.items() if value is not None}
    return {"type": "json_schema", "json_schema": {"name": name or "answer", "schema": schema, **stated}}
