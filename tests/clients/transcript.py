"""Reads a chat, Messages or Responses request into one shape, so that one script and one test serve all three."""

import json
from dataclasses import dataclass, field


@dataclass
class ToolCall:
    name: str
    arguments: dict
    turn: int
    """Calls that the model made together have the same number."""
    result: str | None = None


@dataclass
class Transcript:
    tools: list[str] = field(default_factory=list)
    """Those that the model can call now. One in a namespace is `namespace__tool`."""
    calls: dict[str, ToolCall] = field(default_factory=dict)
    texts: list[tuple[str, str]] = field(default_factory=list)
    """The role and the text of all but tool results."""
    images: list[str] = field(default_factory=list)
    """As data URLs."""
    thoughts: list[str] = field(default_factory=list)
    latest: str = ""
    """The text that came after the model's last turn, apart from tool results."""

    def tool(self, ending):
        return next((name for name in self.tools if name.endswith(ending)), None)

    def called(self, ending):
        return [call for call in self.calls.values() if call.name.endswith(ending)]

    def says(self, words):
        return any(words in text for _, text in self.texts)


def read(request):
    seen, found, turn = Transcript(), set(), 0

    def parts(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content or []

    def text_of(content):
        for part in parts(content):
            if part["type"] == "image":
                seen.images.append("data:{media_type};base64,{data}".format(**part["source"]))
            elif part["type"] in ("image_url", "input_image"):
                seen.images.append(part["image_url"]["url"] if part["type"] == "image_url" else part["image_url"])
            elif part["type"] == "tool_reference":
                found.add(part["tool_name"])
        return "\n".join(part.get("text") or part.get("tool_name", "") for part in parts(content)).strip()

    def add_call(call_id, name, arguments):
        seen.calls[call_id] = ToolCall(name, json.loads(arguments) if isinstance(arguments, str) else arguments, turn)

    for item in request.get("messages") or request["input"]:
        kind, role = item.get("type"), item.get("role")
        if role == "assistant" or kind in ("function_call", "reasoning"):
            seen.latest = ""
        else:
            turn += 1
        if kind == "function_call":
            add_call(item["call_id"], "__".join(filter(None, [item.get("namespace"), item["name"]])), item["arguments"])
        elif kind == "function_call_output":
            seen.calls[item["call_id"]].result = text_of(item["output"])
        elif role == "tool":
            seen.calls[item["tool_call_id"]].result = text_of(item["content"])
        elif role and (text := text_of(item.get("content"))):
            seen.texts.append((role, text))
            seen.latest += "" if role == "assistant" else text
        for call in item.get("tool_calls") or ():
            add_call(call["id"], call["function"]["name"], call["function"]["arguments"])
        if thought := item.get("reasoning_content") or item.get("reasoning"):
            seen.thoughts.append(thought)
        for part in parts(item.get("content")):
            if part["type"] == "tool_use":
                add_call(part["id"], part["name"], part["input"])
            elif part["type"] == "tool_result":
                seen.calls[part["tool_use_id"]].result = text_of(part.get("content"))
            elif part["type"] == "thinking":
                seen.thoughts.append(part["thinking"])

    for tool in request.get("tools") or ():
        if tool.get("type") == "namespace":
            seen.tools += [f"{tool['name']}__{inner['name']}" for inner in tool["tools"]]
        elif (name := tool.get("function", tool).get("name")) and (name in found or not tool.get("defer_loading")):
            seen.tools.append(name)
    return seen
