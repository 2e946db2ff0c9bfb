"""Where each dialect says how many answers it wants, and how long each may be."""

from __future__ import annotations

import re
from typing import Any

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body, JsonBody
from llmgate.routes import Kind, ModelRoute

# By route name. The first is the one that every server reads; llama.cpp prefers its own `n_predict` on any route.
_FIELDS = {
    "chat": ("max_tokens", "max_completion_tokens", "n_predict"),
    "completions": ("max_tokens", "n_predict"),
    "messages": ("max_tokens", "n_predict"),
    "responses": ("max_output_tokens", "max_tokens", "n_predict"),
    "llama.cpp": ("n_predict", "max_tokens"),
    "invocations": ("max_tokens", "max_completion_tokens"),
}
_NESTED = {
    "/api/chat": ("options", "num_predict"),
    "/api/generate": ("options", "num_predict"),
    "/generate": ("sampling_params", "max_new_tokens"),
}
_LIST_OF_PROMPTS = re.compile(rb'\[\s*+["\[{]')  # A list of numbers is one prompt, as tokens.


def generates(route: ModelRoute) -> bool:
    return route.path in _NESTED or (route.name in _FIELDS and route.path != "/embedding")


def fields(route: ModelRoute) -> tuple[str, ...]:
    """Those at the top of the body."""
    return _FIELDS.get(route.name, ()) if generates(route) else ()


def prompts(body: Body) -> int:
    """A completion may have a list of prompts, each with answers of its own."""
    view = body.view("prompt") if isinstance(body, JsonBody) else None
    return jsontext.length(view) if view is not None and _LIST_OF_PROMPTS.match(view) else 1


def max_tokens(route: ModelRoute, body: Body) -> int | None:
    """Servers differ in which field wins, so the largest counts. Zero or less means no limit to some."""
    stated: list[Any]
    if route.path in _NESTED:
        holder, name = _NESTED[route.path]
        stated = [_table(body, holder).get(name)]
    else:
        stated = [value for name in _FIELDS.get(route.name, ()) if (value := body.get(name)) is not None]
    limits = [_limit(value) for value in stated]
    return max(limits) if limits and all(limits) else None


def capped(route: ModelRoute, body: Body, most: int, kind: Kind | None) -> dict[str, Any]:
    """The fields to change, for a server of this kind if that is known."""
    if route.path in _NESTED:
        holder, name = _NESTED[route.path]
        table = _table(body, holder)
        return {} if _within(table.get(name), most) else {holder: table | {name: _lowered(table.get(name), most)}}
    names = fields(route)
    stated = {name: value for name in names if (value := body.get(name)) is not None}
    # OpenAI refuses `max_tokens` beside `max_completion_tokens`, and Ollama reads only the first.
    if names and names[0] not in stated and not ("max_completion_tokens" in stated and kind in (None, "openai")):
        return dict.fromkeys([names[0], *stated], min([most, *filter(None, map(_limit, stated.values()))]))
    return {name: _lowered(value, most) for name, value in stated.items() if not _within(value, most)}


def _table(body: Body, name: str) -> dict[str, Any]:
    found = body.get(name)
    return found if isinstance(found, dict) else {}


def _limit(value: object) -> int:
    """0 if it is none. Some clients send 5.0 or "5", and some servers take those."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19:
        return int(value)
    return int(value) if isinstance(value, int | float) and not isinstance(value, bool) and value >= 1 else 0


def _within(value: object, most: int) -> bool:
    """Only an integer is sure to be obeyed."""
    return type(value) is int and 0 < value <= most


def _lowered(value: object, most: int) -> int:
    return min(_limit(value) or most, most)
