from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from llmgate import budget
from llmgate.caller import ANONYMOUS, Caller
from llmgate.claim import Claim, Lease
from llmgate.headers import NO_HEADERS, Headers
from llmgate.pacing import KeepStep, go_on
from llmgate.protocol import jsontext
from llmgate.protocol.body import Body
from llmgate.protocol.dialects import LLAMA, OPENAI
from llmgate.record import Record, Usage
from llmgate.reply import Reply
from llmgate.routes import ModelRoute

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

_COUNTED = frozenset({"n", "n_cmpl", "prompt"})


class Client:
    """The other end of a call. The core owns the connection; plugins make requests of it through this.

    This base stands for code in the same process, which has no line to keep alive.
    """

    __slots__ = ()

    @property
    def started(self) -> bool:
        """Whether a status has gone out, so that headers can no longer be set."""
        return False

    def keep_alive(self, interval: float, beat: Callable[[], bytes], *, immediate: bool = False) -> None:
        """Sends the status and `beat()` after each `interval` seconds of silence."""

    def queued(self) -> None:
        """Says that the call is about to wait, so a hang-up should be noticed from now on."""

    def admitted(self) -> None:
        """Says that the call has its slot."""


class Call(Struct, frozen=True, eq=False):
    """One request. It is immutable: each `with_` method gives a changed copy."""

    gateway: Gateway
    record: Record
    route: ModelRoute
    path: str
    """Within the gateway, normalised, and with `/v1` where the route has it."""
    method: str
    query: bytes
    headers: Headers
    scope: Mapping[str, Any]
    client: Client
    keep_step: KeepStep = go_on
    """For the core."""
    shared: dict[str, Any] = {}
    """Scratch space that every copy of this call shares."""
    caller: Caller = ANONYMOUS
    body: Body = Body()
    model: str = ""
    """What the pool calls the model. Empty on a route where the client need not name one."""
    requested_model: str = ""
    stream: bool = False
    notes: Mapping[str, Any] = {}
    claim: Claim = field(default_factory=Claim)
    backend_headers: Headers = NO_HEADERS
    lease: Lease | None = None
    """Set from `attempt` inwards."""
    metered: bool = False

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def choices(self) -> int:
        """How many answers it asks for: `n`, or llama.cpp's `n_cmpl`."""
        if self.route.dialect not in (OPENAI, LLAMA):
            return 1
        return int(self.body.get("n_cmpl") or self.body.get("n") or 1)

    @property
    def prompts(self) -> int:
        """How many prompts it has, each with choices of its own: more than one only in a completion's list."""
        return 1 if self.route.name == "chat" and "messages" in self.body else budget.prompts(self.body)

    @property
    def wants_usage(self) -> bool:
        """Whether it asks for a last chunk with the stream's usage."""
        options = self.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def generates(self) -> bool:
        """Whether its answer is made of tokens, as an embedding's or an image's is not."""
        return budget.generates(self.route)

    @property
    def max_tokens(self) -> int | None:
        """The most tokens that it asks for in each choice, however its dialect says so."""
        return budget.max_tokens(self.route, self.body)

    @property
    def max_tokens_fields(self) -> tuple[str, ...]:
        """The top-level fields from which a server may read that limit, on this route."""
        return budget.fields(self.route)

    def estimate(self, max_tokens: int) -> Usage:
        """The work of all its ballots and choices, if each takes all it may; `max_tokens` if it states no most."""
        answers = self.choices * self.prompts if self.generates else 0
        prompt = self.body.tokens() * self.choices if self.route.gated else 0
        copies = self.claim.copies
        return Usage(prompt * copies, answers * (self.max_tokens or max_tokens) * copies, estimated=True)

    def get(self, name: str, default: Any = None) -> Any:
        """One field of the body, decoded afresh, so that changing it harms nobody."""
        return self.body.get(name, default)

    def json(self) -> Any:
        """The whole JSON body, decoded afresh."""
        return jsontext.loads(self.body.raw)

    def with_model(self, model: str) -> Call:
        """Asks the pool for another model. The reply still shows `requested_model`."""
        return replace(self, model=model)

    def with_fields(self, **fields: Any) -> Call:
        """Sets fields of the body. The rest keeps its bytes."""
        model, stream = fields.pop("model", self.model), bool(fields.get("stream", self.stream))
        return replace(self, body=self.body.edited(fields), model=model, stream=stream)._recounted(fields)

    def without(self, *names: str) -> Call:
        """Removes fields from the body."""
        present = {name: UNSET for name in names if name in self.body}
        stream = self.route.streams if "stream" in present else self.stream
        return replace(self, body=self.body.edited(present), stream=stream)._recounted(present) if present else self

    def with_max_tokens(self, most: int) -> Call:
        """Caps each choice's length, in every field that the server might read. Best used in `attempt`."""
        changes = budget.capped(self.route, self.body, most, self.lease.backend.kind if self.lease else None)
        return self.with_fields(**changes) if changes else self

    def with_metering(self) -> Call:
        """Asks backends for a stream's usage, for the record. The client sees it only if it asked too."""
        return replace(self, metered=True)

    def with_route(self, route: ModelRoute) -> Call:
        """Sends it to another of the backend's routes. The client is still answered in its own dialect."""
        return replace(self, route=route)

    def with_notes(self, **notes: Any) -> Call:
        """Leaves notes for later hooks."""
        return replace(self, notes={**self.notes, **notes})

    def with_claim(self, **changes: Any) -> Call:
        """Changes what the dispatches further in ask of the scheduler."""
        return replace(self, claim=replace(self.claim, **changes))

    def with_backend_headers(self, headers: Mapping[str, str]) -> Call:
        """Adds headers for the backend."""
        return replace(self, backend_headers=self.backend_headers | headers)

    def as_fallback(self, model: str) -> Call:
        """The call as if the client had asked for `model`. Check `caller.may_use` first."""
        return replace(self, model=model, requested_model=model)

    def _recounted(self, changed: Mapping[str, Any]) -> Call:
        """A call that has yet to get its slots claims one for each answer that it now asks for."""
        if self.lease is not None or not self.claim.slots or _COUNTED.isdisjoint(changed):
            return self
        return self.with_claim(slots=self.choices * self.prompts)

    def __repr__(self) -> str:
        return f"<Call {self.id} {self.path} model={self.model!r} caller={self.caller.name!r}>"


Replying: TypeAlias = AbstractAsyncContextManager[Reply]
CallNext: TypeAlias = Callable[[Call], Replying]
