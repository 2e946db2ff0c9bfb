"""Reads a request of Ollama's /api/chat or /api/generate."""

from base64 import b64decode

import filetype

from llmgate import Call, invalid
from llmgate.builtin.translate.hub import Hub, schema_format, unsupported
from llmgate.builtin.translate.requests.history import Content, History, as_text, image_part
from llmgate.builtin.translate.tools import Tool
from llmgate.protocol import OLLAMA_CHAT, Json, encode

_READ = ("messages", "tools", "prompt", "system", "images", "options", "format", "think")
_REFUSED = ("suffix", "template", "context", "raw", "logprobs", "top_logprobs", "width", "height", "steps")
_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty"),
)
_SIGNATURE_CHARACTERS = 360


def read(call: Call, hub: Hub) -> None:
    hub.copy_fields(call, carried={}, read=_READ, refused=_REFUSED)
    hub.place = "options"
    for name, value in (call.get("options") or {}).items():
        if name in _OPTIONS and value is not None and (name, value) != ("seed", -1):
            hub.fields[name] = value
        elif name not in ("num_predict", *_OPTIONS) and value is not None:
            hub.leave_out(f"options.{name}")
    hub.place = "format"
    if shape := call.get("format"):
        hub.fields["response_format"] = {"type": "json_object"} if shape == "json" else schema_format({**shape})
    if (think := call.get("think")) is not None:
        hub.fields["reasoning_effort"] = think if isinstance(think, str) else "auto" if think else "none"
    hub.place = "tools"
    for function in (tool["function"] for tool in call.get("tools") or ()):
        tool, about = Tool(as_text(function["name"])), function.get("description")
        hub.tools.add(tool, about, function.get("parameters"), strict=False, deferred=False)
    history, unanswered, hub.place = History(), _Unanswered(), "messages"
    for place, message in _messages(call).items():
        hub.place = place
        _read_message(message, history, unanswered, hub)
    hub.continues = history.ends_with_assistant_text
    hub.finish(history.messages())


def only_loads(call: Call) -> bool:
    """A request with no prompt asks Ollama to load or unload the model."""
    return not any(call.get(name) for name in ("messages", "prompt", "input", "images"))


class _Unanswered:
    """Older clients send no ids, so calls are numbered, and results are paired with them by name and order."""

    def __init__(self) -> None:
        self._count = 0
        self._calls: list[tuple[str, str]] = []

    def new_turn(self) -> None:
        self._calls = []

    def add(self, call_id: str | None, name: str) -> str:
        self._count += 1
        self._calls.append((call_id or f"call{self._count:05}", name))  # Mistral's templates want nine characters.
        return self._calls[-1][0]

    def take(self, call_id: str | None, name: str | None) -> str | None:
        matches = [c for c in self._calls if c[0] == call_id] or [c for c in self._calls if c[1] == name] or self._calls
        return self._calls.pop(self._calls.index(matches[0]))[0] if matches else None


def _messages(call: Call) -> dict[str, Json]:
    """By their places in the request."""
    if call.route.operation is OLLAMA_CHAT:
        return {f"messages[{number}]": message for number, message in enumerate(call.get("messages") or ())}
    return {
        "system": {"role": "system", "content": call.get("system")},
        "images": {"role": "user", "images": call.get("images")},
        "prompt": {"role": "user", "content": call.get("prompt")},
    }


def _read_message(message: Json, history: History, unanswered: _Unanswered, hub: Hub) -> None:
    role, images = message["role"].lower(), [_image(data, hub.place) for data in message.get("images") or ()]
    content: Content = [*images, as_text(message.get("content") or "")]
    if role == "assistant":
        unanswered.new_turn()
        history.reasoning(as_text(message.get("thinking") or ""))
        history.assistant(content)
        for call in message.get("tool_calls") or ():
            name, arguments = as_text(call["function"]["name"]), call["function"].get("arguments") or {}
            text = arguments if isinstance(arguments, str) else encode(arguments).decode()
            history.call(unanswered.add(call.get("id"), name), hub.tools.flat_name(name), text)
    elif role == "tool" and (call_id := unanswered.take(message.get("tool_call_id"), message.get("tool_name"))):
        history.result(call_id, content, hub.place)
    elif role in ("user", "tool"):  # Ollama takes a result that has no call, and chat does not.
        history.user(content)
    elif role == "system":
        history.system(content)
    else:
        raise unsupported(f"the role {role!r}", "messages")


def _image(data: str, place: str) -> Json:
    data = "".join(data.split())
    if (media_type := filetype.guess_mime(b64decode(data[:_SIGNATURE_CHARACTERS]) or b" ")) is None:
        raise invalid(f"`{place}` has an image that is of no known type, or not in base64.", place)
    if media_type == "audio/x-wav":
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    return image_part(f"data:{media_type};base64,{data}")
