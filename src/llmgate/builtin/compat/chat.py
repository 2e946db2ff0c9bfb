"""Repairs chat requests and answers."""

from collections.abc import Collection

from llmgate import Call
from llmgate.protocol import Json, choices_of

_OTHER_NAME = {"reasoning": "reasoning_content", "reasoning_content": "reasoning"}


def with_tool_choice_met(call: Call, ignored: Collection[str]) -> Call:
    """For a server that ignores a `tool_choice`, offers only the tools that the choice allows."""
    choice = call.get("tool_choice") if ignored else None
    if choice == "none" and choice in ignored:
        return call.without("tools", "tool_choice")
    tools = call.get("tools") if isinstance(choice, dict) and "function" in ignored else None
    if isinstance(tools, list) and (chosen := [tool for tool in tools if _name(tool) == _name(choice)]):
        call = call.with_fields(tools=chosen, tool_choice=(choice := "required"))
    if choice == "required" and choice in ignored:
        call.record.notes["repair"] = {"left_out": ["tool_choice"]}  # Agents send it on every call.
    return call


def _name(tool: object) -> object:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None


class ChatRepair:
    """Each method changes what it is given, and says whether it did."""

    def __init__(self, reasoning_field: str | None) -> None:
        self._reasoning_field = reasoning_field
        self._ids: dict[str, list[object]] = {}
        """The tool calls of each choice."""
        self._places: dict[tuple[str, str], int] = {}
        """Where the call now at each of the server's indexes belongs."""

    def repair_answer(self, answer: Json) -> bool:
        return sum(self._rename(choice.get("message")) for choice in choices_of(answer)) > 0

    def repair_event(self, chunk: Json) -> bool:
        changed = False
        for choice in choices_of(chunk):
            if isinstance(delta := choice.get("delta"), dict):
                changed |= self._rename(delta)
                for tool_call in delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else ():
                    changed |= isinstance(tool_call, dict) and self._renumber(str(choice.get("index")), tool_call)
            if choice.get("finish_reason") == "stop" and self._ids.get(str(choice.get("index"))):
                choice["finish_reason"], changed = "tool_calls", True
        return changed

    def _rename(self, message: object) -> bool:
        wanted = self._reasoning_field
        if wanted is None or not isinstance(message, dict) or not isinstance(message.get(_OTHER_NAME[wanted]), str):
            return False
        message[wanted] = message.pop(_OTHER_NAME[wanted])
        return True

    def _renumber(self, choice: str, tool_call: Json) -> bool:
        """Some servers give every call the index 0, and clients then join them into one."""
        ids, given = self._ids.setdefault(choice, []), tool_call.get("index")
        unnumbered = given is None and _name(tool_call)  # Gemini may give a call neither an index nor an id.
        if name := tool_call.get("id") or (unnumbered and len(ids) + 1):
            if name not in ids:
                ids.append(name)
            self._places[choice, str(given)] = ids.index(name)
        tool_call["index"] = self._places.get((choice, str(given)), given)
        return bool(tool_call["index"] != given)
