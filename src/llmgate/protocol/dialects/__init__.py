"""One module for each API. No other code knows the fields of a request or the events of an answer."""

from llmgate.protocol.dialects import anthropic, chat, generic, llamacpp, ollama, responses, sglang
from llmgate.protocol.dialects.base import Dialect

OPENAI: Dialect = chat.OpenAI()
RESPONSES: Dialect = responses.Responses()
ANTHROPIC: Dialect = anthropic.Anthropic()
OLLAMA: Dialect = ollama.Ollama()
LLAMA: Dialect = llamacpp.LlamaCpp()
SGLANG: Dialect = sglang.Sglang()
INVOCATIONS: Dialect = chat.Invocations()
GENERIC: Dialect = generic.Generic()

BY_PATH = {path: d for d in (OPENAI, RESPONSES, ANTHROPIC, OLLAMA, LLAMA, SGLANG, INVOCATIONS) for path in d.operations}
