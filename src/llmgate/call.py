"""A request, who made it, and their end of the connection."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import parse_qsl, urlencode

from msgspec import UNSET, Struct, field
from msgspec.structs import force_setattr, replace

from llmgate.claim import Claim, Lease
from llmgate.config.globs import matches
from llmgate.config.settings import Team
from llmgate.headers import NO_HEADERS, Headers
from llmgate.protocol import jsontext
from llmgate.protocol.body import Body, JsonBody
from llmgate.protocol.events import Event
from llmgate.protocol.messages import Message, read_messages, write_messages
from llmgate.record import Record, Usage
from llmgate.reply import Reply
from llmgate.routes import ModelRoute

if TYPE_CHECKING:
    from llmgate.gateway import Gateway


CALLER_LIMITS = ("calls_at_once", "calls_per_minute", "tokens_per_minute", "tokens_per_day")
_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")


class Caller(Struct, frozen=True):
    """Who is calling. Callers of one name share a place in the queue, their counts and what they have stored."""

    name: str
    tags: Mapping[str, str] = {}
    models: Sequence[str] | None = None
    weight: float = 1
    priority: int = 0
    admin: bool = False
    viewer: bool = False
    """It may read the status and the metrics, and do nothing else."""
    team: str | None = None
    limits: Mapping[str, int] = {}
    monthly_budget: Decimal | None = None
    key_id: str | None = None
    """Names the key that it used, if that key can be revoked by itself."""
    signed_in: bool = False
    """It is a person who has logged in, and not a key."""
    team_models: Sequence[str] | None = None
    """The core sets this, if both the caller and its team have `models`."""

    def __post_init__(self) -> None:
        if isinstance(self.models, str):
            raise TypeError(f"models must be a list of patterns, such as [{self.models!r}]")
        if not self.weight > 0:
            raise ValueError("weight must be above 0")
        if self.admin and self.viewer:
            raise ValueError("an admin cannot be a viewer too")
        for name, limit in self.limits.items():
            if name not in CALLER_LIMITS or type(limit) is not int or limit < 1:
                raise ValueError(f"limits takes {', '.join(CALLER_LIMITS)}, each a positive whole number")
        if self.monthly_budget is not None:
            force_setattr(self, "monthly_budget", budget := Decimal(str(self.monthly_budget)))
            if not budget.is_finite() or budget < 0:
                raise ValueError("monthly_budget must be 0 or more")

    def may_use(self, model: str) -> bool:
        return _allows(self.models, model) and (self.team_models is None or _allows(self.team_models, model))

    def within(self, teams: Mapping[str, Team]) -> Caller:
        """For the core: the caller, with no more models than its team has."""
        if self.team is None or (team := teams.get(self.team)) is None or team.models is None:
            return self
        return replace(self, models=team.models) if self.models is None else replace(self, team_models=team.models)


def _allows(globs: Sequence[str] | None, model: str) -> bool:
    return globs is None or any(matches(glob, model) for glob in globs)


ANONYMOUS = Caller("anonymous")


class Client:
    """The other end of a call. The core owns the connection; plugins make requests of it through this.

    This base stands for code in the same process, which has no connection to keep alive.
    """

    @property
    def started(self) -> bool:
        """Whether a status has gone out, so that headers can no longer be set."""
        return False

    def keep_alive(
        self,
        interval: float,
        beat: Callable[[], bytes],
        *,
        immediate: bool = False,
        number: Callable[[Event], Event] | None = None,
    ) -> None:
        """Sends the status and `beat()` after each `interval` seconds of silence. `number` edits each event."""

    def queued(self) -> None:
        """Says that the call is about to wait, so a hang-up should be noticed from now on."""

    def hold(self, size: int) -> None:
        """Counts more bytes against the caller's share of memory, until the call ends. Raises `GatewayError`."""

    async def wait_to_hold(self, size: int) -> None:
        """As `hold`, but other calls first get a moment to free the room."""

    def accepted(self) -> None:
        """For the core to say that the call has a slot, or a place in the queue."""


class Call(Struct, frozen=True, eq=False):
    """One request. It is immutable: each `with_` method gives a changed copy."""

    gateway: Gateway
    record: Record
    route: ModelRoute
    """Where it is sent on a backend."""
    requested_route: ModelRoute
    """What the client called, and so the dialect that it is answered in."""
    path: str
    """Within the gateway, normalised, and with `/v1` where the route has it."""
    method: str
    query: bytes
    headers: Headers
    scope: Mapping[str, Any]
    client: Client
    shared: dict[str, Any] = {}
    """Scratch space that every copy of this call shares."""
    error_texts: dict[int | None, str] = {}
    """What the backend said of each failed attempt, by its index, and under None what the client was told.

    These may quote the prompt, so they are not in the record.
    """
    caller: Caller = ANONYMOUS
    body: Body = Body()
    model: str = ""
    """What the pool calls the model. Empty on a route where the client need not name one."""
    requested_model: str = ""
    user: str = ""
    """The end user that the client named, in any dialect."""
    stream: bool = False
    notes: Mapping[str, Any] = {}
    claim: Claim = field(default_factory=Claim)
    backend_headers: Headers = NO_HEADERS
    backend_fields: Mapping[str, Any] = {}
    lease: Lease | None = None
    """Set from `attempt` inwards."""
    metered: bool = False
    added_cap: str | None = None
    """The field in which the gateway set a token cap, if the client had not used that field."""

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def choices(self) -> int:
        """How many answers it asks for: `n`, or llama.cpp's `n_cmpl`."""
        return self.route.operation.count_choices(self.body)

    @property
    def prompts(self) -> int:
        """How many prompts it has, each with choices of its own: more than one only in a completion's list."""
        return self.route.operation.count_prompts(self.body)

    @property
    def most_answers(self) -> int | None:
        """The most answers that a server can make for it, or None if its dialect gives no way to tell."""
        return self.choices * self.prompts if self.route.dialect.knows_answer_count(self.body) else None

    @property
    def wants_usage(self) -> bool:
        """Whether it asks for a last chunk with the stream's usage."""
        options = self.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def generates(self) -> bool:
        """Whether its answer is made of tokens, as an embedding's or an image's is not."""
        return bool(self.route.operation.max_tokens)

    @property
    def max_tokens(self) -> int | None:
        """The most tokens that it asks for in each choice, however its dialect says so."""
        return self.route.operation.read_max_tokens(self.body)

    @property
    def max_tokens_fields(self) -> tuple[str, ...]:
        """The top-level fields from which a server may read that limit, on this route."""
        return () if self.route.operation.nested_in else self.route.operation.max_tokens

    def offered_keys(self) -> list[bytes]:
        """What the request offers as an API key or a token, from each header that SDKs use for one."""
        given = filter(None, map(self.headers.raw.get, _KEY_HEADERS))
        return [(value[7:] if value[:7].lower() == b"bearer " else value).strip() for value in given]

    def prompt_parts(self) -> tuple[list[Any], int]:
        """The bytes of each part of its prompt, and how many of the first are only tools and system prompt."""
        return self.route.dialect.prompt_parts(self.route.operation, self.body)

    def estimate(self, max_tokens: int) -> Usage:
        """The work of all its ballots and choices, if each takes all it may. `max_tokens` applies if it sets no cap."""
        made = best_of if type(best_of := self.body.get("best_of")) is int else 1
        answers = max(self.choices, made) * self.prompts if self.generates else 0
        prompt = self.body.tokens() * self.choices if self.route.gated else 0
        copies = self.claim.copies
        return Usage(prompt * copies, answers * (self.max_tokens or max_tokens) * copies, estimated=True)

    def get(self, name: str, default: Any = None) -> Any:
        """One field of the body, decoded afresh, so that changing it harms nobody."""
        return self.body.get(name, default)

    def json(self) -> Any:
        """The whole JSON body, decoded afresh."""
        return jsontext.loads(self.body.raw)

    def messages(self) -> list[Message]:
        """Its prompt in any dialect, decoded afresh. Edit the list and its blocks, and pass it to `with_messages`."""
        return read_messages(self.route.operation, self.body)

    def with_messages(self, messages: Sequence[Message]) -> Call:
        changes = write_messages(self.route.operation, self.body, messages)
        return self.with_fields(**changes) if changes else self

    def with_request(self, route: ModelRoute, body: Mapping[str, Any]) -> Call:
        """Sends another body to another of the backend's routes. Whoever does so must translate the answer."""
        sent = JsonBody.of({"model": self.record.requested_model, **body})
        stream, path = bool(body.get("stream", route.streams)), self.path if route.gated else route.backend_path
        return replace(self, route=route, path=path, query=b"", body=sent, stream=stream, added_cap=None)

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
        one_field = self.lease is None or self.lease.backend.server_kind.refuses_two_caps
        changes = self.route.operation.capped(self.body, most, one_field=one_field)
        added = next((name for name in self.max_tokens_fields[:1] if name in changes and self.get(name) is None), None)
        return replace(self.with_fields(**changes), added_cap=added or self.added_cap) if changes else self

    def without_max_tokens(self) -> Call:
        """Removes the token cap, however its dialect spells it."""
        operation = self.route.operation
        if operation.nested_in is None:
            return self.without(*self.body.spellings(operation.max_tokens))
        if not isinstance(held := self.get(operation.nested_in), dict):
            return self
        kept = {name: value for name, value in held.items() if name.casefold() not in operation.max_tokens}
        return self.with_fields(**{operation.nested_in: kept})

    def with_setting(self, name: str, value: Any) -> Call:
        """Sets what chat calls `name`, in this dialect's place for it. None removes it."""
        changes = self.route.dialect.setting_changes(self.body, name, value)
        return self.with_fields(**changes) if changes else self

    def with_metering(self) -> Call:
        """Says that its usage will be charged, so an exact count is worth asking the backend in another way."""
        return replace(self, metered=True)

    def with_query(self, **values: str) -> Call:
        """Sets parameters of the query."""
        kept = [pair for pair in parse_qsl(self.query.decode("latin-1"), True) if pair[0] not in values]
        return replace(self, query=urlencode([*kept, *values.items()]).encode())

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

    def with_backend_fields(self, **fields: Any) -> Call:
        """Sets fields of the body only as it is sent, which saves a copy. No later hook sees them in the body."""
        return replace(self, backend_fields={**self.backend_fields, **fields})

    def as_fallback(self, model: str) -> Call:
        """The call as if the client had asked for `model`. Check `caller.may_use` first."""
        return replace(self, model=model, requested_model=model)

    def _recounted(self, changed: Mapping[str, Any]) -> Call:
        """A call that has yet to get its slots claims one for each answer that it now asks for."""
        if self.lease is not None or not self.claim.slots or changed.keys().isdisjoint(self.route.operation.counted):
            return self
        return self.with_claim(slots=self.choices * self.prompts)

    def __repr__(self) -> str:
        return f"<Call {self.id} {self.path} model={self.model!r} caller={self.caller.name!r}>"


Replying: TypeAlias = AbstractAsyncContextManager[Reply]
CallNext: TypeAlias = Callable[[Call], Replying]
