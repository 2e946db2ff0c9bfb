"""Issues, rotates and revokes API keys at run time."""

from llmgate_keys.plugin import Keys

__all__ = ["Keys"]
