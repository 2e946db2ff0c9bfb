"""What a simulated server can be told to do with a call."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Answer:
    """An answer, and what goes wrong with it. A token is a word."""

    text: str | None = None
    """None is the server's own choice."""
    tool_calls: Sequence[tuple[str, Mapping[str, Any] | str]] = ()
    """Each function's name and arguments."""
    reasoning: str = ""
    delay: float = 0
    """Seconds of silence first, in a slot."""
    after: int = 0
    """How many tokens come before `hold` and `fault`."""
    hold: asyncio.Event | None = None
    """The answer goes on when this is set."""
    fault: Literal["die", "stop", "error", "abort"] | None = None
    """The connection is reset, the stream just ends, it ends with an error event, or as vLLM ends one it aborts."""


@dataclass(frozen=True)
class Refusal:
    """An error status, in the server's own format."""

    status: int
    message: str = "The simulated server refused."
    headers: Mapping[str, str] = field(default_factory=dict)
    hold: asyncio.Event | None = None
    code: str | None = None
    """In place of the kind's usual code. Anthropic's errors have none."""


@dataclass(frozen=True)
class Received:
    """A request that a simulated server got, probes aside."""

    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    json: dict[str, Any]
