"""A prompt as a chain of hashes, one for each of its prefixes that a later prompt is likely to share."""

from xxhash import xxh3_64_intdigest as digest

from llmgate import Call, Prefixes
from llmgate.protocol import BYTES_PER_TOKEN

BLOCK = 512
_LEAST_GAP = 256
_SMALLEST_MEDIA = 8000
_RECENT_KEYS = 24


def fingerprint(call: Call, scope: str) -> Prefixes:
    """Whether a prefix gets a key depends on nothing after its message, so that all prompts agree on it."""
    parts, preamble_parts = call.prompt_parts()
    key, size, mark, longest = digest(f"{scope!a} {call.model!a}".encode()), 0, 0, 0
    keys: list[int] = []
    sizes: list[int] = []
    preamble = 0
    for number, part in enumerate(parts, 1):
        length = len(part)
        if length > BLOCK and length > size // 4:
            # Blocks grow with the text, so that it costs few keys and still matches to within a ninth.
            view, start = memoryview(part), 0
            while (end := start + BLOCK + (size + start) // 8) < length:
                key, start = digest(view[start:end], key), end
                keys.append(key)
                sizes.append(size + end)
            part = view[start:]
        key, size = digest(part, key), size + length
        if length > longest:
            longest = length
        if size >= mark or number == preamble_parts:
            mark = size + (_LEAST_GAP if size > 8 * _LEAST_GAP else size // 8)
            keys.append(key)
            sizes.append(size)
            if number == preamble_parts:
                preamble = len(keys)
    if longest > _SMALLEST_MEDIA and (text := call.body.tokens() * BYTES_PER_TOKEN) < size:
        sizes, size = [each * text // size + index + 1 for index, each in enumerate(sizes)], text + len(sizes)
    return Prefixes(keys, sizes, preamble, size, key)


def thinned(prompt: Prefixes) -> Prefixes:
    """Fewer keys, for the hint store. The next turn goes on from the end; before that, one for each fifth will do."""
    keys, sizes, mark, preamble = [], [], 0, prompt.preamble
    recent = len(prompt.keys) - _RECENT_KEYS
    for index in range(max(preamble - 1, 0), len(prompt.keys)):
        if (size := prompt.sizes[index]) >= mark:
            mark = size + size // 4
        elif index < recent:
            continue
        keys.append(prompt.keys[index])
        sizes.append(size)
    if prompt.unkeyed:
        keys.append(prompt.whole)
        sizes.append(prompt.size)
    return Prefixes(keys, sizes, min(preamble, 1), prompt.size, prompt.whole)
