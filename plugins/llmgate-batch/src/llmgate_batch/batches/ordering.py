"""Sorts requests so that those which start alike run together, and find their prefix in a server's cache."""

from typing import Any
from zlib import crc32

import msgspec

# In the order that a chat template lays them out.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")
_SMALLEST_BLOCK = 32


def sort_key(body: dict[str, Any]) -> bytes:
    """A checksum of the model, then of each block of the prompt. Blocks grow, so a megabyte takes about 80."""
    prompt = memoryview(msgspec.json.encode([body[name] for name in _PROMPT_FIELDS if name in body], order="sorted"))
    sums, start = [crc32(body["model"].encode())], 0
    while start < len(prompt):
        end = start + max(_SMALLEST_BLOCK, start // 8)
        sums.append(crc32(prompt[start:end]))
        start = end
    return b"".join([checksum.to_bytes(4) for checksum in sums])
