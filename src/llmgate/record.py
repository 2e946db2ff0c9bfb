"""What is known about a call once it has ended."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct

from llmgate.errors import Failure

Outcome = Literal["ok", "failed", "cancelled"]
_WAITED = attrgetter("waited")


class Usage(Struct, frozen=True):
    """Token counts. The cached tokens are part of the prompt's, and the reasoning tokens of the completion's."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            self.estimated or other.estimated,
            self.reasoning_tokens + other.reasoning_tokens,
        )


class Attempt(Struct):
    """One try on one backend. Times are seconds."""

    backend: str
    model: str
    reason: str = ""
    waited: float = 0.0
    """In the queue."""
    shares: Sequence[tuple[str, str | None, float]] = ()
    """Who did the work: the backend or each of its members, with its owner and its weight."""
    task: str | None = None
    """The claim's. An earlier call's attempts with the same one were at the same work."""
    waited_for: str = ""
    """Why it waited: "slot", "rate", "prefill", "memory" or "warm conversations"."""
    rank: int | None = None
    """The data-parallel rank that it was steered to."""
    tokens_in_use: int | None = None
    """The KV memory that calls held there once it was sent, if the backend is scheduled by tokens."""
    first_event: float | None = None
    """From sending to the first event of the answer."""
    duration: float = 0.0
    prefill: float | None = None
    """What the backend says it spent on the prompt."""
    status: int | None = None
    outcome: Outcome = "cancelled"
    failure: Failure | None = None
    error: str | None = None
    usage: Usage = Usage()
    started: float = 0.0
    """When it was sent, in Unix time. Its wait came just before."""
    wait_detail: str = ""
    """What held the backends when it began to wait."""
    loads_model: bool = False


class Wait(Struct, frozen=True):
    """A wait in the queue."""

    model: str
    started: float
    """Unix time."""
    waited: float = 0.0
    waited_for: str = ""
    wait_detail: str = ""


class Record(Struct):
    """One call. It holds no prompt, no answer and no key."""

    id: str
    path: str
    started: float
    """Unix time."""
    caller: str | None = None
    requested_model: str = ""
    model: str = ""
    backend: str | None = None
    stream: bool = False
    status: int = 499
    """The status that the call earned, even where a 200 had gone out before. 499 is a client that left."""
    outcome: Outcome = "cancelled"
    code: str | None = None
    error: str | None = None
    postponed: bool = False
    """It is a task that was told to wait, and so will be sent again."""
    by_caller: bool = False
    """It failed for what the caller asked, and not by a fault of a server or the gateway."""
    waits_in_vain: Sequence[Wait] = ()
    """Those that ended with no slot."""
    first_event: float | None = None
    """From arrival to the first event of the answer."""
    duration: float = 0.0
    attempts: list[Attempt] = []
    notes: dict[str, Any] = {}
    """Plain data from plugins, under each one's name."""
    team: str | None = None

    @property
    def only_postponed(self) -> bool:
        """A task that must wait comes again many times, and such a try is no call to show or to count."""
        return self.postponed and not self.attempts

    @property
    def waited(self) -> float:
        longest = self._longest_wait()
        return longest.waited if longest else 0.0

    @property
    def waited_for(self) -> str:
        longest = self._longest_wait()
        return longest.waited_for if longest else ""

    @property
    def waited_in_vain(self) -> float:
        return max(map(_WAITED, self.waits_in_vain), default=0.0)

    @property
    def usage(self) -> Usage:
        """The work of all attempts."""
        if len(self.attempts) == 1:
            return self.attempts[0].usage
        return sum((attempt.usage for attempt in self.attempts), Usage())

    def _longest_wait(self) -> Attempt | Wait | None:
        if len(self.attempts) == 1 and not self.waits_in_vain:
            return self.attempts[0]
        waits: list[Attempt | Wait] = [*self.attempts, *self.waits_in_vain]
        return max(waits, key=_WAITED, default=None)
