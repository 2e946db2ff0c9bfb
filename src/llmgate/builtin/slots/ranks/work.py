"""A call in terms of tokens: what it asks for, and its time on a rank."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from msgspec import Struct

from llmgate import Prefixes
from llmgate.builtin.slots.ranks.conversations import Turn
from llmgate.builtin.slots.ranks.prefix_cache import Node

if TYPE_CHECKING:
    from llmgate.builtin.slots.ranks.rank import Rank


class Work(Struct, eq=False):
    prompt: Prefixes
    output: float
    """The tokens expected in each answer."""
    answers: int = 1
    streams: bool = True
    priority: float = 0
    caller: str | None = None
    """None for another worker's call."""
    arrived: float = math.inf
    previous: Turn | None = None


class Run(Struct, eq=False):
    """One call on one rank."""

    work: Work
    rank: Rank
    sent: float
    paced: bool
    """Whether this worker chose when to send it. One that it had to send on, or another worker's, is not."""
    timed: bool
    """Whether we hear of its first token and its end as they happen."""
    tokens_per_byte: float
    tokens: float
    uncached: float
    node: Node | None
    idle_since: float | None
    """When the prefix that it is expected to find cached was last used."""
    queued: bool
    """Whether the rank had other prompts to read when it was sent."""
    changes: int
    """How many times the rank's report had changed by then."""
    begun: bool = False
    """Whether a report has shown that the server is reading it."""
    marked: float = 0.0
    """When its first token came, or else when it was sent. The next two are the rank's running totals then."""
    prefill_before: float = 0.0
    context_before: float = 0.0
