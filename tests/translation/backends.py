"""A chat-only backend and an Anthropic one: scripted to the byte, or simulated and strict."""

import contextlib
import json
from dataclasses import dataclass

from anyio.from_thread import start_blocking_portal

from llmgate.testing import SimulatedServer, rig
from tests.faults.mocks import DONE, Mock, mocked, stream
from tests.support import off

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PNG_URL = f"data:image/png;base64,{PNG}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SIGNATURE = "c2lnbmVkIGJ5IEFudGhyb3BpYw=="
CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}


@dataclass(frozen=True)
class Says:
    text: str = ""
    reasoning: str = ""
    calls: tuple = ()
    """Each is an id, a name, and the text of its arguments."""
    finish: str = "stop"


def piece(index, arguments, name=None, call_id=None):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"index": index, "function": function} | ({"id": call_id, "type": "function"} if call_id else {})


def calling(*pieces):
    return {"tool_calls": list(pieces)}


def chat_chunks(deltas, finish="stop", usage=CHAT_USAGE):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "sim"}
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    if finish is None:
        return chunks
    last = head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}
    return [*chunks, last, head | {"choices": [], "usage": usage}, DONE]


def chat_streaming(*deltas, finish="stop"):
    return lambda body: stream(*chat_chunks(deltas, finish))


def chat_saying(says, usage=CHAT_USAGE, reasoning_field="reasoning_content"):
    message = {"role": "assistant", "content": says.text or None}
    message |= {reasoning_field: says.reasoning} if says.reasoning else {}
    pieces = [piece(n, arguments, name, call_id) for n, (call_id, name, arguments) in enumerate(says.calls)]

    def answer(body):
        if body.get("stream"):
            return stream(*chat_chunks([message, *map(calling, pieces)], says.finish, usage))
        calls = [{name: value for name, value in call.items() if name != "index"} for call in pieces]
        choice = {"index": 0, "message": message | (calling(*calls) if calls else {}), "finish_reason": says.finish}
        return {"id": "c", "object": "chat.completion", "model": "sim", "choices": [choice], "usage": usage}

    return answer


def _message(usage):
    usage = usage or {"input_tokens": 100, "output_tokens": 7}
    return {"id": "msg_1", "type": "message", "role": "assistant", "model": "sim", "usage": usage}


def anthropic_events(says, cut=lambda text: [text], usage=None):
    """As Anthropic writes them. `cut` makes the pieces of a text."""
    blocks = []
    if says.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": part} for part in cut(says.reasoning)]
        signed = {"type": "signature_delta", "signature": SIGNATURE}
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signed]))
    if says.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": part} for part in cut(says.text)]))
    for call_id, name, arguments in says.calls:
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in ["", *cut(arguments)]]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    message = _message(usage)
    opening = message | {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop, made = {"stop_reason": _STOP_REASONS[says.finish]}, {"output_tokens": message["usage"]["output_tokens"]}
    events += [{"type": "message_delta", "delta": stop, "usage": made}, {"type": "message_stop"}]
    return [f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode() for event in events]


def anthropic_saying(says, usage=None):
    def answer(body):
        if body.get("stream"):
            return stream(*anthropic_events(says, usage=usage))
        content = [{"type": "thinking", "thinking": says.reasoning, "signature": SIGNATURE}] if says.reasoning else []
        content += [{"type": "text", "text": says.text}] if says.text else []
        for call_id, name, arguments in says.calls:
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": _whole_part(arguments)})
        return _message(usage) | {"content": content, "stop_reason": _STOP_REASONS[says.finish]}

    return answer


def _whole_part(arguments):
    """In a whole answer, Anthropic gives even a call that was cut an object as its input."""
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


SAYING = {"chat": chat_saying, "anthropic": anthropic_saying}


@contextlib.asynccontextmanager
async def scripted(backend, answer=None, **options):
    """`answer` is a `Says`, or what `Mock` takes. `test.mock.bodies` is what the backend was sent."""
    answer = answer or Says("Fine.")
    own = {"kind": "anthropic"} if backend == "anthropic" else {"routes": ["chat", "embeddings"]}
    mock = Mock(SAYING[backend](answer) if isinstance(answer, Says) else answer, **own | options)
    async with mocked(mock, plugins=off("failover")) as test:
        test.mock = mock
        yield test


def simulated(backend, plugins=(), **options):
    """It refuses what the real API would, so a 200 shows that the request was acceptable."""
    if backend == "anthropic":
        return rig((SimulatedServer(kind="anthropic", **options), {"kind": "anthropic"}), plugins=plugins)
    routes = ["chat", "embeddings"]
    server = SimulatedServer(kind="openai", routes=routes, strict=True, **options)
    return rig((server, {"routes": routes}), plugins=plugins)


def sent(test, number=-1):
    """The body of a request that the backend got."""
    return test.servers[0].requests[number].json if test.servers else test.mock.bodies[number]


def left_out(test):
    return test.records[-1].notes["translate"].get("left_out", [])


def unmarked(value):
    if isinstance(value, dict):
        return {name: unmarked(inner) for name, inner in value.items() if name != "cache_control"}
    return [unmarked(inner) for inner in value] if isinstance(value, list) else value


class _Running:
    """Hypothesis prints the arguments of a failed example, and a rig would print every record."""

    def __init__(self, test, run):
        self._test, self.run = test, run

    def __getattr__(self, name):
        return getattr(self._test, name)


@contextlib.contextmanager
def running(manager):
    """For Hypothesis, whose examples share one gateway. `test.run(function, *args)` awaits in its loop."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(manager) as test:
        yield _Running(test, portal.call)
