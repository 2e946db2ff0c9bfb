"""A response that has just begun, with every field that OpenAI's schema or Open Responses requires."""

import secrets
import time
from typing import Any

from llmgate.protocol.body import Body
from llmgate.protocol.jsontext import Json

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier")),
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "truncation": "disabled",
    "background": False,
}


def response_object(model: str, request: Body) -> Json:
    """It repeats the request's settings."""
    response = {"id": f"resp_{secrets.token_hex(24)}", "object": "response", "created_at": int(time.time())}
    response |= {"model": model, "status": "in_progress", "output": [], "service_tier": "default", "store": False}
    response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
    response |= {name: usual if (value := request.get(name)) is None else value for name, usual in _ECHOED.items()}
    tools = request.get("tools")
    return response | {
        "tools": [_tool(tool) for tool in tools] if isinstance(tools, list) else [],
        "metadata": _with_defaults(request.get("metadata")),
        "reasoning": _with_defaults(request.get("reasoning"), effort=None, summary=None),
        "text": _with_defaults(request.get("text"), format={"type": "text"}),
    }


def _tool(tool: Any) -> Any:
    is_function = isinstance(tool, dict) and tool.get("type") == "function"
    return _with_defaults(tool, description=None, parameters=None, strict=False) if is_function else tool


def _with_defaults(stated: object, **defaults: object) -> Json:
    return defaults | ({k: v for k, v in stated.items() if v is not None} if isinstance(stated, dict) else {})
