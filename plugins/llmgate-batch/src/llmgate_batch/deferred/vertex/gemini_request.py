"""Writes a chat request as Gemini's GenerateContentRequest."""

import mimetypes
import re
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from llmgate import GatewayError, invalid
from llmgate.protocol import Json, loads

_SETTINGS = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "n": "candidateCount",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_CAPS = ("max_tokens", "max_completion_tokens")
_READ = {*_SETTINGS, *_CAPS, "model", "messages", "tools", "tool_choice", "response_format", "reasoning_effort", "stop"}
_REFUSED = {
    *("logprobs", "top_logprobs", "logit_bias", "audio", "web_search_options", "functions", "function_call"),
    *("grammar", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}
"""The answer would be wrong without these."""
_SYSTEM = ("system", "developer")
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_EFFORTS = {
    "none": (0, "MINIMAL"),
    "minimal": (1024, "MINIMAL"),
    "low": (1024, "LOW"),
    "medium": (8192, "MEDIUM"),
    **dict.fromkeys(("high", "xhigh", "max"), (24576, "HIGH")),
}
"""The budget that Gemini 2.5 takes, and the level that later models take."""
_UNSIGNED = "skip_thought_signature_validator"  # Google's own value for a call whose signature is not known.


def write(fields: Json) -> tuple[Json, list[str]]:
    """The request, and the names of the fields that it leaves out."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(_REFUSED & fields.keys()):
        if fields[name] or name == "web_search_options":
            raise unsupported(f"the field `{name}`", name)
    left_out = [name for name in fields if name not in _READ and name not in _REFUSED]
    if any(tool.get("function", {}).get("strict") for tool in fields.get("tools", ())):
        left_out.append("tools.strict")
    if any(message.get("name") and message["role"] != "tool" for message in fields["messages"]):
        left_out.append("messages.name")
    request = _conversation(fields["messages"]) | _tools(fields) | {"generationConfig": _config(fields)}
    # Vertex AI may fail a whole job for an empty object.
    return {name: value for name, value in request.items() if value}, left_out


def unsupported(what: str, param: str) -> GatewayError:
    return invalid(f"A batch job on Vertex AI cannot have {what}.", param, code="unsupported_parameter")


def _config(fields: Json) -> Json:
    config = {theirs: fields[name] for name, theirs in _SETTINGS.items() if name in fields}
    if caps := [fields[name] for name in _CAPS if name in fields]:
        config["maxOutputTokens"] = min(caps)
    if stop := fields.get("stop"):
        config["stopSequences"] = [stop] if isinstance(stop, str) else stop
    if thinking := _thinking(fields["model"], fields.get("reasoning_effort")):
        config["thinkingConfig"] = thinking
    if (shape := fields.get("response_format", {"type": "text"}))["type"] != "text":
        config["responseMimeType"] = "application/json"
        if shape["type"] != "json_object" and (schema := shape["json_schema"].get("schema")):
            config["responseJsonSchema"] = _schema(schema)
    return config


def _thinking(model: str, effort: str | None) -> Json:
    if effort is None:  # A model that does not think refuses even this.
        return {"includeThoughts": True} if re.search(r"gemini-(2\.5|[3-9])(?!.*-image)", model) else {}
    if effort not in _EFFORTS:
        raise invalid(f"`reasoning_effort` must be one of {', '.join(_EFFORTS)}.", "reasoning_effort")
    budget, level = _EFFORTS[effort]
    if re.search(r"gemini-[\d.]+-pro", model):  # It cannot think any less.
        budget, level = max(budget, 128), "LOW" if level == "MINIMAL" else level
    amount = {"thinkingLevel": level} if re.search(r"gemini-[3-9]", model) else {"thinkingBudget": budget}
    return {**amount, "includeThoughts": effort != "none"}


def _tools(fields: Json) -> Json:
    if not (declared := [_declaration(tool) for tool in fields.get("tools", ())]):
        return {}
    choice = fields.get("tool_choice", "auto")
    if isinstance(choice, str):
        calling: Json = {"mode": _MODES[choice]}
    elif choice["type"] == "function":
        calling = {"mode": "ANY", "allowedFunctionNames": [choice["function"]["name"]]}
    else:
        raise unsupported(f"a `tool_choice` of the type {choice['type']!r}", "tool_choice")
    return {"tools": [{"functionDeclarations": declared}], "toolConfig": {"functionCallingConfig": calling}}


def _declaration(tool: Json) -> Json:
    if tool["type"] != "function":
        raise unsupported(f"a tool of the type {tool['type']!r}", "tools")
    function = tool["function"]
    more = {"description": function.get("description"), "parametersJsonSchema": _schema(function.get("parameters"))}
    return {"name": function["name"]} | {name: value for name, value in more.items() if value}


def _schema(schema: Any) -> Any:
    """A tool with no parameters usually has this empty object, which says nothing."""
    if isinstance(schema, dict) and schema.get("properties") == {}:
        return {name: value for name, value in schema.items() if name != "properties"}
    return schema


def _conversation(messages: list[Json]) -> Json:
    system: list[Json] = []
    contents: list[Json] = []
    calls: list[Json] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        same = list(run)
        if role == "assistant":
            calls = [call for message in same for call in message.get("tool_calls") or ()]
            parts = [part for message in same for part in _model_parts(message)]
        elif role == "tool":
            parts = _results(same, calls)
        elif role == "user" or role in _SYSTEM:
            parts = [part for message in same for part in _parts(message.get("content"))]
        else:
            raise unsupported(f"the role {role!r}", "messages")
        if role in _SYSTEM and not contents:
            system += parts
        elif parts:
            contents.append({"role": "model" if role == "assistant" else "user", "parts": parts})
    if not contents and not system:
        raise invalid("`messages` must hold some content.", "messages")
    if not contents:
        return {"contents": [{"role": "user", "parts": system}]}
    return {"contents": contents, "systemInstruction": {"parts": system} if system else None}


def _model_parts(message: Json) -> list[Json]:
    for name in filter(message.get, ("function_call", "audio")):
        raise unsupported(f"a message's `{name}`", "messages")
    parts = _parts(message.get("content") or message.get("refusal"))
    if parts:
        parts[-1] |= _signature(message)
    for number, call in enumerate(message.get("tool_calls") or ()):
        signature = _signature(call) or ({"thoughtSignature": _UNSIGNED} if number == 0 else {})
        parts.append({"functionCall": _function_call(call["function"])} | signature)
    return parts


def _signature(holder: Json) -> Json:
    signature = ((holder.get("extra_content") or {}).get("google") or {}).get("thought_signature")
    return {"thoughtSignature": signature} if signature else {}


def _function_call(function: Json) -> Json:
    try:
        arguments = {**loads((function.get("arguments") or "{}").encode())}
    except (ValueError, TypeError):  # As when the token cap cut the call short.
        arguments = {"invalid_arguments": function["arguments"]}
    return {"name": function["name"]} | ({"args": arguments} if arguments else {})


def _results(messages: list[Json], calls: list[Json]) -> list[Json]:
    """Gemini pairs results with calls by their order."""
    waiting = list(messages)
    results = []
    for call in calls:
        if message := next((message for message in waiting if message["tool_call_id"] == call["id"]), None):
            waiting.remove(message)
            parts = _parts(message.get("content"))
            if not all("text" in part for part in parts):
                raise unsupported("anything but text in a tool's result", "messages")
            output = "\n\n".join(part["text"] for part in parts)
            results.append({"functionResponse": {"name": call["function"]["name"], "response": {"output": output}}})
    if waiting:
        raise invalid("A tool's result must follow the assistant message that has its call.", "messages")
    return results


def _parts(content: Any) -> list[Json]:
    parts = map(_part, [{"type": "text", "text": content}] if isinstance(content, str) else content or ())
    return [part for part in parts if part.get("text") != ""]  # It refuses empty text.


def _part(part: Json) -> Json:
    kind = part["type"]
    if kind in ("text", "refusal"):
        return {"text": part[kind]}
    if kind == "image_url":
        return _media(part[kind] if isinstance(part[kind], str) else part[kind]["url"])
    if kind == "input_audio":
        return {"inlineData": {"mimeType": f"audio/{part[kind]['format']}", "data": part[kind]["data"]}}
    if kind == "file" and (data := part[kind].get("file_data")):
        return _media(data if ":" in data else f"data:application/pdf;base64,{data}")
    raise unsupported(f"such a {kind!r} part", "messages")


def _media(url: str) -> Json:
    if url.startswith(("http://", "https://")):
        # Gemini requires a type, and the gateway does not fetch the URL to learn it.
        return {"fileData": {"mimeType": mimetypes.guess_type(urlsplit(url).path)[0] or "image/jpeg", "fileUri": url}}
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise invalid("An image or a file must be an http(s) URL, or a data URL in base64.", "messages")
    media_type = header.removeprefix("data:").partition(";")[0].replace("image/jpg", "image/jpeg")
    return {"inlineData": {"mimeType": media_type, "data": data}}
