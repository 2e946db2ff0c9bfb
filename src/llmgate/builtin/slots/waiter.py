"""A dispatch as the scheduler sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from llmgate import Backend, Claim, GatewayError

if TYPE_CHECKING:
    from llmgate.builtin.slots.backend_queue import BackendQueue
    from llmgate.builtin.slots.ranks.work import Run, Work

BACKGROUND = -math.inf
SLOT, RATE, PREFILL, MEMORY, WARM = "slot", "rate", "prefill", "memory", "warm conversations"
"""What a call may wait for."""


class Policy(Struct, frozen=True):
    """docs/scheduling.md explains each of these."""

    patience: float = 3
    longest_patience: float = 10
    ageing: float = 30
    swap_wait: float = 15
    longest_hold: float = 120
    queue_calls: int = 4096
    queue_bytes: int = 1 << 30
    wait_seconds: float = 300


class TeamTurn(Struct, eq=False):
    """A team's place among the other teams and callers that wait for slots."""

    turn: float
    served: float = 0.0
    """The turn, within the team, of the member that went last."""
    waiters: int = 0


class Waiter(Struct, eq=False):
    """One dispatch's place with the scheduler. It ends up bound to a backend's `queue`, or with an `error`."""

    model: str
    claim: Claim
    backends: Sequence[Backend]
    caller: str = ""
    weight: float = 1
    priority: float = 0
    """It rises with age."""
    size: int = 0
    notify: Callable[[], None] | None = None
    work: Work | None = None
    """Set if any of its backends is scheduled by tokens."""
    keep_order: bool = False
    team: str | None = None
    team_weight: float = 1

    queue: BackendQueue | None = None
    """That of the backend that it is bound to."""
    slots: int = 0
    counted_as: str | None = None
    """The model that its slots are counted against, on a server that counts for each."""
    run: Run | None = None
    charged: float = 0.0
    """The tokens that were counted against its caller's share."""
    error: GatewayError | None = None

    waiting: bool = False
    arrived: float = 0.0
    waited_for: str = ""
    ordered_at: float | None = None
    """The priority at which it has had a place among those that wait for tokens."""
    overflows_at: float = math.inf
    bound_at: float = 0.0
    promoted: float = 0.0
    passed_over: float | None = None
    """When it was first in line and yet did not get a free slot."""
    least_saving: float = 0.0
    """What every backend would save it, and so is no reason to prefer one."""
    turn: float | None = None
    """Within its team, if it has one."""
    team_turn: TeamTurn | None = None
    number: int = 0
    version: int = 0
    """Rises to cancel all of its entries in every heap at once."""

    def by_tokens(self, backend: Backend) -> bool:
        return backend.token_scheduled and self.work is not None

    @property
    def order(self) -> tuple[float, float, float, int]:
        if self.team_turn is None:
            return -self.priority, self.turn or 0.0, 0.0, self.number
        return -self.priority, self.team_turn.turn, self.turn or 0.0, self.number


class WaiterHeap:
    """Waiters by a key. Cancelled entries are dropped when they surface, or when they have piled up."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, int, Waiter]] = []
        self._sweep_at = 64

    def push(self, key: Any, waiter: Waiter) -> None:
        heappush(self._entries, (key, waiter.number, waiter.version, waiter))
        if len(self._entries) > self._sweep_at:
            self._entries = [entry for entry in self._entries if entry[2] == entry[3].version]
            heapify(self._entries)
            self._sweep_at = 2 * len(self._entries) + 64

    def first(self) -> Waiter | None:
        entries = self._entries
        while entries and entries[0][2] != entries[0][3].version:
            heappop(entries)
        return entries[0][3] if entries else None

    def first_key(self) -> Any:
        return self._entries[0][0] if self.first() else None
