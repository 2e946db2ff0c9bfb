"""Reads a call into the hub's form, once however many backends it is tried on."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmgate import Call, GatewayError, invalid
from llmgate.builtin.translate.hub import Hub
from llmgate.builtin.translate.requests import from_chat, from_messages, from_ollama, from_responses
from llmgate.protocol import ANTHROPIC, OLLAMA, OPENAI, RESPONSES

_READERS = {
    OPENAI: from_chat.read,
    ANTHROPIC: from_messages.read,
    RESPONSES: from_responses.read,
    OLLAMA: from_ollama.read,
}
_SHARED = "translate.hub"
_UNCOUNTED_BYTES = 64 * 1024


def hub_of(call: Call) -> Hub:
    """Raises `GatewayError` if the call is malformed, or has something that cannot be carried."""
    body, hub = call.shared.get(_SHARED, (None, None))
    if body is not call.body:
        if body is None and len(call.body.raw) > _UNCOUNTED_BYTES:
            call.client.hold(len(call.body.raw))
        with checking(hub := Hub()):
            _READERS[call.route.dialect](call, hub)
        call.shared[_SHARED] = call.body, hub
    assert isinstance(hub, Hub)
    return hub


@contextmanager
def checking(hub: Hub) -> Iterator[None]:
    """The readers take a request's shape on trust, and this names the place where that failed."""
    try:
        yield
    except GatewayError as error:
        where = hub.place if error.param in ("messages", "input") and hub.place else error.param
        if where and f"`{where}`" not in error.message:  # Not every dialect's errors have `param`.
            error.message += f" It is in `{where}`."
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        missing = isinstance(error, KeyError) and f"it lacks {str(error)[:60]}, or has that as an unknown value"
        refusal = invalid(f"`{hub.place}` is malformed: {missing or 'a value has the wrong type or form'}.", hub.place)
        refusal.summary = f"`{hub.place}` is malformed."
        raise refusal from None
