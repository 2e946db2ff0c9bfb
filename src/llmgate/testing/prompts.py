"""How a simulated server turns a request into tokens."""

import re
from collections.abc import Iterator
from typing import Any

from llmgate.protocol import Json

_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_DATA_URL = re.compile(r"data:[\w/+.-]+;base64,")


def prompt_words(request: Json) -> Iterator[str]:
    for name in _PROMPT_FIELDS:
        yield from words(request.get(name))


def words(value: Any) -> Iterator[str]:
    """An image or a file is one word, even if its base64 has line breaks."""
    if isinstance(value, str):
        yield from [value] if _DATA_URL.match(value) else value.split()
    elif isinstance(value, dict) and value.get("type") == "base64":
        yield str(value.get("data"))
    elif isinstance(value, dict):
        for key in sorted(value.keys() - {"type", "cache_control"}, key=lambda key: key != "role"):
            yield from map(str, value[key]) if key == "images" and isinstance(value[key], list) else words(value[key])
    elif isinstance(value, list):
        for item in value:
            yield from words(item)


def tokens(text: str) -> list[str]:
    """Words with the space before them, so that they join to give the text."""
    return re.findall(r"\s*\S+|\s+", text)
