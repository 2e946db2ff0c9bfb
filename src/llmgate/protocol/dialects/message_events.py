"""A whole answer of the Messages API, as the stream that would have built it."""

from collections.abc import Iterator

from llmgate.protocol import jsontext
from llmgate.protocol.events import Event
from llmgate.protocol.jsontext import Json

_DELTAS = ("text", "thinking", "signature")


def message_events(message: Json) -> Iterator[Event]:
    stop = {"stop_reason": message.get("stop_reason"), "stop_sequence": message.get("stop_sequence")}
    usage = {"output_tokens": 0} | (message.get("usage") or {})
    yield _event("message_start", message=message | dict.fromkeys(stop) | {"content": []})
    for index, block in enumerate(message["content"]):
        texts = [name for name in _DELTAS if name in block]
        empty: Json = dict.fromkeys(texts, "") | ({"input": {}} if "input" in block else {})
        yield _event("content_block_start", index=index, content_block=block | empty)
        for name in texts:
            yield _event("content_block_delta", index=index, delta={"type": f"{name}_delta", name: block[name]})
        if "input" in block:
            delta = {"type": "input_json_delta", "partial_json": jsontext.encode(block["input"]).decode()}
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=stop, usage=usage)
    yield _event("message_stop")


def _event(step: str, **fields: object) -> Event:
    return Event.sse({"type": step, **fields}, step)
