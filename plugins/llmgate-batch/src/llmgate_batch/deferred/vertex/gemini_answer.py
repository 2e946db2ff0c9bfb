"""Reads Gemini's GenerateContentResponse as a chat completion. Any of its fields may be missing or null."""

import secrets
import time

from llmgate import Usage
from llmgate.protocol import Json, encode, usage_object
from llmgate_batch.deferred.provider import Result

_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_FINISH_REASONS = {
    "STOP": "stop",
    **dict.fromkeys(("MAX_TOKENS", "CONTINUATION"), "length"),
    **dict.fromkeys((*_FILTERS, *(f"IMAGE_{name}" for name in _FILTERS)), "content_filter"),
}


def read(response: Json) -> Result:
    try:
        return _read(response)
    except (LookupError, TypeError, AttributeError):
        return Result.error(502, "batch_failed", "its result is malformed")


def _read(response: Json) -> Result:
    blocked = (response.get("promptFeedback") or {}).get("blockReason")
    candidates = [{"finishReason": "SAFETY"}] if blocked else response.get("candidates") or [{}]
    for candidate in candidates:
        if (reason := candidate.get("finishReason")) not in _FINISH_REASONS:  # Such as MALFORMED_FUNCTION_CALL.
            return Result.error(502, "batch_failed", f"the model's answer ended with the reason {reason}")
    completion = {
        "id": f"chatcmpl-{response.get('responseId') or secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": response.get("modelVersion") or "",
        "choices": [_choice(index, candidate) for index, candidate in enumerate(candidates)],
    }
    counts = response.get("usageMetadata")
    return Result(200, completion | ({"usage": usage_object(_usage(counts))} if counts else {}))


def _choice(index: int, candidate: Json) -> Json:
    parts = (candidate.get("content") or {}).get("parts") or []
    said = [part for part in parts if not part.get("thought")]
    calls = [_tool_call(part) for part in said if part.get("functionCall")]
    more = {
        "reasoning_content": "".join(part.get("text") or "" for part in parts if part.get("thought")),
        "tool_calls": calls,
        "images": [_image(part["inlineData"]) for part in said if part.get("inlineData")],
    }
    text = "".join(part.get("text") or "" for part in said)
    message: Json = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
    message |= {name: value for name, value in more.items() if value}
    for part in parts:
        message |= {} if part.get("functionCall") else _signature(part)
    reason = _FINISH_REASONS[candidate["finishReason"]]
    reason = "tool_calls" if calls and reason == "stop" else reason
    return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}


def _tool_call(part: Json) -> Json:
    call = part["functionCall"]
    function = {"name": call["name"], "arguments": encode(call.get("args") or {}).decode()}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function} | _signature(part)


def _signature(part: Json) -> Json:
    """Where Gemini's own chat route puts it."""
    signature = part.get("thoughtSignature")
    return {"extra_content": {"google": {"thought_signature": signature}}} if signature else {}


def _image(blob: Json) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:{blob['mimeType']};base64,{blob['data']}"}}


def _usage(counts: Json) -> Usage:
    def count(name: str) -> int:
        return counts.get(f"{name}TokenCount") or 0

    return Usage(
        prompt_tokens=count("prompt") + count("toolUsePrompt"),
        completion_tokens=count("candidates") + count("thoughts"),
        cached_tokens=count("cachedContent"),
        reasoning_tokens=count("thoughts"),
    )
