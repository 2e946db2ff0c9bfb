"""Reads the numbers in a server's report that a request does not fit its context."""

import re
from typing import Self

from msgspec import Struct

_PROMPT = re.compile(
    r"(\d+) (?:in the messages|tokens from the input|tokens > \d|\+ \d+ >)|(?:has|contains) (\d+) input tokens"
    r"|(?:request|[Ii]nput(?: length| token count)?) \((\d+)|(?:resulted in|contains) (\d+) tokens"
)
_CONTEXT = re.compile(r"(?:(?:context|allowed) (?:length|size)(?: is| of)?|tokens allowed|limit of|>) \(?(\d{2,})")


class Overflow(Struct, frozen=True):
    """Each count is None if the server did not give it."""

    prompt_tokens: int | None = None
    context: int | None = None

    @classmethod
    def of(cls, message: str) -> Self:
        prompt, context = _PROMPT.search(message), _CONTEXT.search(message)
        return cls(int(next(filter(None, prompt.groups()))) if prompt else None, int(context[1]) if context else None)
