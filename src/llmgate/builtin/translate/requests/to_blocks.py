"""Writes chat messages as the system prompt and the messages of Anthropic's API."""

from collections import Counter
from typing import Any

from llmgate import invalid
from llmgate.builtin.translate.hub import REASONING, SIGNED, Hub, unsupported
from llmgate.builtin.translate.opaque import safe_id
from llmgate.builtin.translate.terms import Terms
from llmgate.builtin.translate.tools import invalid_arguments, parsed_arguments
from llmgate.protocol import Json

THINKING_TYPES = ("thinking", "redacted_thinking")
BAD_SIGNATURE = r"invalid `?(signature|data)`? in"
_MOST_MARKS = 4


class Conversation:
    def __init__(self, hub: Hub, terms: Terms) -> None:
        self.system: list[Json] = []
        self.messages: list[Json] = []
        self._terms = terms
        self._ids: dict[str, list[str]] = {}
        """For each id of the client's, those of its calls that have no result yet."""
        self._uses: Counter[str] = Counter()
        for number, message in enumerate(hub.fields["messages"]):
            hub.place = f"messages[{number}]"
            self._add(message)
        for message in self.messages:  # Results must come first.
            message["content"].sort(key=lambda block: block["type"] != "tool_result")
        if not self.messages and self.system:
            self.system, self.messages = [], [{"role": "user", "content": self.system}]
        # Without its blank last message, the model would go on with its previous answer.
        if not self.messages or self.messages[-1]["role"] == "assistant" != hub.fields["messages"][-1]["role"]:
            raise unsupported("`messages` that end with a blank one to Anthropic's API", "messages")
        if hub.continues and "text" in (last := self.messages[-1]["content"][-1]):
            last["text"] = last["text"].rstrip()  # It refuses to go on from white space.

    def add_cache_marks(self, tools: list[Json]) -> None:
        """At the end, where the last request ended, and after the part that conversations share."""
        blocks = [*tools, *self.system, *(block for message in self.messages for block in message["content"])]
        marked = [number for number, block in enumerate(blocks) if "cache_control" in block]
        longer = max((number for number in marked if blocks[number]["cache_control"].get("ttl") == "1h"), default=0)
        earlier = {id(block) for block in blocks[:longer]}  # A mark may not come before one that lasts longer.
        asked = [message["content"][-1] for message in self.messages if message["role"] == "user"]
        wanted = [*asked[-1:], *(self.system or tools)[-1:], *asked[-2:-1]]
        free = [block for block in wanted if "cache_control" not in block and id(block) not in earlier]
        for block in free[: max(_MOST_MARKS - len(marked), 0)]:
            block["cache_control"] = {"type": "ephemeral"}

    def _add(self, message: Json) -> None:
        role, blocks = message["role"], _blocks(message.get("content") or message.get("refusal"))
        if role == "assistant":
            blocks = [*self._thinking(message), *blocks, *map(self._tool_use, message.get("tool_calls") or ())]
        elif role == "tool":
            blocks = [self._tool_result(message["tool_call_id"], blocks)]
        elif role not in ("system", "developer", "user"):
            raise unsupported(f"the role {role!r}", "messages")
        for name in filter(message.get, ("function_call", "audio")):
            raise unsupported(f"a message's `{name}` to Anthropic's API", "messages")
        if message.get("name") and role != "tool":
            self._terms.leave_out("messages.name")
        if blocks:
            blocks[-1] |= cache_mark(message)
        if role in ("system", "developer") and not self.messages:
            self.system += blocks
        elif blocks:
            role = "assistant" if role == "assistant" else "user"
            if not self.messages or self.messages[-1]["role"] != role:
                self.messages.append({"role": role, "content": []})
            self.messages[-1]["content"] += blocks

    def _thinking(self, message: Json) -> list[Json]:
        if (signed := message.get(SIGNED)) and self._terms.allows("signed", BAD_SIGNATURE, remembered=False):
            return [{**block} for block in signed]
        if signed or message.get(REASONING) or message.get("reasoning"):
            self._terms.leave_out("messages.reasoning")
        return []

    def _tool_use(self, call: Json) -> Json:
        name, function = safe_id(call["id"]), call["function"]
        self._uses[name] += 1
        unique = name if self._uses[name] == 1 else f"{name}-{self._uses[name]}-llmgate"
        self._ids.setdefault(call["id"], []).append(unique)
        return {"type": "tool_use", "id": unique, "name": function["name"], "input": _input(function.get("arguments"))}

    def _tool_result(self, call_id: str, blocks: list[Json]) -> Json:
        waiting = self._ids.get(call_id)
        result: Json = {"type": "tool_result", "tool_use_id": waiting.pop(0) if waiting else safe_id(call_id)}
        for mark in filter(None, [block.pop("cache_control", None) for block in blocks]):
            result["cache_control"] = mark
        return result | ({"content": blocks} if blocks else {})


def cache_mark(holder: Json) -> Json:
    """The client's own, if it put one there."""
    return {"cache_control": {**mark}} if (mark := holder.get("cache_control")) else {}


def lacks_signed_thinking(messages: list[Json]) -> bool:
    """While its tools run, a turn that thinks must have begun with thinking that Anthropic signed."""
    first = None
    for message in reversed(messages):
        types = [block["type"] for block in message["content"]] if isinstance(message["content"], list) else ["text"]
        if message["role"] == "assistant":
            first = types[0]
        elif message["role"] == "user" and "tool_result" not in types:
            break
    return first is not None and first not in THINKING_TYPES


def _input(arguments: Any) -> Json:
    value = arguments if isinstance(arguments, dict) else parsed_arguments(arguments or "{}")
    return invalid_arguments(arguments) if value is None else value


def _blocks(content: Any) -> list[Json]:
    blocks = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content or ():
        block = _block(part) | cache_mark(part)
        if block.get("text", "-").strip():  # It refuses blank text.
            blocks.append(block)
    return blocks


def _block(part: Json) -> Json:
    kind = part["type"]
    if kind in ("text", "refusal"):
        return {"type": "text", "text": part[kind]}
    if kind == "image_url":
        return {"type": "image", "source": _source(part[kind] if isinstance(part[kind], str) else part[kind]["url"])}
    if kind == "file" and (data := part[kind].get("file_data")):
        return {"type": "document", "source": _source(data if ":" in data else f"data:application/pdf;base64,{data}")}
    raise unsupported(f"a {kind!r} part to Anthropic's API", "messages")


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    header, _, data = url.partition(",")
    if not header.endswith(";base64"):
        raise invalid("A data URL must be in base64.", "messages")
    media_type = header.removeprefix("data:").partition(";")[0].replace("image/jpg", "image/jpeg")
    return {"type": "base64", "media_type": media_type, "data": data}
