"""What OpenAI's API, or a common chat template, refuses in a chat request."""

import re
from collections.abc import Iterator
from typing import Any

from llmgate.protocol import Json
from llmgate.testing.script import Refusal

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_PARTS = {
    "system": ("text",),
    "assistant": ("text", "refusal"),
    "user": ("text", "image_url", "input_audio", "file"),
    "tool": ("text",),
}


def chat_refusal(request: Json) -> Refusal | None:
    problem = next(_problems(request), None)
    return None if problem is None else Refusal(400, problem)


def overflow_refusal(request: Json, prompt: int, context: int) -> Refusal | None:
    cap = request.get("max_completion_tokens") or request.get("max_tokens") or request.get("max_output_tokens") or 0
    if prompt + cap <= context:
        return None
    if prompt > context:
        detail = f"your messages resulted in {prompt} tokens. Please reduce the length of the messages."
    else:
        detail = (
            f"you requested {prompt + cap} tokens ({prompt} in the messages, {cap} in the completion). "
            "Please reduce the length of the messages or completion."
        )
    message = f"This model's maximum context length is {context} tokens. However, {detail}"
    return Refusal(400, message, code="context_length_exceeded")


def _problems(request: Json) -> Iterator[str]:
    """Only the first is read, so each check can rely on those before it."""
    yield from _objects(request.get("messages"), "messages")
    for index, message in enumerate(request["messages"]):
        yield from _message(message, index)
    yield from _pairs(request["messages"])
    yield from _tools(request)
    if request.get("stream_options") is not None and not request.get("stream"):
        yield "The 'stream_options' parameter is only allowed when 'stream' is enabled."


def _message(message: Json, index: int) -> Iterator[str]:
    place, role, content = f"messages[{index}]", message.get("role"), message.get("content")
    yield from _one_of(role, tuple(_PARTS), f"{place}.role")
    if role == "system" and index:
        yield f"Invalid '{place}'. System message must be at the beginning."
    if role == "tool":
        yield from _string(message.get("tool_call_id"), f"{place}.tool_call_id")
    if (calls := message.get("tool_calls")) is not None:
        yield from _objects(calls, f"{place}.tool_calls")
        for number, call in enumerate(calls):
            own = f"{place}.tool_calls[{number}]"
            yield from _string(call.get("id"), f"{own}.id")
            yield from _function(call, own)
            yield from _string(call["function"].get("arguments"), f"{own}.function.arguments")
    if content is None and not (role == "assistant" and calls):
        yield f"Invalid value for '{place}.content': expected a string, got null."
    if content is None or isinstance(content, str):
        return
    yield from _objects(content, f"{place}.content")
    for number, part in enumerate(content):
        if part.get("type") == "image_url" and role != "user":
            yield (
                f"Invalid '{place}'. Image URLs are only allowed for messages with role 'user', "
                f"but this message with role '{role}' contains an image URL."
            )
        own = f"{place}.content[{number}]"
        yield from _one_of(part.get("type"), _PARTS[message["role"]], f"{own}.type")
        if part["type"] == "text":
            yield from _string(part.get("text"), f"{own}.text")
        elif part["type"] == "image_url":
            image = part.get("image_url")
            yield from _string(image.get("url") if isinstance(image, dict) else None, f"{own}.image_url.url")


def _pairs(messages: list[Json]) -> Iterator[str]:
    unanswered: list[str] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                yield (
                    "Invalid parameter: messages with role 'tool' must be a response to a preceeding message "
                    "with 'tool_calls'."
                )
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            yield (
                "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
                f"'tool_call_id'. The following tool_call_ids did not have response messages: {', '.join(unanswered)}"
            )
        elif message["role"] == "assistant":
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]


def _tools(request: Json) -> Iterator[str]:
    if request.get("tools") is None:
        for name in ("tool_choice", "parallel_tool_calls"):
            if request.get(name) is not None:
                yield f"Invalid value for '{name}': '{name}' is only allowed when 'tools' are specified."
        return
    yield from _objects(request["tools"], "tools")
    names = set()
    for index, tool in enumerate(request["tools"]):
        yield from _function(tool, f"tools[{index}]")
        if (name := tool["function"]["name"]) in names:
            yield f"Invalid 'tools[{index}].function.name': duplicate function name '{name}'."
        names.add(name)
    if isinstance(choice := request.get("tool_choice"), dict):
        yield from _function(choice, "tool_choice")
        if (name := choice["function"]["name"]) not in names:
            yield f"Invalid value for 'tool_choice': no function named '{name}' was specified in the 'tools' parameter."
    elif choice is not None:
        yield from _one_of(choice, ("none", "auto", "required"), "tool_choice")


def _function(holder: Json, place: str) -> Iterator[str]:
    yield from _one_of(holder.get("type"), ("function",), f"{place}.type")
    if not isinstance(holder.get("function"), dict):
        yield f"Missing required parameter: '{place}.function'."
    name, place = holder["function"].get("name"), f"{place}.function.name"
    yield from _string(name, place)
    if not _NAME.fullmatch(name):
        yield (
            f"Invalid '{place}': string does not match pattern. "
            f"Expected a string that matches the pattern '^{_NAME.pattern}$'."
        )
    if len(name) > 64:
        yield (
            f"Invalid '{place}': string too long. "
            f"Expected a string with maximum length 64, but got a string with length {len(name)} instead."
        )


def _objects(value: Any, place: str) -> Iterator[str]:
    if value is None:
        yield f"Missing required parameter: '{place}'."
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        yield f"Invalid type for '{place}': expected an array of objects."
    if not value:
        yield f"Invalid '{place}': empty array. Expected an array with minimum length 1."


def _string(value: Any, place: str) -> Iterator[str]:
    if value is None:
        yield f"Missing required parameter: '{place}'."
    if not isinstance(value, str):
        yield f"Invalid type for '{place}': expected a string."


def _one_of(value: Any, allowed: tuple[str, ...], place: str) -> Iterator[str]:
    yield from _string(value, place)
    if value not in allowed:
        yield f"Invalid value for '{place}': '{value}'. Supported values are: {', '.join(map(repr, allowed))}."
