"""Bytes in, bytes out, no I/O. The names here are public, for plugins that read or make answers."""

from llmgate.protocol.blocks import SUMMARY_PREFIX
from llmgate.protocol.body import Body
from llmgate.protocol.dialects import ANTHROPIC, GENERIC, LLAMA, OLLAMA, OPENAI, RESPONSES
from llmgate.protocol.dialects.anthropic import BILLING_BLOCK, MESSAGE
from llmgate.protocol.dialects.base import Beats, Dialect
from llmgate.protocol.dialects.chat import CHAT, COMPLETION
from llmgate.protocol.dialects.completions import assemble_completion, choices_of, completion_events, usage_object
from llmgate.protocol.dialects.ollama import OLLAMA_CHAT, OLLAMA_EMBED, OLLAMA_EMBEDDING, OLLAMA_GENERATE
from llmgate.protocol.dialects.operation import Operation
from llmgate.protocol.dialects.response_object import response_object
from llmgate.protocol.dialects.responses import COMPACTION, RESPONSE, response_error
from llmgate.protocol.estimate import BYTES_PER_TOKEN
from llmgate.protocol.events import DONE, NDJSON, SSE, Event
from llmgate.protocol.jsontext import Json, encode, loads
from llmgate.protocol.overflow import Overflow

__all__ = [
    "ANTHROPIC", "BILLING_BLOCK", "BYTES_PER_TOKEN", "CHAT", "COMPACTION", "COMPLETION", "DONE", "GENERIC", "LLAMA",
    "MESSAGE", "NDJSON", "OLLAMA", "OLLAMA_CHAT", "OLLAMA_EMBED", "OLLAMA_EMBEDDING", "OLLAMA_GENERATE", "OPENAI",
    "RESPONSE", "RESPONSES", "SSE", "SUMMARY_PREFIX", "Beats", "Body", "Dialect", "Event", "Json", "Operation",
    "Overflow", "assemble_completion", "choices_of", "completion_events", "encode", "loads", "response_error",
    "response_object", "usage_object",
]  # fmt: skip
