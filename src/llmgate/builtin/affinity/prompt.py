"""A prompt as a chain of hashes, one for each of its prefixes that a later prompt is likely to share."""

from __future__ import annotations

import re
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest as digest

from llmgate import Call
from llmgate.protocol import ANTHROPIC

# In the order that a chat template puts them, over all dialects.
_PREAMBLE = ("tools", "system", "instructions")
_MESSAGES = ("messages", "input", "input_extra")
_TEXT = ("input_prefix", "prompt")
_SYSTEM_ROLES = (Raw(b'"system"'), Raw(b'"developer"'))
# Clients move this marker to the newest message on every turn.
_CACHE_CONTROL = re.compile(rb',\s*"cache_control"\s*:\s*\{[^{}]*\}')

BLOCK = 512
_RECENT_MESSAGES = 24
_MOST_MESSAGES = 4096


class Prompt(Struct):
    keys: list[int]
    """One for each prefix, shortest first."""
    sizes: list[int]
    """The bytes that each covers."""
    preamble: int
    """1 if the first key covers only tools and system prompt, else 0."""


def fingerprint(call: Call) -> Prompt:
    body = call.body
    pieces: list[Any] = body.views(_PREAMBLE)
    opening = len(pieces)
    for name in _MESSAGES:
        if name not in body:
            continue
        messages = body.objects(name)
        if messages is None:
            pieces.append(body.view(name))
        for message in (messages or ())[:_MOST_MESSAGES]:
            if opening == len(pieces) and message.get("role") in _SYSTEM_ROLES:
                opening += 1
            if "cache_control" in message:
                message = {key: value for key, value in message.items() if key != "cache_control"}
            pieces.append(b"".join(message.values()) or b"{}")
    pieces += body.views(_TEXT)
    if call.route.dialect is ANTHROPIC:
        pieces = [_CACHE_CONTROL.sub(b"", piece) for piece in pieces]

    key, size = digest(call.model.encode()), 0
    for piece in pieces[:opening]:
        key, size = digest(piece, key), size + len(piece)
    keys, sizes = ([key], [size]) if opening else ([], [])
    long, mark, recent = max(len(body.raw) // 8, BLOCK), 0, len(pieces) - opening - _RECENT_MESSAGES
    for piece in pieces[opening:]:
        if (length := len(piece)) > long:
            # Blocks grow with the text, so that it costs few keys and still matches to within a fifth.
            view, start, block = memoryview(piece), 0, key
            while (end := start + BLOCK + start // 4) < length:
                block, start = digest(view[start:end], block), end
                keys.append(block)
                sizes.append(size + end)
        key, size, recent = digest(piece, key), size + length, recent - 1
        # The next turn goes on from the end. Of earlier boundaries, likewise, one for each fifth is enough.
        if size >= mark:
            mark = size + size // 4
        elif recent >= 0:
            continue
        keys.append(key)
        sizes.append(size)
    return Prompt(keys, sizes, 1 if opening else 0)
