"""Guesses at token counts, for when no server has counted. An image or a sound takes far fewer than its bytes would."""

import re
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Raw

from llmgate.protocol import jsontext

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 2000
_SMALLEST_MEDIA = MEDIA_TOKENS * BYTES_PER_TOKEN

# Media is known by where it stands, since a client can make any text look like base64.
_MEDIA = frozenset(
    {"url", "data", "image", "images", "image_url", "audio_url", "video_url", "file_data", "result"}
    | {"image_data", "audio_data", "video_data", "multimodal_data"}
)
_HOLDERS = _MEDIA | {"content", "output", "source", "file", "input_audio", "audio"}
PROMPT_FIELDS = _HOLDERS | {"messages", "input", "prompt", "system", "query", "documents"}
_DEEPEST = 8
_LEVEL = msgspec.json.Decoder(dict[str, Raw] | list[Raw])
_TEXT_FILE = re.compile(rb'"data:text')
_BASE64 = re.compile(rb"(?<![\w+/=\\])[\w+/=\\]{%d,}+" % _SMALLEST_MEDIA)


def tokens(size: int) -> int:
    return -(-size // BYTES_PER_TOKEN)


def media_excess(fields: Mapping[str, Raw]) -> int:
    """By how many bytes a request's media is larger than text of as many tokens."""
    large = {name: v for name, v in fields.items() if name in PROMPT_FIELDS and len(v) > _SMALLEST_MEDIA}
    sizes = (size for name, v in large.items() if not jsontext.dense(v) for size in _media_sizes(name, v, _DEEPEST))
    return sum(size - _SMALLEST_MEDIA for size in sizes)


def answer_tokens(answer: bytes) -> int:
    """For a plain answer, which may have an image in the middle of its text."""
    excess = sum(run.end() - run.start() - _SMALLEST_MEDIA for run in _BASE64.finditer(answer))
    return (len(answer) - excess) // BYTES_PER_TOKEN


def _media_sizes(name: str, value: Raw, depth: int) -> Iterator[int]:
    if len(value) <= _SMALLEST_MEDIA or not depth:
        return
    view = memoryview(value)
    if view[0] == ord('"') and name in _MEDIA and not _TEXT_FILE.match(view):
        yield len(value)
    elif view[0] in b"[{":
        inner = _LEVEL.decode(value)
        if isinstance(inner, list):
            for item in [item for item in inner if len(item) > _SMALLEST_MEDIA]:
                yield from _media_sizes(name, item, depth - 1)
        elif inner.get("type") != Raw(b'"text"'):  # Anthropic puts a text document in `data` too.
            for key in _HOLDERS.intersection(inner):
                yield from _media_sizes(key, inner[key], depth - 1)
