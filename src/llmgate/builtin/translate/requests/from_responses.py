"""Reads a request of OpenAI's Responses API."""

from typing import Any

from llmgate import Call, invalid
from llmgate.builtin.translate import opaque
from llmgate.builtin.translate.hub import Hub, named_choice, schema_format, unsupported
from llmgate.builtin.translate.requests.history import Content, History, as_text, file_part, image_part
from llmgate.builtin.translate.tools import CUSTOM_FIELD, Tool
from llmgate.protocol import COMPACTION, SUMMARY_PREFIX, Json, encode

_SAME = ("temperature", "top_p", "parallel_tool_calls", "user", "safety_identifier", "prompt_cache_key", "service_tier")
_READ = (
    *("input", "instructions", "tools", "tool_choice", "reasoning", "text", "include", "previous_response_id"),
    *("store", "metadata", "stream_options", "truncation", "n"),
)
_REFUSED = ("conversation", "prompt", "background", "top_logprobs", "moderation")
_SEARCH = "tool_search"
_SUMMARISE = (
    "Write a summary of the conversation so far, for someone who has to carry on without it. Keep the user's "
    "requests and constraints, what has been done and found, the exact names of files and other things that are still "
    "needed, and what remains to be done. Write only the summary."
)


def read(call: Call, hub: Hub) -> None:
    _refuse_what_chat_lacks(call)
    hub.copy_fields(call, carried={name: name for name in _SAME}, read=_READ, refused=_REFUSED)
    hub.compacts, hub.place = call.route.operation is COMPACTION, "tools"
    _read_tools(call.get("tools") or [], hub)
    history, hub.place = History(), "instructions"
    history.system([as_text(call.get("instructions") or "")])
    items, hub.place = call.get("input") or [], "input"
    for number, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        hub.place = f"input[{number}]"
        _read_item(item, history, hub)
    if hub.compacts:
        history.user([_SUMMARISE])
        hub.tools.offered.clear()
        return hub.finish(history.messages())
    if not hub.tools.offered and (search := next((n for n in hub.left_out if n.startswith("tools.web")), None)):
        # With no other tool, the search is what was asked for, and the model's own words would pass for its results.
        raise unsupported(f"the hosted tool {search.removeprefix('tools.')!r}", "tools")
    hub.place = "tool_choice"
    hub.finish(history.messages(), _read_choice(call.get("tool_choice"), hub))
    return _read_settings(call, hub)


def summary_text(item: Json) -> str:
    """What the model is told in place of a compaction item of ours."""
    summary = item["encrypted_content"].removeprefix(SUMMARY_PREFIX)
    return f"The earlier conversation has been replaced by this summary:\n\n{summary}"


def _refuse_what_chat_lacks(call: Call) -> None:
    if previous := call.get("previous_response_id"):
        message = (
            f"Previous response with id {str(previous)[:200]!r} not found. Send the whole conversation in `input`."
        )
        raise invalid(message, "previous_response_id", code="previous_response_not_found")
    if call.choices > 1:
        raise unsupported("several choices", "n")
    if "logprobs" in str(call.get("include")):
        raise unsupported("log probabilities", "include")


def _read_settings(call: Call, hub: Hub) -> None:
    hub.place = "reasoning"
    if effort := (call.get("reasoning") or {}).get("effort"):
        hub.fields["reasoning_effort"] = as_text(effort)
    if call.get("truncation") == "auto":
        hub.leave_out("truncation")
    hub.place, text = "text", call.get("text") or {}
    if text.get("verbosity"):
        hub.fields["verbosity"] = text["verbosity"]
    shape = text.get("format") or {"type": "text"}
    if shape["type"] == "json_schema":
        more = {name: shape.get(name) for name in ("name", "description", "strict")}
        hub.fields["response_format"] = schema_format(shape["schema"], **more)
    elif shape["type"] != "text":
        hub.fields["response_format"] = shape


def _read_tools(tools: list[Json], hub: Hub, namespace: Json | None = None) -> list[str]:
    """Returns their flat names."""
    names, searched_by_server = [], False
    for tool in tools:
        kind = as_text(tool["type"])
        if kind == "namespace":
            names += _read_tools(tool["tools"], hub, tool)
        elif kind in ("function", "custom") or (kind == _SEARCH and tool.get("execution") == "client"):
            names.append(_add_tool(tool, hub, namespace or {}, first=not names))
        elif kind == _SEARCH or kind.startswith("web_search"):  # Codex offers a web search on every turn.
            searched_by_server |= kind == _SEARCH
            hub.leave_out(f"tools.{kind}")
        else:
            raise unsupported(f"the hosted tool {kind!r}", "tools")
    if searched_by_server:
        hub.tools.load_all()
    return names


def _add_tool(tool: Json, hub: Hub, namespace: Json, *, first: bool) -> str:
    name, schema = as_text(tool["name"]) if tool["type"] != _SEARCH else _SEARCH, tool.get("parameters")
    # A namespace's description may be pages long, so only its first tool has it.
    about = [namespace.get("description") if first else None, tool.get("description")]
    if tool["type"] == "custom":
        grammar = tool.get("format") or {}
        if grammar.get("definition"):
            about.append(f"`{CUSTOM_FIELD}` must follow this {grammar['syntax']} grammar:\n{grammar['definition']}")
        properties = {CUSTOM_FIELD: {"type": "string", "description": "The tool's whole input, as plain text."}}
        schema = {"type": "object", "properties": properties, "required": [CUSTOM_FIELD], "additionalProperties": False}
    known, description = Tool(name, namespace.get("name"), tool["type"]), "\n\n".join(filter(None, about))
    return hub.tools.add(
        known, description, schema, strict=bool(tool.get("strict")), deferred=bool(tool.get("defer_loading"))
    )


def _read_choice(choice: Any, hub: Hub) -> object:
    if choice is None or isinstance(choice, str):
        return choice
    if choice["type"] == "allowed_tools":
        allowed = {_chosen(tool, hub) for tool in choice["tools"]}
        hub.tools.offered = {name: tool for name, tool in hub.tools.offered.items() if name in allowed}
        return choice.get("mode")
    return named_choice(_chosen(choice, hub))


def _chosen(tool: Json, hub: Hub) -> str:
    if tool["type"] not in ("function", "custom"):
        raise unsupported(f"the choice of the hosted tool {tool['type']!r}", "tool_choice")
    hub.tools.load(name := hub.tools.flat_name(tool["name"], tool.get("namespace")))
    return name


def _read_item(item: Json, history: History, hub: Hub) -> None:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        speak = {"user": history.user, "assistant": history.assistant}
        (speak | dict.fromkeys(("system", "developer"), history.system))[item["role"]](_content(item["content"]))
    elif kind == "reasoning":
        _read_reasoning(item, history, hub)
    elif kind in ("function_call", "custom_tool_call"):
        hub.tools.load(name := hub.tools.flat_name(as_text(item["name"]), item.get("namespace")))
        arguments = item["arguments"] if kind == "function_call" else encode({CUSTOM_FIELD: item["input"]}).decode()
        history.call(as_text(item["call_id"]), name, as_text(arguments) or "{}")
    elif kind in ("function_call_output", "custom_tool_call_output"):
        history.result(as_text(item["call_id"]), _content(item["output"]), hub.place)
    elif kind in ("tool_search_call", "tool_search_output", "additional_tools"):
        _read_found_tools(kind, item, history, hub)
    elif kind == "compaction_trigger":
        hub.compacts = True
    elif kind in ("compaction", "compaction_summary"):
        if not opaque.is_ours(item["encrypted_content"]):
            raise unsupported("a compaction item that another provider encrypted", "input")
        history.user([summary_text(item)])
    elif kind == "web_search_call":  # It has no results. They are in the message that follows.
        hub.leave_out("input.web_search_call")
    else:
        raise unsupported(f"a {kind!r} item", "input")


def _read_found_tools(kind: str, item: Json, history: History, hub: Hub) -> None:
    by_client = item.get("call_id") and item.get("execution") != "server"
    if kind == "tool_search_call":
        if by_client:
            history.call(as_text(item["call_id"]), hub.tools.flat_name(_SEARCH), encode(item["arguments"]).decode())
        return
    names = _read_tools(item["tools"], hub)
    for name in names if kind == "tool_search_output" else ():
        hub.tools.load(name)
    if by_client:
        found = f"These tools are now available: {', '.join(names)}." if names else "No tool was found."
        history.result(as_text(item["call_id"]), [found], hub.place)


def _read_reasoning(item: Json, history: History, hub: Hub) -> None:
    text = "\n\n".join(part["text"] for part in item.get("content") or item.get("summary") or ())
    encrypted = item.get("encrypted_content")
    if encrypted and not opaque.is_ours(encrypted):
        hub.leave_out("input.encrypted_content")
    signed = opaque.unpack(item["encrypted_content"]) if opaque.is_ours(encrypted) else None
    if signed and signed["type"] == "thinking":
        signed["thinking"] = text
    if text or signed:
        history.reasoning(text, {**signed} if signed else None)


def _content(content: Any) -> Content:
    return [content] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Json) -> str | Json:
    kind = part["type"]
    if kind in ("input_text", "output_text", "text", "refusal"):
        return as_text(part["refusal" if kind == "refusal" else "text"])
    if kind == "input_image" and part.get("image_url"):
        return image_part(as_text(part["image_url"]), part.get("detail"))
    if kind == "input_file" and part.get("file_data"):
        return file_part(as_text(part["file_data"]), part.get("filename"))
    if kind == "input_audio":
        return {"type": kind, kind: part[kind]}
    stored = " whose data is not in the request" if kind in ("input_image", "input_file") else ""
    raise unsupported(f"a {kind!r} part{stored}", "input")
