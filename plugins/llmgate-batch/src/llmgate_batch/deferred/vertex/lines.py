"""The lines of Vertex AI's files. Open models have OpenAI's format, and Gemini has its own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlencode

import msgspec
from msgspec import Raw, Struct

from llmgate import ConfigError, invalid
from llmgate.protocol import Json, loads
from llmgate_batch.deferred import openai
from llmgate_batch.deferred.provider import Request, Result
from llmgate_batch.deferred.vertex import gemini_answer, gemini_request
from llmgate_batch.deferred.vertex.gemini_request import unsupported

_LABEL = "llmgate_call"  # Gemini's lines have no id, but each result repeats its request.
_MODEL = re.compile(r"(?:(?:publishers/)?([\w-]+)/(?:models/)?)?([\w.@-]+)")
_TUNED_MODEL = re.compile(r"projects/[\w.:-]+/locations/[\w-]+/models/[\w@-]+")
_HTTP_STATUS = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 14: 503, 16: 401}
"""For each code of google.rpc.Code."""


class ResultLine(Struct):
    """Google does not specify these lines, and one that cannot be decoded is a paid answer lost. So any type passes."""

    custom_id: str | None = None
    request: Any = None
    response: Any = None
    status: Any = None
    """Gemini's error."""
    error: Any = None
    """That of an open model, or of a line in a file of errors."""

    def call_id(self) -> str:
        labels = _object(_object(self.request).get("labels"))
        return self.custom_id or str(labels.get(_LABEL) or "")

    def result(self) -> Result:
        response = _object(self.response)
        if failure := _failure(self.status) or _failure(self.error) or _failure(response.get("error")):
            return failure
        if not response:
            return Result.error(502, "batch_failed", "the provider gave no answer")
        if self.custom_id is None:
            return gemini_answer.read(response)
        status, body = response.get("status_code"), response.get("body")
        if isinstance(status, int) and isinstance(body, dict):  # Wrapped, as in OpenAI's own files.
            return Result(status, body)
        return Result(200, response)


def check_model(model: str) -> None:
    if not (_MODEL.fullmatch(model) or _TUNED_MODEL.fullmatch(model)):
        raise ConfigError(f'models: {model!r} must be like "gemini-2.5-flash" or "meta/llama-3.3-70b-instruct-maas".')
    if re.search(r"(^|/)claude", model):
        raise ConfigError(f'models: {model!r} cannot be deferred on Vertex AI. Use provider = "anthropic".')


def prepare(request: Request) -> Request:
    fields, model = request.fields, request.fields["model"]
    if match := _MODEL.fullmatch(model):
        publisher, name = match[1] or "google", match[2]
        model = f"publishers/{publisher}/models/{name}"
        fields = fields | {"model": f"{publisher}/{name}"}
    path = f"{request.path}?{urlencode({'model': model})}"
    try:
        _refuse_stored_objects(fields.get("messages") or [])
        if _is_open(model):
            return Request(path, _without_signatures(fields), request.headers)
        if request.path.endswith("/embeddings"):
            raise unsupported("embeddings from one of Google's own models", "model")
        body, left_out = gemini_request.write(fields)
    except (LookupError, TypeError, AttributeError, ValueError):
        raise invalid("The request is not in the form of a chat completion.") from None
    return Request(path, body, request.headers, left_out)


def model_of(path: str) -> str:
    return parse_qs(path.partition("?")[2])["model"][0]


def input_file(path: str, bodies: Mapping[str, bytes]) -> bytes:
    if _is_open(model_of(path)):
        return openai.input_file(path.partition("?")[0], bodies)
    lines = [
        {"request": {**msgspec.json.decode(body, type=dict[str, Raw]), "labels": {_LABEL: name}}}
        for name, body in bodies.items()
    ]
    return msgspec.json.Encoder().encode_lines(lines)


def _is_open(model: str) -> bool:
    return model.endswith("-maas") or not model.startswith(("publishers/google/", "projects/"))


def _refuse_stored_objects(messages: list[Json]) -> None:
    """Vertex AI would read them with the operator's rights, and the bucket holds other callers' prompts."""
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            for name, held in part.items():
                values = held.values() if isinstance(held, dict) else () if name == "text" else [held]
                if any(re.match(r"\s*gs:", str(value), re.IGNORECASE) for value in values):
                    raise unsupported("a gs:// URL", "messages")


def _without_signatures(fields: Json) -> Json:
    """The backend's kind is Gemini's, so translation has added them."""
    for message in fields.get("messages") or ():
        for call in message.get("tool_calls") or ():
            call.pop("extra_content", None)
    return fields


def _object(column: Any) -> Json:
    """A column may hold its JSON as text, and after other words: 'Bad Request: {"error": {...}}'."""
    if isinstance(column, str):
        with suppress(ValueError):
            column = loads(column[column.index("{") :].encode())
    return column if isinstance(column, dict) else {}


def _failure(column: Any) -> Result | None:
    """None if the column is empty, or holds a status that reports nothing."""
    said = _object(column)
    said = _object(said.get("error")) or said
    if not any(said.values()) and (said or not column or column in ("null", "{}")):
        return None
    code = said["code"] if isinstance(said.get("code"), int) else 0
    status = code if 400 <= code < 600 else _HTTP_STATUS.get(code, 502)
    message = str(said.get("message") or column)
    if status == 400 and "thinking" in message:
        message += " (reasoning_effort)"  # The client's name for it, by which translation knows to leave it out.
    return Result.error(status, "invalid_request" if status == 400 else "batch_failed", message)
