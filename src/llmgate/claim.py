"""What a dispatch asks of the scheduler, and what it is given."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from llmgate.backends.backend import Backend, without_overflow
from llmgate.errors import NoBackendError
from llmgate.record import Attempt, Wait


class Group(Struct, eq=False):
    """Sibling dispatches that spread evenly over backends. With `strict`, no two share a backend or a member."""

    size: int
    strict: bool = False
    _taken: Counter[str] = field(default_factory=Counter)
    """How many siblings each backend and member has."""
    _among: Sequence[Backend] = ()
    """The backends that it began with."""

    @property
    def started(self) -> bool:
        return any(self._taken.values())

    def eligible(self, backends: Sequence[Backend], *, retry: bool = False) -> list[Backend]:
        """Those that the next sibling may take, in the same order. Raises `NoBackendError` if none ever will be."""
        spread = list(backends) if self.strict else without_overflow(backends)
        if not self._among:
            if self.strict and len(spread) < self.size:
                message = f"The call needs {self.size} different backends, and {len(spread)} can take it."
                raise NoBackendError(message, code="too_few_backends")
            self._among = spread
        # Shares grow as backends leave, as they would for a new call. One that only failed a try has not left.
        left = max(len(spread), sum(backend.live for backend in self._among) if retry else 0)
        most, taken = math.ceil(self.size / min(left, len(self._among))), self._taken
        overlap = {b: max(taken[name] for name in (b.name, *b.members)) for b in spread if taken[b.name] < most}
        least = min(overlap.values(), default=None)
        if least is None or (self.strict and least):
            raise NoBackendError("Every backend that could take the call has had its share of it.")
        return [backend for backend in backends if backend not in spread or overlap.get(backend) == least]

    def take(self, backend: Backend) -> None:
        self._taken.update({backend.name, *backend.members})

    def undo(self, backend: Backend) -> None:
        """For a try that failed, which does not count as the backend's share."""
        self._taken.subtract({backend.name, *backend.members})


class Prefixes(Struct, frozen=True):
    """A prompt as a chain of hashes, shortest prefix first. Prompts that begin alike begin with the same keys."""

    keys: list[int]
    sizes: list[int]
    """The bytes of text that each key covers. An image or a sound counts as text of as many tokens."""
    preamble: int
    """How many of the first keys cover only the tools and the system prompt."""
    size: int
    """The bytes of the whole prompt."""
    whole: int
    """The key of the whole prompt, which need not be in the chain."""

    @property
    def unkeyed(self) -> int:
        """The bytes after the last key."""
        return self.size - self.sizes[-1] if self.sizes else self.size


class Prediction(Struct, frozen=True):
    """What the scheduler expects if a call goes to one backend. Times are seconds."""

    prompt_tokens: int
    cached_tokens: int
    wait: float
    """Until the server would begin to read the prompt."""
    prefill: float
    decode: float
    delay: float
    """What it would add to other calls there, in all."""
    cost: float
    """The weighted sum of the times. The lowest wins, once each backend's saving is taken off."""
    tokens_in_use: int
    """The KV memory that running calls hold there."""
    waits_for: str = ""
    """What keeps the call from going there now, as in an attempt's `waited_for`."""


class Claim(Struct, kw_only=True):
    """Each dispatch has its own copy: routers write to it and `admit` reads it."""

    savings: dict[str, float] = {}
    """Seconds that each backend, by name, would save this call. Routers add to it."""
    reasons: dict[str, str] = {}
    """Why a router favours a backend, by name, for the call's record."""
    prefixes: Prefixes | None = None
    """The prompt's, from which the scheduler tells what a server has cached."""
    predictions: dict[str, Prediction] = {}
    """For each backend, by name, that is scheduled by tokens. Routers read it."""
    keep_order: bool = False
    """Whether the routers' order outranks the predicted costs."""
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
    wait: Wait | None = None
    """`admit` sets it when the dispatch has to wait."""

    @property
    def waits_for(self) -> str:
        return self.wait.waited_for if self.wait else ""

    def copy(self) -> "Claim":
        return replace(self, savings=self.savings.copy(), reasons=self.reasons.copy(), wait=None)


class Lease(Struct, eq=False):
    """The right to use some of one backend's slots."""

    backend: Backend
    slots: int = 1
    reason: str = ""
    waited: float = 0.0
    waited_for: str = ""
    rank: int | None = None
    """The data-parallel rank to steer to, on a server that has several."""
    tokens_in_use: int | None = None
    on_first_token: Callable[[], None] | None = None
    """The relay calls it when a stream shows that the server has read the prompt."""
    attempt: Attempt | None = None
    """The latest one made with it. The relay sets this."""
    loads_model: bool = False
    """Whether the backend has to load the model first."""
