"""What Anthropic's API refuses in a request whose fields have the right types."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from llmgate.protocol import Json
from llmgate.testing.anthropic.prompt import blocks_of, with_inner
from llmgate.testing.anthropic.shapes import shape_problems
from llmgate.testing.anthropic.signatures import is_signed
from llmgate.testing.script import Refusal

_ID = re.compile(r"[a-zA-Z0-9_-]+")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class _Turn(NamedTuple):
    """Neighbouring messages of one role, which the API joins."""

    place: str
    role: str
    blocks: list[tuple[str, Json]]


def messages_refusal(request: Json, headers: Mapping[str, str], max_output: int, *, counting: bool) -> Refusal | None:
    problem = next(shape_problems(request, headers, counting=counting), None)
    problem = problem or next(_problems(request, max_output), None)
    return None if problem is None else Refusal(400, problem)


def _problems(request: Json, max_output: int) -> Iterator[str]:
    if not request["messages"]:
        yield "messages: at least one message is required"
    turns = _turns(request["messages"])
    blocks = [inner for turn in turns for _, block in turn.blocks for inner in with_inner(block)]
    yield from _limits(request, max_output)
    yield from _texts("system", blocks_of(request.get("system")))
    yield from _texts("messages", blocks)
    yield from _order(request["messages"], turns)
    yield from _tool_ids(turns)
    yield from _pairs(turns)
    yield from _tools(request, blocks)
    yield from _thinking(request, turns)
    markable = [request, *(request.get("tools") or ()), *blocks_of(request.get("system")), *blocks]
    if (marks := sum(bool(item.get("cache_control")) for item in markable)) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {marks}."


def _turns(messages: list[Json]) -> list[_Turn]:
    turns: list[_Turn] = []
    for index, message in enumerate(messages):
        if not turns or turns[-1].role != message["role"]:
            turns.append(_Turn(f"messages.{index}", message["role"], []))
        for number, block in enumerate(blocks_of(message["content"])):
            turns[-1].blocks.append((f"messages.{index}.content.{number}", block))
    return turns


def _limits(request: Json, max_output: int) -> Iterator[str]:
    if (cap := request.get("max_tokens", 0)) < 0:
        yield "max_tokens: Input should be greater than or equal to 0"
    if cap > max_output:
        limit = f"the maximum allowed number of output tokens for {request['model']}"
        yield f"max_tokens: {cap} > {max_output}, which is {limit}"
    for name in ("temperature", "top_p"):
        if not 0 <= (request.get(name) or 0) <= 1:
            yield f"{name}: range: 0..1"
    if request.get("temperature") is not None and request.get("top_p") is not None:
        yield "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    if not all(str(stop).strip() for stop in request.get("stop_sequences") or ()):
        yield "stop_sequences: each stop sequence must contain non-whitespace"


def _texts(place: str, blocks: list[Json]) -> Iterator[str]:
    for block in blocks:
        if block["type"] == "text" and not block["text"].strip():
            rule = "contain non-whitespace text" if block["text"] else "be non-empty"
            yield f"{place}: text content blocks must {rule}"


def _order(messages: list[Json], turns: list[_Turn]) -> Iterator[str]:
    for index, message in enumerate(messages):
        may_be_empty = message.get("output_config") or (index == len(messages) - 1 and message["role"] == "assistant")
        if not message["content"] and not may_be_empty:
            exception = "except for the optional final assistant message"
            yield f"messages.{index}: all messages must have non-empty content {exception}"
    roles = ["start", *(turn.role for turn in turns), "assistant"]
    for before, turn, after in zip(roles, turns, roles[2:], strict=False):
        if turn.role == "system" and before != "user":
            yield f"{turn.place}: role 'system' must follow a 'user' message"
        if turn.role == "system" and after != "assistant":
            yield f"{turn.place}: role 'system' must precede an 'assistant' message or end the array"
    last = turns[-1]
    if last.role == "assistant" and last.blocks and last.blocks[-1][1].get("text", "")[-1:].isspace():
        yield "messages: final assistant content cannot end with trailing whitespace"


def _tool_ids(turns: list[_Turn]) -> Iterator[str]:
    seen = set()
    for place, block in (pair for turn in turns for pair in turn.blocks):
        field = {"tool_use": "id", "tool_result": "tool_use_id"}.get(kind := block["type"])
        if field is None:
            continue
        if not _ID.fullmatch(block[field]):
            yield f"{place}.{kind}.{field}: String should match pattern '^{_ID.pattern}$'"
        if kind == "tool_use" and block[field] in seen:
            yield f"{place}: `tool_use` ids must be unique"
        seen.add(block[field])


def _pairs(turns: list[_Turn]) -> Iterator[str]:
    calls: list[str] = []
    caller = ""
    for turn in [*turns, _Turn("", "end", [])]:
        unanswered, answered, leading = list(calls), set(), True
        for place, block in turn.blocks:
            if block["type"] != "tool_result":
                leading = False
                continue
            if (call := block["tool_use_id"]) not in calls:
                yield (
                    f"{place}: unexpected `tool_use_id` found in `tool_result` blocks: {call}. "
                    "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
                )
            if call in answered:
                found = f"Found multiple `tool_result` blocks with id: {call}"
                yield f"{place}: each tool_use must have a single result. {found}"
            answered.add(call)
            if leading:
                unanswered.remove(call)
        if unanswered:
            yield (
                f"{caller}: `tool_use` ids were found without `tool_result` blocks immediately after: "
                f"{', '.join(unanswered)}. "
                "Each `tool_use` block must have a corresponding `tool_result` block in the next message."
            )
        caller, calls = turn.place, [block["id"] for _, block in turn.blocks if block["type"] == "tool_use"]


def _tools(request: Json, blocks: list[Json]) -> Iterator[str]:
    names = [str(tool.get("name")) for tool in request.get("tools") or ()]
    for index, name in enumerate(names):
        if not _NAME.fullmatch(name):
            yield f"tools.{index}.custom.name: String should match pattern '^{_NAME.pattern}$'"
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    choice = request.get("tool_choice") or {}
    if choice.get("type") in ("any", "tool") and not names:
        yield f"tool_choice.{choice['type']} may only be specified while providing tools"
    if choice.get("type") == "tool" and choice["name"] not in names:
        yield f"Tool '{choice['name']}' not found in provided tools"
    for block in blocks:
        if block["type"] == "tool_reference" and block["tool_name"] not in names:
            yield f"Tool reference '{block['tool_name']}' not found in available tools"


def _thinking(request: Json, turns: list[_Turn]) -> Iterator[str]:
    for place, block in (pair for turn in turns for pair in turn.blocks):
        if block["type"] == "thinking" and not is_signed(block["thinking"], block["signature"]):
            yield f"{place}: Invalid `signature` in `thinking` block"
        if block["type"] == "redacted_thinking":  # It never makes one.
            yield f"{place}: Invalid `data` in `redacted_thinking` block"
    thinking = request.get("thinking") or {"type": "disabled"}
    if thinking["type"] == "disabled":
        return
    if (request.get("tool_choice") or {}).get("type") in ("any", "tool"):
        yield "Thinking may not be enabled when tool_choice forces tool use."
    if request.get("temperature") not in (None, 1):
        yield "`temperature` may only be set to 1 when thinking is enabled."
    if thinking["type"] != "enabled":
        return
    if thinking["budget_tokens"] < 1024:
        yield "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"
    if "max_tokens" in request and request["max_tokens"] <= thinking["budget_tokens"]:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    last = next((turn.blocks for turn in reversed(turns) if turn.role == "assistant"), [])
    if any(block["type"] == "tool_use" for _, block in last) and (found := last[0][1]["type"]) != "thinking":
        yield (
            f"{last[0][0]}.type: Expected `thinking` or `redacted_thinking`, but found `{found}`. "
            "When `thinking` is enabled, a final `assistant` message must start with a thinking block."
        )
