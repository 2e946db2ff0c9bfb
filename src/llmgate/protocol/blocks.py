"""Finds the text and the tool calls in a message or a whole answer. The dialects' names for them never clash."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from llmgate.protocol import jsontext

Kind = Literal["text", "reasoning", "tool_call", "tool_result"]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TOKEN_FIELDS = ("logprobs", "prompt_logprobs", "completion_probabilities", "tokens", "token_ids", "context")
"""These say an answer again, as tokens."""

SUMMARY_PREFIX = "llmgate.1.summary:"
"""Starts the `encrypted_content` of a compaction item that the gateway made. The summary follows in clear."""

_TEXT_FIELDS = (
    *("majority_response", "responses", "choices", "message", "summary", "title", "context", "content", "text"),
    *("citations", "cited_text", "refusal", "response", "output", "stdout", "stderr", "source", "audio", "transcript"),
)
_ARGUMENTS = {
    **dict.fromkeys(("tool_use", "server_tool_use", "mcp_tool_use", "custom_tool_call"), "input"),
    **dict.fromkeys(("function_call", "tool_search_call", "mcp_call", "mcp_approval_request"), "arguments"),
    **dict.fromkeys(("shell_call", "local_shell_call", "computer_call", "web_search_call"), "action"),
    "apply_patch_call": "operation",
    "code_interpreter_call": "code",
}


class Block(Struct):
    """Some text, or a tool call, whose `text` is then its arguments."""

    kind: Kind
    text: str
    name: str = ""


Edit = Callable[[Block], None]


class Place(Struct, frozen=True):
    """Where a block is in decoded JSON."""

    kind: Kind
    holder: Any
    key: str | int
    prefix: str = ""
    """What stands before the text."""

    def read(self) -> Block:
        if self.kind != "tool_call":
            return Block(self.kind, self.holder[self.key].removeprefix(self.prefix))
        value = self.holder.get(self.key, "")
        if isinstance(value, str) and "\\u" in value:  # Escapes would hide letters from a plugin's patterns.
            with suppress(ValueError):
                value = jsontext.encode(jsontext.loads(value.encode())).decode()
        text = value if isinstance(value, str) else jsontext.encode(value).decode()
        return Block(self.kind, text, str(self.holder.get("name") or self.holder.get("type", "")))

    def write(self, block: Block) -> bool:
        """Returns whether that changed anything."""
        if block == (old := self.read()):
            return False
        if block.name != old.name:
            self.holder["name"] = block.name
        as_object = self.kind == "tool_call" and not isinstance(self.holder.get(self.key, ""), str)
        self.holder[self.key] = jsontext.loads(block.text.encode()) if as_object else self.prefix + block.text
        return True

    def edit(self, edit: Edit) -> bool:
        edit(block := self.read())
        return self.write(block)


def places(holder: Any, key: str | int, kind: Kind = "text") -> Iterator[Place]:
    """The blocks in `holder[key]`, in the order that a model reads or writes them."""
    value = holder[key]
    if isinstance(value, str):
        if value:
            yield Place(kind, holder, key)
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from places(value, index, kind)
    elif isinstance(value, dict):
        yield from _in_object(value, kind)


def edit_answer(answer: Any, edit: Edit) -> bool:
    """Edits a decoded answer in place, and returns whether it changed."""
    changed = sum(place.edit(edit) for place in places([answer], 0)) > 0
    if changed:
        remove_tokens(answer)
    return changed


def remove_tokens(value: Any) -> None:
    """Tokens would show what an edit took out."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            for name in (name for name in TOKEN_FIELDS if item.get(name) and not isinstance(item[name], str)):
                item[name] = [] if isinstance(item[name], list) else None
            for name in filter(item.get, ("majority_response", "responses", "choices", "output", "content")):
                remove_tokens(item[name])


def _in_object(value: dict[str, Any], kind: Kind) -> Iterator[Place]:
    type_ = str(value.get("type"))
    if isinstance(own := value.get("encrypted_content"), str) and own.startswith(SUMMARY_PREFIX):
        yield Place("text", value, "encrypted_content", SUMMARY_PREFIX)
    for name in value["variables"] if isinstance(value.get("variables"), dict) else ():
        yield from places(value["variables"], name, kind)
    if type_ in _ARGUMENTS and value.get(_ARGUMENTS[type_], "") is not None:
        yield Place("tool_call", value, _ARGUMENTS[type_])
    if type_.endswith(("tool_result", "call_output", "mcp_call")) or value.get("role") in ("tool", "function"):
        kind = "tool_result"
    elif type_ == "reasoning":
        kind = "reasoning"
    # A response repeats its request's `reasoning` and `text`, which are settings.
    for name in REASONING_FIELDS:
        if isinstance(value.get(name), str):
            yield from places(value, name, "reasoning")
    for name in (*_TEXT_FIELDS, "data") if type_ == "text" else _TEXT_FIELDS:
        if name in value and not (name == "text" and isinstance(value[name], dict)):
            yield from places(value, name, kind)
    calls = value["tool_calls"] if isinstance(value.get("tool_calls"), list) else []
    for call in (*calls, {"function": value.get("function_call")}):
        for name, key in (("function", "arguments"), ("custom", "input")):
            if isinstance(call, dict) and isinstance(call.get(name), dict):
                yield Place("tool_call", call[name], key)
