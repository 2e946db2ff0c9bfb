"""One module for each API. No other code knows the fields of a request or the events of an answer."""

from llmgate.protocol.dialects import anthropic, chat, generic, llamacpp, ollama, responses, sglang

OPENAI = chat.OpenAI()
RESPONSES = responses.Responses()
ANTHROPIC = anthropic.Anthropic()
OLLAMA = ollama.Ollama()
LLAMA = llamacpp.LlamaCpp()
SGLANG = sglang.Sglang()
INVOCATIONS = chat.Invocations()
GENERIC = generic.Generic()

BY_PATH = {path: d for d in (OPENAI, RESPONSES, ANTHROPIC, OLLAMA, LLAMA, SGLANG, INVOCATIONS) for path in d.operations}
