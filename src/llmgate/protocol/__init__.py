"""Bytes in, bytes out, no I/O. The names here are public, for plugins that read or make answers."""

from llmgate.protocol.body import Body
from llmgate.protocol.dialects import ANTHROPIC, GENERIC, LLAMA, OLLAMA, OPENAI, RESPONSES
from llmgate.protocol.dialects.base import Beats, Dialect
from llmgate.protocol.dialects.chat import CHAT, COMPLETION
from llmgate.protocol.dialects.completions import assemble_completion, choices_of, completion_events, usage_object
from llmgate.protocol.dialects.operation import Operation
from llmgate.protocol.dialects.responses import RESPONSE
from llmgate.protocol.estimate import BYTES_PER_TOKEN
from llmgate.protocol.events import DONE, NDJSON, SSE, Event
from llmgate.protocol.jsontext import Json, loads

__all__ = [
    "ANTHROPIC", "BYTES_PER_TOKEN", "CHAT", "COMPLETION", "DONE", "GENERIC", "LLAMA", "NDJSON", "OLLAMA", "OPENAI",
    "RESPONSE", "RESPONSES", "SSE", "Beats", "Body", "Dialect", "Event", "Json", "Operation", "assemble_completion",
    "choices_of", "completion_events", "loads", "usage_object",
]  # fmt: skip
