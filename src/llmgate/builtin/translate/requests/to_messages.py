"""Writes the hub's request for Anthropic's Messages API."""

from typing import Any

from llmgate.builtin.translate.hub import Hub, unsupported
from llmgate.builtin.translate.requests.to_blocks import Conversation, cache_mark, lacks_signed_thinking
from llmgate.builtin.translate.terms import Terms
from llmgate.protocol import Json

VERSION = "2023-06-01"
"""Later ones refuse `temperature` on every model."""
ANSWER_TOOL = "llmgate_answer"
"""Stands in for a format that the model does not take. Its arguments are returned as the answer's text."""

_READ = frozenset(
    {"messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "stop", "n"}
    | {"temperature", "top_p", "top_k", "thinking"}
)
_REFUSED = frozenset(
    {"logprobs", "top_logprobs", "logit_bias", "audio", "web_search_options", "functions", "function_call", "grammar"}
    | {"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "moderation"}
)
_MEANT_IF_EMPTY = ("seed", "web_search_options")
_BUDGETS = {"minimal": 1024, "low": 2048, "auto": 4096, "medium": 8192, "high": 16384, "xhigh": 32768, "max": 32768}
_LEAST_BUDGET = 1024


def write(hub: Hub, terms: Terms, *, stream: bool, cap: int, cache_marks: bool) -> Json:
    fields = hub.fields
    for name, value in fields.items():
        stated = value or name in _MEANT_IF_EMPTY
        if (name in _REFUSED and stated) or (name == "n" and value != 1):
            raise unsupported(f"the field `{name}` to Anthropic's API", name)
        if name not in _READ and name not in _REFUSED and stated:
            terms.leave_out(name)
    conversation, request = Conversation(hub, terms), _tools(hub, terms)
    hub.place = "response_format"
    request |= _format(fields.get("response_format") or {"type": "text"}, request, terms)
    own, effort = fields.get("thinking"), fields.get("reasoning_effort", "none")
    hub.place = "thinking" if own else "reasoning_effort"
    if own and effort != "none":
        terms.leave_out("reasoning_effort")
    if own["type"] != "disabled" if own else effort != "none":
        forced = request.get("tool_choice", {}).get("type") in ("any", "tool")
        if forced or hub.continues or lacks_signed_thinking(conversation.messages):
            terms.leave_out(hub.place)
        elif not own:
            request |= _thinking(effort, request.get("output_config", {}), cap, terms)
        elif terms.keeps("thinking", value=(own, cap)):
            request["thinking"] = own
    request |= _sampling(fields, terms, thinks="thinking" in request)
    if cache_marks:
        conversation.add_cache_marks(request.get("tools", []))
    system = {"system": conversation.system} if conversation.system else {}
    return request | system | {"messages": conversation.messages} | ({"stream": True} if stream else {})


def _tools(hub: Hub, terms: Terms) -> Json:
    hub.place = "tools"
    if not (tools := [_tool(tool, terms) for tool in hub.fields.get("tools", ())]):
        return {}
    hub.place, choice = "tool_choice", hub.fields.get("tool_choice", "auto")
    if isinstance(choice, str):
        chosen = {"type": {"auto": "auto", "none": "none", "required": "any"}[choice]}
    elif choice["type"] == "function":
        chosen = {"type": "tool", "name": choice["function"]["name"]}
    else:
        raise unsupported(f"a `tool_choice` of the type {choice['type']!r}", "tool_choice")
    alone = hub.fields.get("parallel_tool_calls") is False and choice != "none"
    return {"tools": tools, "tool_choice": chosen | ({"disable_parallel_tool_use": True} if alone else {})}


def _tool(tool: Json, terms: Terms) -> Json:
    if tool["type"] != "function":
        raise unsupported(f"a tool of the type {tool['type']!r}", "tools")
    function = tool["function"]
    if function.get("strict"):  # Anthropic's strict tools take fewer schemas than OpenAI's, and only on some models.
        terms.leave_out("tools.strict")
    about = {"description": function["description"]} if function.get("description") else {}
    schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    return {"name": function["name"], "input_schema": schema} | about | cache_mark(tool)


def _format(shape: Json, request: Json, terms: Terms) -> Json:
    if shape["type"] == "text":
        return {}
    schema = shape["json_schema"].get("schema") if shape["type"] == "json_schema" else None
    if schema and terms.allows("format", r"output.(config.)?format|additionalProperties|grammar", schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    if schema and schema.get("type", "object") != "object":
        raise unsupported("a schema for anything but an object to this model", "response_format")
    about = "Gives the final answer to the user."
    tool = {"name": ANSWER_TOOL, "description": about, "input_schema": {"type": "object"} | (schema or {})}
    choice = request.get("tool_choice", {"type": "none"})
    if choice["type"] in ("any", "tool"):
        return {}  # The answer is a tool call, to which no format applies.
    forced = {"type": "tool", "name": ANSWER_TOOL} if choice["type"] == "none" else {"type": "any"}
    return {"tools": [*request.get("tools", ()), tool], "tool_choice": forced | {"disable_parallel_tool_use": True}}


def _thinking(effort: str, config: Json, cap: int, terms: Terms) -> Json:
    """Newer models want an effort and refuse a budget, and older ones the reverse."""
    if terms.allows("adaptive", "adaptive|effort", effort):
        level = {} if effort == "auto" else {"effort": "low" if effort == "minimal" else effort}
        thinking = {"thinking": {"type": "adaptive", "display": "summarized"}}
        return thinking | ({"output_config": config | level} if level else {})
    budget = min(_BUDGETS.get(effort, _LEAST_BUDGET), cap // 2)  # The rest of the cap is for the answer.
    if budget >= _LEAST_BUDGET and terms.allows("budget", "thinking", budget):
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}
    terms.leave_out("reasoning_effort")
    return {}


def _sampling(fields: Json, terms: Terms, *, thinks: bool) -> Json:
    """Models refuse `top_p` beside `temperature`, all three while they think, and the newest refuse all three."""
    request: dict[str, Any] = {}
    for name in filter(fields.__contains__, ("temperature", "top_p", "top_k")):
        if thinks or (name == "top_p" and "temperature" in request):
            terms.leave_out(name)
        elif terms.keeps(name, value=fields[name]):
            request[name] = fields[name]
    if stop := fields.get("stop"):
        request["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    return request
