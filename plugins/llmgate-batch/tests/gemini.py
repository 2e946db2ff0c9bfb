"""A Gemini model with no model. Google's SDK's types check each request and answer, and refuse unknown fields."""

import base64
import hashlib
import json

from google.genai import types

from llmgate.testing import Refusal

FIELDS = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig", "labels"}
UNSIGNED = "skip_thought_signature_validator"


def signature_of(name):
    return base64.b64encode(hashlib.sha256(name.encode()).digest()).decode()


def generate(request, reply):
    """A GenerateContentResponse, or a `Refusal`."""
    if problem := next(problems(request), None):
        return Refusal(400, problem)
    if isinstance(reply, Refusal | dict):
        return reply
    config = request.get("generationConfig", {})
    shows = reply.reasoning and config.get("thinkingConfig", {}).get("includeThoughts")
    parts = [{"text": reply.reasoning, "thought": True}] if shows else []
    parts += [{"text": reply.text}] if reply.text else []
    for number, (name, arguments) in enumerate(reply.tool_calls):
        signed = {} if number else {"thoughtSignature": signature_of(name)}
        parts.append({"functionCall": {"name": name, "args": arguments}, **signed})
    candidates = [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]
    candidates *= config.get("candidateCount", 1)
    counts = {"promptTokenCount": 5, "candidatesTokenCount": 3, "thoughtsTokenCount": len(reply.reasoning.split())}
    usage = counts | {"totalTokenCount": sum(counts.values()), "cachedContentTokenCount": 2, "trafficType": "ON_DEMAND"}
    response = {"candidates": candidates, "usageMetadata": usage, "modelVersion": "gemini", "responseId": "r1"}
    types.GenerateContentResponse.model_validate_json(json.dumps(response))
    return response


def problems(request):
    for name in request.keys() - FIELDS:
        yield f'Invalid JSON payload received. Unknown name "{name}".'
    typed = [(types.Content, content) for content in (*request["contents"], request.get("systemInstruction", {}))]
    typed += [(types.Tool, tool) for tool in request.get("tools", ())]
    typed += [(types.ToolConfig, request.get("toolConfig", {}))]
    for kind, value in [*typed, (types.GenerationConfig, request.get("generationConfig", {}))]:
        try:
            kind.model_validate_json(json.dumps(value))
        except ValueError as error:
            yield f"Invalid JSON payload received. {error}"
    calls = []
    for content in request["contents"]:
        parts = content["parts"]
        if content["role"] not in ("user", "model"):
            yield "Please use a valid role: user, model."
        if not parts or any(part.get("text") == "" for part in parts):
            yield "Unable to submit request because it must have a text parameter."
        if [part["functionResponse"]["name"] for part in parts if "functionResponse" in part] != calls:
            yield "Please ensure that the number of function response parts is equal to that of function call parts."
        calling = [part for part in parts if "functionCall" in part]
        calls = [part["functionCall"]["name"] for part in calling]
        if calling and calling[0].get("thoughtSignature") not in (signature_of(calls[0]), UNSIGNED):
            yield f"Function call `{calls[0]}` is missing a `thought_signature`."
