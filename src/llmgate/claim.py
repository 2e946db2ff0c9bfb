"""What a dispatch asks of the scheduler, and what it is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

if TYPE_CHECKING:
    from llmgate.backend import Backend


class Group(Struct, eq=False):
    """Sibling dispatches that spread evenly over backends. With `strict`, no two share a backend or a member."""

    size: int
    strict: bool = False
    # Kept by the scheduler: how many siblings each backend and member has taken, and the backends that began it.
    taken: Counter[str] = field(default_factory=Counter)
    among: Sequence[Backend] = ()


class Claim(Struct, kw_only=True):
    """Each dispatch has its own copy: routers write to it and `admit` reads it."""

    savings: dict[str, float] = {}
    """Seconds that each backend, by name, would save this call. Routers add to it."""
    reasons: dict[str, str] = {}
    """Why a router favours a backend, by name, for the call's record."""
    slots: int = 1
    """How many it takes at once, or all of a backend's if that has fewer. With 0 it never waits."""
    divisible: bool = False
    """Whether it would rather have fewer slots now. The lease says how many it got."""
    copies: int = 1
    """How many times a plugin further in will make the whole call, as a vote does. It says so in `rewrite`."""
    task: str | None = None
    """Names work that may have to be sent again, such as a batch's line, so that it is paid for once."""
    priority: int | None = None
    """None stands for the caller's own."""
    background: bool = False
    leave_free: int = 0
    """Background work waits until this many of its backends' slots would stay free."""
    started: bool = False
    """The rest of a call that has started is held to no queue or wait limit."""
    avoid: frozenset[str] = frozenset()
    group: Group | None = None

    def copy(self) -> Claim:
        return replace(self, savings=self.savings.copy(), reasons=self.reasons.copy())


class Lease(Struct, eq=False):
    """The right to use some of one backend's slots."""

    backend: Backend
    slots: int = 1
    reason: str = ""
    waited: float = 0.0
