"""State that several workers would have to share. It lives in memory until a plugin replaces a store."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from llmgate.backends.backend import Backend
from llmgate.claim import Lease

MemoWatcher = Callable[[str, bytes | None], None]


class SlotStore(Protocol):
    """Grants or refuses each binding that the scheduler proposes."""

    async def acquire(self, lease: Lease, model: str | None, limit: int | None) -> int:
        """Grants up to `lease.slots` of the backend's `limit`, or of one model's on it. 0 refuses."""

    def release(self, lease: Lease) -> None:
        """Frees what `acquire` granted, or would still grant if it was cancelled. Must not block or raise."""

    def watch(self, freed: Callable[[Backend], None]) -> None:
        """Calls `freed` whenever a backend's slot is freed from outside this gateway."""


class HintStore(Protocol):
    """Remembers which backends have seen which prompt prefixes. It may forget; reading must not block."""

    def get(self, key: int) -> Mapping[str, float] | None:
        """The backends, by name, that have seen this prefix, each with the stamp that it was given."""

    def put(self, keys: Sequence[int], backend: str, stamp: float) -> None: ...


class Quota(Struct, frozen=True):
    """A counter and its limit. With no `seconds`, it counts what is held now; else its window opens at first use."""

    key: str
    limit: int
    seconds: float | None = None


class Hold(Struct, eq=False):
    """One call's part in some quotas."""

    amounts: dict[Quota, int]
    counts: dict[Quota, tuple[int, float]] = {}
    """Filled in by the store: each quota's count, with this hold if it was granted, and when it resets (Unix time)."""


class RateStore(Protocol):
    """Counts calls and tokens."""

    async def reserve(self, hold: Hold) -> bool:
        """Adds every amount, or none if one would pass its limit."""

    def settle(self, hold: Hold, used: Mapping[Quota, int]) -> None:
        """Replaces each amount with what was used, or frees it where the quota has no window. Must not block or raise.

        A window that has ended gives no refund. This also follows a `reserve` that was cancelled or refused.
        """


class MemoStore(Protocol):
    """Small values by key."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes | None, seconds: float | None = None) -> None:
        """None removes a memo. One with `seconds` may be forgotten sooner; one with none is a permanent memo."""

    def watch(self, changed: MemoWatcher) -> None:
        """Calls `changed` with each permanent memo, and then whenever any worker puts or removes one."""


class History(Struct, frozen=True):
    """Names a series of entries, and says how much of it to keep and for how long."""

    name: str
    most_bytes: int
    seconds: float


class HistoryStore(Protocol):
    """Recent entries, each some UTF-8 text. When a history is full, its largest group loses its oldest."""

    def add(self, history: History, group: str, entry: bytes) -> None:
        """Must not block or raise."""

    def read(self, history: History, containing: bytes = b"") -> AsyncGenerator[bytes]:
        """The entries that contain these bytes, newest first."""

    async def clear(self, history: History) -> None: ...


class Broadcast(Protocol):
    """Carries the scheduler's messages to the other workers, in order. It may lose some."""

    def send(self, message: bytes) -> None:
        """The message is one line of text. Must not block or raise."""

    def watch(self, received: Callable[[bytes], None]) -> None:
        """Calls `received` with the latest messages that other workers have sent, and then with each new one."""


class Stores:
    """`gateway.stores`. It outlives a reload; a plugin replaces a store in its `lifespan`."""

    def __init__(
        self, slots: SlotStore, hints: HintStore, rates: RateStore, memos: MemoStore, history: HistoryStore
    ) -> None:
        self._permanent: dict[str, bytes] = {}
        self._followers: dict[MemoWatcher, str] = {}
        self.slots, self.hints, self.rates, self.memos, self.history = slots, hints, rates, memos, history
        self.broadcast: Broadcast | None = None
        """None while this is the only worker."""
        self.unavailable: Callable[[], bool] = lambda: False
        """Whether shared stores cannot be reached now, so that a memo which is not found may still exist."""
        self.kept: dict[str, Any] = {}
        """Whatever a plugin must hand to its successor when its options change, under its name."""

    @property
    def memos(self) -> MemoStore:
        return self._memos

    @memos.setter
    def memos(self, store: MemoStore) -> None:
        self._memos = store
        store.watch(self._notify)

    def follow(self, prefix: str, changed: MemoWatcher) -> Callable[[], object]:
        """Reports the permanent memos under a prefix, now and as they change, until the result is called."""
        self._followers[changed] = prefix
        for key, value in list(self._permanent.items()):
            if key.startswith(prefix):
                changed(key, value)
        return lambda: self._followers.pop(changed, None)

    def _notify(self, key: str, value: bytes | None) -> None:
        if self._permanent.get(key) == value:
            return
        if value is None:
            del self._permanent[key]
        else:
            self._permanent[key] = value
        for changed, prefix in list(self._followers.items()):
            if key.startswith(prefix):
                changed(key, value)
