"""Reads a request of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Any

from llmgate import Call
from llmgate.builtin.translate.hub import Hub, named_choice, schema_format, unsupported
from llmgate.builtin.translate.opaque import original_id
from llmgate.builtin.translate.requests.history import Content, History, as_text, file_part, image_part
from llmgate.builtin.translate.tools import Tool
from llmgate.protocol import BILLING_BLOCK, Json, encode

_CARRIED = {"temperature": "temperature", "top_p": "top_p", "stop_sequences": "stop"}
_READ = ("messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format", "cache_control")
_REFUSED = ("container", "mcp_servers", "inference_geo", "compaction", "thread", "resumption")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BUDGETS = {"low": 2048, "medium": 16384}
"""The largest thinking budget that counts as each effort."""


def read(call: Call, hub: Hub) -> None:
    hub.copy_fields(call, carried=_CARRIED, read=_READ, refused=_REFUSED)
    hub.place = "stop_sequences"
    if stop := hub.fields.get("stop"):
        hub.fields["stop"] = [stop] if isinstance(stop, str) else list(map(as_text, stop))
    hub.place = "tools"
    _read_tools(call.get("tools") or [], hub)
    history, hub.place = History(), "system"
    history.system([_without_billing(part, hub) for part in _content(call.get("system") or [], hub)])
    hub.place = "messages"
    for number, message in enumerate(call.get("messages")):
        hub.place = f"messages[{number}]"
        _read_message(message, history, hub)
    hub.continues, hub.place = history.ends_with_assistant_text, "tool_choice"
    hub.finish(history.messages(), _read_choice(call.get("tool_choice") or {"type": "auto"}, hub))
    hub.place = "output_config"
    config = call.get("output_config") or {}
    if shape := config.get("format") or call.get("output_format"):
        hub.fields["response_format"] = schema_format(shape["schema"])
    for name in config.keys() - {"format", "effort"}:
        hub.leave_out(f"output_config.{name}")
    hub.place = "thinking"
    if effort := _effort(call.get("thinking") or {}, config.get("effort")):
        hub.fields["reasoning_effort"] = effort


def _without_billing(part: str | Json, hub: Hub) -> str | Json:
    if not (isinstance(part, str) and part.startswith(BILLING_BLOCK)):
        return part
    hub.leave_out("system.billing")
    return part.partition("\n")[2].lstrip()  # A proxy may have joined the prompt to it.


def _read_tools(tools: list[Json], hub: Hub) -> None:
    searched_by_server = False
    for tool in tools:
        kind = as_text(tool.get("type") or "custom")
        if kind.startswith("tool_search_tool_"):
            searched_by_server = True
            hub.leave_out(f"tools.{kind}")
        elif kind != "custom":
            # A model's own words would pass for the results of a search.
            raise unsupported(f"the tool {kind!r}, which only Anthropic's API defines", "tools")
        else:
            about = tool.get("description") or ""
            if examples := tool.get("input_examples"):
                about += f"\n\nExamples of its input: {encode(examples).decode()}"
            strict, deferred = bool(tool.get("strict")), bool(tool.get("defer_loading"))
            hub.tools.add(
                Tool(as_text(tool["name"])), about, tool.get("input_schema"), strict=strict, deferred=deferred
            )
    if searched_by_server:
        hub.tools.load_all()


def _read_choice(choice: Json, hub: Hub) -> object:
    if choice.get("disable_parallel_tool_use"):
        hub.fields["parallel_tool_calls"] = False
    if choice["type"] != "tool":
        return _CHOICES[choice["type"]]
    hub.tools.load(name := hub.tools.flat_name(choice["name"]))
    return named_choice(name)


def _effort(thinking: Json, stated: str | None) -> str | None:
    if thinking.get("type") == "disabled":
        return "none"
    if budget := thinking.get("budget_tokens"):
        return stated or next((effort for effort, most in _BUDGETS.items() if budget <= most), "high")
    return stated or ("auto" if thinking else None)


def _read_message(message: Json, history: History, hub: Hub) -> None:
    role, blocks = message["role"], _blocks(message["content"])
    if role == "assistant":
        _read_answer(blocks, history, hub)
    elif role == "system":
        history.system(_content(blocks, hub))
    elif role == "user":
        for block in blocks:
            if block["type"] == "tool_result":
                history.result(original_id(block["tool_use_id"]), _result(block, hub), hub.place)
            else:
                history.user(_content([block], hub))
    else:
        raise unsupported(f"the role {role!r}", "messages")


def _read_answer(blocks: list[Json], history: History, hub: Hub) -> None:
    texts = []
    for block in blocks:
        if block["type"] == "text":
            texts.append(as_text(block["text"]))
        elif block["type"] == "thinking":
            history.reasoning(as_text(block["thinking"]))
        elif block["type"] == "redacted_thinking":
            hub.leave_out("messages.redacted_thinking")
        elif block["type"] == "tool_use":
            hub.tools.load(name := hub.tools.flat_name(as_text(block["name"])))
            history.call(original_id(block["id"]), name, encode(block.get("input") or {}).decode())
        else:
            raise unsupported(f"an assistant's {block['type']!r} block", "messages")
    history.assistant(["".join(texts)])


def _result(block: Json, hub: Hub) -> Content:
    content = _content(block.get("content") or [], hub)
    if block.get("is_error") and not (content and "error" in str(content[0])[:40].lower()):
        return ["Error:", *content]  # Chat has no flag for it.
    return content


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _content(content: Any, hub: Hub) -> Content:
    return [part for block in _blocks(content) for part in _parts(block, hub)]


def _parts(block: Json, hub: Hub) -> Iterator[str | Json]:
    kind = block["type"]
    if kind == "text":
        yield as_text(block["text"])
    elif kind == "image":
        yield image_part(_url(block["source"]))
    elif kind == "tool_reference":
        hub.tools.load(name := hub.tools.flat_name(block["tool_name"]))
        yield f"The tool {name} is now available."
    elif kind in ("document", "search_result"):
        if (block.get("citations") or {}).get("enabled"):
            raise unsupported("citations", "messages")
        yield from (block[name] for name in ("title", "source", "context") if isinstance(block.get(name), str))
        yield from _content(block["content"], hub) if kind == "search_result" else _document(block, hub)
    else:
        raise unsupported(f"a {kind!r} block", "messages")


def _document(block: Json, hub: Hub) -> Content:
    source = block["source"]
    if source["type"] in ("text", "content"):
        return _content(source.get("data") or source["content"], hub)
    if source["type"] != "base64":
        raise unsupported(f"a document whose source is a {source['type']!r}", "messages")
    return [file_part(_url(source), None)]


def _url(source: Json) -> str:
    if source["type"] == "base64":
        return f"data:{source['media_type']};base64,{source['data']}"
    if source["type"] != "url":
        raise unsupported(f"an image whose source is a {source['type']!r}", "messages")
    return as_text(source["url"])
