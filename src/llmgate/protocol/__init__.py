"""Bytes in, bytes out, no I/O. The names here are public, for plugins that read or make answers."""

from llmgate.protocol.body import Body
from llmgate.protocol.completions import assemble_completion, choices_of, completion_events, usage_object
from llmgate.protocol.dialects import ANTHROPIC, GENERIC, LLAMA, OLLAMA, OPENAI, RESPONSES, Dialect
from llmgate.protocol.events import DONE, NDJSON, SSE, Event
from llmgate.protocol.jsontext import loads

__all__ = [
    "ANTHROPIC",
    "DONE",
    "GENERIC",
    "LLAMA",
    "NDJSON",
    "OLLAMA",
    "OPENAI",
    "RESPONSES",
    "SSE",
    "Body",
    "Dialect",
    "Event",
    "assemble_completion",
    "choices_of",
    "completion_events",
    "loads",
    "usage_object",
]
