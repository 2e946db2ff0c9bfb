"""Turns a LiteLLM or llama-swap file into llmgate.toml."""
