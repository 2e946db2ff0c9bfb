"""Reads a chat request, which is nearly the hub's form already."""

from llmgate import Call
from llmgate.builtin.translate.hub import Hub


def read(call: Call, hub: Hub) -> None:
    own = ("model", "stream", "stream_options", *call.max_tokens_fields)
    hub.fields = {
        name: value for name in call.body.names() if name not in own and (value := call.get(name)) is not None
    }
    hub.place = "messages"
    hub.continues = hub.fields["messages"][-1]["role"] == "assistant"
