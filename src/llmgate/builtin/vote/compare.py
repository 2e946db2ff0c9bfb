"""What a completion says, in a form that is equal wherever the meaning is."""

import re
from collections.abc import Hashable
from typing import Any

from llmgate.protocol import loads

# A template may open the block in the prompt, so that only its end shows; one that was cut off has no end.
_REASONING = re.compile(r"\A.*?</think(?:ing)?>|\A\s*<think(?:ing)?>.*", re.DOTALL)
_FENCED = re.compile(r"\A```(?:json)?\s*(.*?)```\Z", re.DOTALL)


def meaning(completion: dict[str, Any], extract: re.Pattern[str] | None = None) -> Hashable | None:
    """None if the answer is empty, nonsense or only reasoning, or if `extract` finds nothing in it."""
    try:
        choices = [_choice(choice, extract) for choice in completion["choices"]]
        hash(tuple(choices))
    except (TypeError, AttributeError, RecursionError):
        return None
    return None if None in choices else tuple(choices)


def is_empty(completion: dict[str, Any]) -> bool:
    """Whether it says nothing at all, not even reasoning."""
    said = [choice.get("message") or {"text": choice.get("text")} for choice in completion["choices"]]
    return not any(str(value or "").strip() for one in said for key, value in one.items() if key != "role")


def frozen(value: Any) -> Hashable:
    """JSON by value: key order and 1 against 1.0 do not matter, but true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("list", *map(frozen, value))
    hashable: Hashable = ("bool", value) if isinstance(value, bool) else value
    return hashable


def _choice(choice: dict[str, Any], extract: re.Pattern[str] | None) -> Hashable | None:
    message = choice.get("message") or {}
    content = message.get("content") or message.get("refusal") or choice.get("text") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content if isinstance(part, dict))
    text = _REASONING.sub("", str(content)).strip()
    functions = [call.get("function") or call.get("custom") or {} for call in message.get("tool_calls") or ()]
    calls = tuple((f.get("name"), _by_value(f.get("arguments", f.get("input")) or "{}")) for f in functions)
    if not (text or calls):
        return None
    if extract is not None and not calls:
        found = [*extract.finditer(text)]
        if not found:
            return None
        last = found[-1]  # A model that reasons aloud may name other answers on the way to its own.
        text = next((group for group in last.groups() if group is not None), last[0]).strip()
    return _by_value(text), calls


def _by_value(text: Any) -> Hashable:
    if not isinstance(text, str):
        return "json", frozen(text)
    fenced = _FENCED.match(text)
    try:
        value = loads((fenced[1] if fenced else text).encode())
        # 3.1 and 3.10 may be versions, and two long decimals may round to one float.
        return ("text", text) if isinstance(value, float) else ("json", frozen(value))
    except (ValueError, RecursionError):
        return "text", text
