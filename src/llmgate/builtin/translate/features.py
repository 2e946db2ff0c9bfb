"""Finds what a request uses that some servers' own Messages and Responses routes lose. See `ServerKind.loses`."""

from collections.abc import Iterator
from typing import Any

from llmgate import Call
from llmgate.builtin.translate.opaque import is_ours
from llmgate.builtin.translate.tools import parsed_arguments
from llmgate.protocol import ANTHROPIC, RESPONSES, Json

_OF_BLOCK = {"document": "documents", "search_result": "documents", "tool_reference": "deferred_tools"}
_OF_TOOL = {"function": None, "namespace": "namespace_tools", "custom": "custom_tools", "tool_search": "deferred_tools"}
_OF_ITEM = {
    **dict.fromkeys(("tool_search_call", "tool_search_output", "additional_tools"), "deferred_tools"),
    **dict.fromkeys(("compaction", "compaction_summary", "compaction_trigger"), "compaction"),
    "custom_tool_call": "custom_tools",
}


def features(call: Call) -> set[str]:
    """What is malformed has none. The backend can say what is wrong with it."""
    find = {ANTHROPIC: _of_messages, RESPONSES: _of_responses}.get(call.requested_route.dialect)
    found: set[str | None] = set()
    try:
        found.update(find(call) if find else ())
    except (TypeError, AttributeError, LookupError):
        return set()
    return set(filter(None, found))


def _of_messages(call: Call) -> Iterator[str | None]:
    for tool in call.get("tools") or ():
        yield "deferred_tools" if tool.get("defer_loading") else None
        yield "hosted_tools" if (tool.get("type") or "custom") != "custom" else None
    yield "output_format" if (call.get("output_config") or {}).get("format") or call.get("output_format") else None
    yield "tool_choice" if (call.get("tool_choice") or {}).get("type") in ("tool", "none") else None
    yield "thinking_off" if (call.get("thinking") or {}).get("type") == "disabled" else None
    messages = call.get("messages")
    yield "prefill" if messages[-1]["role"] == "assistant" else None
    for message in messages:
        yield "late_system" if message["role"] == "system" else None
        for block in _listed(message["content"]):
            yield _OF_BLOCK.get(block["type"])
            for inner in _listed(block.get("content")) if block["type"] == "tool_result" else ():
                yield "result_images" if inner["type"] == "image" else _OF_BLOCK.get(inner["type"])


def _of_responses(call: Call) -> Iterator[str | None]:
    for tool in call.get("tools") or ():
        yield _OF_TOOL.get(tool["type"], "hosted_tools")
    yield "output_format" if ((call.get("text") or {}).get("format") or {}).get("type", "text") != "text" else None
    yield "tool_choice" if call.get("tool_choice") not in (None, "auto", "required") else None
    yield "stored" if call.get("previous_response_id") or call.get("background") else None
    for number, item in enumerate(_listed(call.get("input")), bool(call.get("instructions"))):
        yield _OF_ITEM.get(kind := item.get("type", "message"))
        yield "late_system" if number and item.get("role") in ("system", "developer") else None
        yield "developer_role" if item.get("role") == "developer" else None
        if kind == "function_call" and parsed_arguments(item["arguments"]) is None:
            yield "broken_arguments"
        if kind == "reasoning":
            yield "translated_reasoning" if is_ours(item.get("encrypted_content")) else None
            yield None if item.get("content") else "summarised_reasoning"
            yield None if item.get("encrypted_content") else "plain_reasoning"
        for part in (*_listed(item.get("content")), *_listed(item.get("output"))):
            yield "documents" if part["type"] == "input_file" else None
            yield "result_images" if part["type"] == "input_image" and "output" in item else None


def _listed(value: Any) -> list[Json]:
    return value if isinstance(value, list) else []
