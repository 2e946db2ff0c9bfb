"""What each kind of server would misread in a request."""

from __future__ import annotations

from llmgate import Backend, Call


def suited(call: Call, backend: Backend) -> Call:
    if call.route.name in ("chat", "completions") and not call.stream:
        call = call.without("stream_options")  # vLLM refuses it.
    if backend.kind == "ollama" and call.route.name == "chat":
        most = call.get("max_completion_tokens")
        if most is not None and call.get("max_tokens") is None:
            call = call.with_fields(max_tokens=most)
    return call
