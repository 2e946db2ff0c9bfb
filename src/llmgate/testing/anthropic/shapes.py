"""The fields that Anthropic's API knows, and their types. Each check can rely on those before it."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmgate.protocol import Json

Shape = Mapping[str, type | tuple[type, ...]]
"""Each field's type. A field that ends with `!` is required."""

_CONTENT, _NUMBER = (str, list), (int, float)
_TYPE_NAMES = {str: "string", list: "list", dict: "dictionary", int: "integer", bool: "boolean"}
_COUNTED: Shape = {
    "model!": str,
    "messages!": list,
    "system": _CONTENT,
    "tools": list,
    **dict.fromkeys(["tool_choice", "thinking", "output_config", "cache_control"], dict),
    "speed": str,
}
_CREATED: Shape = {
    "max_tokens!": int,
    "stream": bool,
    "stop_sequences": list,
    "metadata": dict,
    **dict.fromkeys(["container", "diagnostics", "inference_geo", "service_tier"], object),
}
_SAMPLING: Shape = {"temperature": _NUMBER, "top_p": _NUMBER, "top_k": int}
_SAMPLING_REMOVED_IN = "2026-10-21"
_BETA: Shape = dict.fromkeys(
    [
        *("billing_policy", "compaction", "context_management", "fallback_credit_token", "fallbacks"),
        *("mcp_servers", "output_format", "resumption", "server_timeout_minutes", "thread"),
    ],
    object,
)
_MARK: Shape = {"cache_control": dict}
_BLOCKS: dict[str, Shape] = {
    "text": {"text!": str, "citations": list, **_MARK},
    "image": {"source!": dict, "transformations": object, **_MARK},
    "document": {"source!": dict, "title": str, "context": str, "citations": dict, **_MARK},
    "search_result": {"source!": str, "title!": str, "content!": list, "citations": dict, **_MARK},
    "thinking": {"thinking!": str, "signature!": str},
    "redacted_thinking": {"data!": str},
    "tool_use": {"id!": str, "name!": str, "input!": dict, "caller": dict, "toolset_name": str, **_MARK},
    "tool_result": {"tool_use_id!": str, "content": _CONTENT, "is_error": bool, "status": str, **_MARK},
    "tool_reference": {"tool_name!": str, **_MARK},
    "server_tool_use": {"id!": str, "name!": str, "input!": dict, "caller": dict, **_MARK},
    "web_search_tool_result": {"tool_use_id!": str, "content!": object, "caller": dict, **_MARK},
}
_MEDIA = ("text", "image", "document", "search_result")
_BLOCKS_IN = {
    "user": (*_MEDIA, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use", "server_tool_use", "web_search_tool_result"),
    "system": ("text",),
    "tool_result": (*_MEDIA, "tool_reference"),
}
_SOURCES: dict[str, Shape] = {
    "base64": {"media_type!": str, "data!": str},
    "url": {"url!": str},
    "file": {"file_id!": str},
}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_TOOL: Shape = {
    "name!": str,
    "input_schema!": dict,
    "type": str,
    "description": str,
    **_MARK,
    **dict.fromkeys(["strict", "defer_loading", "eager_input_streaming"], bool),
    **dict.fromkeys(["allowed_callers", "input_examples"], list),
}
_SERIAL: Shape = {"disable_parallel_tool_use": bool}
_VARIANTS: dict[str, dict[str, Shape]] = {
    "tool_choice": {"auto": _SERIAL, "any": _SERIAL, "tool": {"name!": str, **_SERIAL}, "none": {}},
    "thinking": {
        "enabled": {"budget_tokens!": int, "display": str},
        "adaptive": {"display": str},
        "between_tools": {},
        "disabled": {},
    },
}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


def shape_problems(request: Json, headers: Mapping[str, str], *, counting: bool) -> Iterator[str]:
    beta = "anthropic-beta" in headers
    created = {**_CREATED, **(_SAMPLING if headers["anthropic-version"] < _SAMPLING_REMOVED_IN else {})}
    yield from _fields(request, {**_COUNTED, **({} if counting else created), **(_BETA if beta else {})}, "")
    yield from _content(request.get("system"), "system", "system")
    for index, message in enumerate(request["messages"]):
        place = f"messages.{index}"
        extras: Shape = {"clear_at": str, "output_config": dict} if beta else {}
        yield from _fields(message, {"role!": str, "content!": _CONTENT, **extras}, place)
        if (role := message["role"]) not in ("user", "assistant", "system"):
            yield f'messages: Unexpected role "{role}". Allowed roles are "user", "assistant" or "system"'
        yield from _content(message["content"], role, f"{place}.content")
    for index, tool in enumerate(request.get("tools") or ()):
        kind = tool.get("type") or "custom" if isinstance(tool, dict) else "custom"
        if kind == "custom":
            yield from _fields(tool, _TOOL, f"tools.{index}.custom")
            yield from _one_of(tool["input_schema"].get("type"), ("object",), f"tools.{index}.custom.input_schema.type")
        elif not str(kind).rpartition("_")[2].isdecimal():  # Anthropic's own tools have a date in their type.
            yield f"tools.{index}: Input tag '{kind}' found using 'type' does not match any of the expected tags"
    for name, variants in _VARIANTS.items():
        if request.get(name) is not None:
            yield from _tagged(request[name], variants, name)
    yield from _fields(request.get("metadata") or {}, {"user_id": str}, "metadata")
    output = request.get("output_config") or {}
    yield from _fields(output, {"effort": str, "format": dict, "task_budget": dict}, "output_config")
    yield from _one_of(output.get("effort") or "high", _EFFORTS, "output_config.effort")
    if output.get("format") is not None:
        yield from _tagged(output["format"], {"json_schema": {"schema!": dict}}, "output_config.format")


def _content(content: Any, holder: str, place: str) -> Iterator[str]:
    for index, block in enumerate(content if isinstance(content, list) else ()):
        yield from _tagged(block, {kind: _BLOCKS[kind] for kind in _BLOCKS_IN[holder]}, f"{place}.{index}")
        own = f"{place}.{index}.{block['type']}"
        if block["type"] == "tool_result":
            yield from _content(block.get("content"), "tool_result", f"{own}.content")
        elif block["type"] == "image":
            yield from _tagged(source := block["source"], _SOURCES, f"{own}.source")
            if source["type"] == "base64":
                yield from _one_of(source["media_type"], _IMAGE_TYPES, f"{own}.source.base64.media_type")


def _tagged(value: Any, variants: Mapping[str, Shape], place: str) -> Iterator[str]:
    if not isinstance(value, dict):
        yield f"{place}: Input should be a valid dictionary"
    if (tag := value.get("type")) is None:
        yield f"{place}.type: Field required"
    if str(tag) not in variants:
        expected = ", ".join(map(repr, variants))
        yield f"{place}: Input tag '{tag}' found using 'type' does not match any of the expected tags: {expected}"
    yield from _fields(value, {"type": str, **variants[tag]}, f"{place}.{tag}")


def _fields(value: Any, shape: Shape, place: str) -> Iterator[str]:
    if not isinstance(value, dict):
        yield f"{place}: Input should be a valid dictionary"
    before = place and f"{place}."
    for field, kinds in shape.items():
        name = field.removesuffix("!")
        if name != field and name not in value:
            yield f"{before}{name}: Field required"
        if (name != field or value.get(name) is not None) and not isinstance(value[name], kinds):
            wanted = kinds[-1] if isinstance(kinds, tuple) else kinds
            yield f"{before}{name}: Input should be a valid {_TYPE_NAMES.get(wanted, 'number')}"
    for name in value:
        if name not in shape and f"{name}!" not in shape:
            yield f"{before}{name}: Extra inputs are not permitted"


def _one_of(value: Any, allowed: tuple[str, ...], place: str) -> Iterator[str]:
    if value not in allowed:
        yield f"{place}: Input should be {' or '.join(map(repr, allowed))}"
