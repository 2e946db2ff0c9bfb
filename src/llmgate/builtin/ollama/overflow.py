"""On its OpenAI and Anthropic routes, Ollama cuts a prompt that is too long, and no field turns that off.

So it is first asked to render the prompt, after a short message of ours. It drops messages from the front until the
rest fits, and if ours is gone, the prompt does not fit by its own count. Rendering generates nothing.
"""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from llmgate import Backend, BackendError, Call, CallNext, Failure, Reply
from llmgate.protocol import ANTHROPIC, OPENAI, RESPONSES, Json

_SMALLEST_CONTEXT = 256
_LOAD_SECONDS = 300  # Ollama's own limit. The call would have had to load the model anyway.
_TEXT_FIELDS = ("text", "content", "output", "arguments", "function", "tool_calls")


def may_overflow(call: Call, backend: Backend) -> bool:
    """A token is at least a byte. Its own routes have `truncate`, and Responses can ask for a cut."""
    if not call.route.gated or not (call.route.dialect in (OPENAI, RESPONSES, ANTHROPIC) or call.route.operation.pools):
        return False
    remote = backend.listed_name(call.model) in backend.remote_models
    large = len(call.body.raw) > (backend.context_for(call.model) or _SMALLEST_CONTEXT)
    return large and not remote and not (call.route.dialect is RESPONSES and call.get("truncation") == "auto")


@asynccontextmanager
async def unless_cut(call: Call, backend: Backend, call_next: CallNext) -> AsyncIterator[Reply]:
    lost = await _loses_first_message(call, backend, list(_messages(call)), list(_tools(call)))
    # Some templates show only the last message, and then nothing is proved.
    if lost and await _loses_first_message(call, backend, [{"role": "user", "content": "."}], []) is False:
        size = f" of {context} tokens" if (context := backend.context_for(call.model)) else ""
        message = f"Backend {backend.name!r}: the prompt is too long for the model's maximum context length{size}."
        raise BackendError(Failure.OVERFLOW, message, code="context_length_exceeded")
    async with call_next(call) as reply:
        yield reply


async def _loses_first_message(call: Call, backend: Backend, messages: list[Json], tools: list[Json]) -> bool | None:
    """None if the server would not say, in which case the call itself will meet the cause."""
    mark = secrets.token_hex(4)
    request = {"model": backend.listed_name(call.model), "messages": [{"role": "user", "content": mark}, *messages]}
    asking = {"tools": tools, "stream": False, "_debug_render_only": True, "options": {"num_predict": 1}}
    try:
        reply = await call.gateway.pool.fetch(backend, "/api/chat", request | asking, timeout=_LOAD_SECONDS)
        return mark not in reply.json()["_debug_info"]["rendered_template"]
    except (BackendError, ValueError, LookupError, TypeError):
        return None


def _messages(call: Call) -> Iterator[Json]:
    """Only what is surely in the prompt, so that one that fits is never refused."""
    for field in ("system", "instructions", "messages", "input", "prompt"):
        value = call.get(field)
        for message in value if isinstance(value, list) and field in ("messages", "input") else [value]:
            role = message.get("role") if isinstance(message, dict) else None
            role = "system" if field in ("system", "instructions") else role
            if text := "".join(_texts(message)):
                yield {"role": role if role in ("system", "assistant") else "user", "content": text}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict) and value.get("type") != "reasoning":
        for field in _TEXT_FIELDS:
            yield from _texts(value.get(field))


def _tools(call: Call) -> Iterator[Json]:
    for tool in tools if isinstance(tools := call.get("tools"), list) else ():
        if isinstance(tool, dict) and isinstance(about := tool.get("function", tool), dict) and "name" in about:
            schema = about.get("parameters") or about.get("input_schema") or {}
            function = {"name": about["name"], "description": about.get("description") or "", "parameters": schema}
            yield {"type": "function", "function": function}
