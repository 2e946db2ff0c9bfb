"""A prompt as a chain of hashes, one for each of its prefixes that a later prompt is likely to share."""

from msgspec import Struct
from xxhash import xxh3_64_intdigest as digest

from llmgate import Call

BLOCK = 512
_RECENT_MESSAGES = 24


class Prompt(Struct):
    keys: list[int]
    """One for each prefix, shortest first."""
    sizes: list[int]
    """The bytes that each covers."""
    preamble: int
    """1 if the first key covers only tools and system prompt, else 0."""


def fingerprint(call: Call) -> Prompt:
    parts, preamble = call.prompt_parts()
    key, size = digest(call.model.encode()), 0
    for part in parts[:preamble]:
        key, size = digest(part, key), size + len(part)
    keys, sizes = ([key], [size]) if preamble else ([], [])
    long, mark, recent = max(len(call.body.raw) // 8, BLOCK), 0, len(parts) - preamble - _RECENT_MESSAGES
    for part in parts[preamble:]:
        if (length := len(part)) > long:
            # Blocks grow with the text, so that it costs few keys and still matches to within a fifth.
            view, start, block = memoryview(part), 0, key
            while (end := start + BLOCK + start // 4) < length:
                block, start = digest(view[start:end], block), end
                keys.append(block)
                sizes.append(size + end)
        key, size, recent = digest(part, key), size + length, recent - 1
        # The next turn goes on from the end. Of earlier boundaries, likewise, one for each fifth is enough.
        if size >= mark:
            mark = size + size // 4
        elif recent >= 0:
            continue
        keys.append(key)
        sizes.append(size)
    return Prompt(keys, sizes, 1 if preamble else 0)
