from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from time import monotonic
from typing import Annotated, Any
from urllib.parse import urlencode

from msgspec import Meta

from llmgate.backends.kinds import BUILT_IN, UNRECOGNISED, kind_at
from llmgate.backends.load import Load
from llmgate.backends.outages import Outages
from llmgate.config.settings import Count, Seconds, Settings
from llmgate.config.validation import check_options, checked, parameters
from llmgate.errors import ConfigError, suggest
from llmgate.headers import Headers, header_value
from llmgate.routes import MODEL_ROUTES, ModelRoute
from llmgate.upstream.address import Address
from llmgate.upstream.client import Target

Weight = Annotated[float, Meta(gt=0)]


class State(StrEnum):
    COLD = "cold"
    """Not running, but a plugin will start it: listed and routable."""
    LOADING = "loading"
    READY = "ready"
    BACKED_OFF = "backed off"
    SILENT = "silent"
    """It does not answer probes, so it is frozen or very busy."""
    DOWN = "down"
    DRAINING = "draining"


_LIVE = (State.READY, State.COLD, State.BACKED_OFF, State.SILENT)
_ROUTE_NAMES = {route.name for route in MODEL_ROUTES}
_STATUS = (
    "state",
    "note",
    "in_flight",
    "_in_flight_by_model",
    "outages",
    "evictions",
    "probed",
    "token_scheduled",
    "loads",
    "paused_models",
    "reported_slots",
    "reported_model_slots",
)
LEARNABLE = (
    *("kind", "models", "aliases", "slots", "model_slots", "context", "model_contexts"),
    *("on_demand", "max_models", "loaded", "loaded_as", "remote_models"),
)


class Backend:
    """A model server: what the operator said of it, what was learned, and how it is doing.

    Read its attributes freely, and change them through `gateway.pool`. docs/configuration.md explains the options.
    """

    @checked
    def __init__(
        self,
        url: str | None = None,
        *,
        name: str = "",
        models: Sequence[str] | Mapping[str, str] | None = None,
        slots: Count | None = None,
        calls_per_minute: Count | None = None,
        tokens_per_minute: Count | None = None,
        tags: Mapping[str, str] | None = None,
        kind: str | None = None,
        routes: Sequence[str] | None = None,
        context: Count | None = None,
        max_models: Count | None = None,
        weight: Weight = 1,
        overflow_after: Annotated[float, Meta(ge=0)] | None = None,
        owner: str | Mapping[str, str] | None = None,
        members: Mapping[str, Weight] | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        connect_timeout: Seconds | None = None,
        first_byte_timeout: Seconds | None = None,
        silence_timeout: Seconds | None = None,
        ca_file: Path | None = None,
        socket: Path | None = None,
        proxy: str | None = None,
        transport: Any = "direct",
        app: Any = None,
    ) -> None:
        if url is None and app is None and socket is None and isinstance(transport, str):
            raise ConfigError("missing key 'url'.")
        self.address = Address.parse(url if url is not None else "http://localhost")
        self.name = name
        self._keyed_by_name = bool(name) or not url
        self.tags = dict(tags or {})
        self.routes = routes
        for route in set(routes or ()) - _ROUTE_NAMES:
            if hint := suggest(route, _ROUTE_NAMES, parts=False):  # Any other name may be a plugin's.
                raise ConfigError(f"routes has no {route!r}.{hint}")
        if kind and not any(known in kind for known in BUILT_IN) and (hint := suggest(kind, BUILT_IN, parts=False)):
            raise ConfigError(f"there is no kind {kind!r}.{hint}")  # The pool checks other names, which may be added.
        self.calls_per_minute, self.tokens_per_minute = calls_per_minute, tokens_per_minute
        self.weight = weight
        self.overflow_after = overflow_after
        self.owner = owner
        self.members = dict(members or {})

        kind = kind or kind_at(self.address.host)
        given = {"kind": kind, "models": models, "slots": slots, "context": context, "max_models": max_models}
        self.stated = {option: value for option, value in given.items() if value is not None}
        """What the operator said, which nothing that is learned may replace."""
        self.kind = kind
        self.server_kind = BUILT_IN.get(kind or "", UNRECOGNISED)
        self.models = dict(models) if isinstance(models, Mapping) else {model: model for model in models or ()}
        """Our name for each model, and the server's."""
        self.models_known = models is not None
        self.aliases: dict[str, str] = {}
        """Other names that the server accepts, and the name that it lists for each."""
        self.slots = slots
        """None is no limit. On a server that loads models on demand, it counts for each model."""
        self.model_slots: dict[str, int] = {}
        self.reported_slots: int | None = None
        self.reported_model_slots: dict[str, int] = {}
        """With the last, what the server said, of which this worker may have only a share."""
        self.context = context
        self.model_contexts: dict[str, int] = {}
        self.on_demand = self.server_kind.on_demand or max_models is not None
        self.max_models = max_models
        self.loaded: frozenset[str] = frozenset()
        self.loaded_as: dict[str, str] = {}
        """For models that share another's loaded copy, that model."""
        self.remote_models: frozenset[str] = frozenset()
        """Those that it passes on to a hosted API, and so neither loads nor queues."""
        self.missing_paths: dict[str, float] = {}
        """Paths that it answered with a 404, and until when to believe it."""
        self.probe_cache: dict[Any, Any] = {}
        """For its kind, which may keep answers that are dear to ask for."""

        self.state = State.READY
        self.note = ""
        """What went wrong last, for the operator."""
        self.in_flight = 0
        """The slots that this gateway's calls hold."""
        self._in_flight_by_model: dict[str, int] = {}
        self.outages = Outages()
        self.paused_models: frozenset[str] = frozenset()
        """Those for which a hosted API has asked for a pause."""
        self.heard = False
        """Set whenever it sends anything for a call. Whoever watches it clears this."""
        self.evictions = 0
        self.revision = 0
        """Rises each time that it is given other options."""
        self.probed = False
        """Whether a plugin will readmit it when it is down. If none will, the pool tries it again by itself."""
        self.token_scheduled = False
        """Whether the scheduler follows its tokens and its cache, and places calls on it by predicted cost."""
        self.loads: Sequence[Load] = ()
        """What each of its ranks said last. The scheduler sets it, too often for the pool's watchers to be told."""

        queries = dict(self.address.query) | dict(query or {})
        hidden = [api_key or "", *(self.address.login or ()), *(headers or {}).values(), *queries.values()]
        timeouts = {"connect": connect_timeout, "first_byte": first_byte_timeout, "silence": silence_timeout}
        key = header_value(api_key or "")
        self.target = Target(
            address=self.address,
            headers=_basic_login(None if key else self.address.login) | Headers.of(headers or {}).raw,
            key=key,
            query=urlencode(queries),
            secrets=sorted({w for text in hidden for w in text.split() if len(w) >= 8}, key=lambda w: (-len(w), w)),
            timeouts={name: seconds for name, seconds in timeouts.items() if seconds is not None},
            ca_file=ca_file,
            socket=socket,
            proxy=proxy,
            transport=transport,
            app=app,
        )

    @property
    def transport(self) -> Any:
        """The `Transport` that it was given, or None if the gateway makes one."""
        return self.target.transport if hasattr(self.target.transport, "send") else None

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    @property
    def key(self) -> str:
        """What to remember it by. A default name will not do, since it goes by the backend's place in the file."""
        return self.name if self._keyed_by_name else str(self.address)

    @property
    def shares(self) -> tuple[tuple[str, str | None, float], ...]:
        """Who does its work, with the owner and the weight of each: its members, or itself."""
        owner = self.owner
        if not self.members and (owner is None or isinstance(owner, str)):
            return ((self.name, owner, 1),)
        parts = (self.members or {self.name: 1}).items()
        return tuple((name, owner.get(name) if isinstance(owner, Mapping) else owner, share) for name, share in parts)

    def serves(self, model: str) -> bool:
        return model in self.models or (model in self.aliases and "models" not in self.stated)

    def has_route(self, route: ModelRoute) -> bool:
        if self.routes is not None and route.gated:
            return route.name in self.routes
        return self.server_kind.has_route(route)

    def canonical_name(self, model: str) -> str:
        """The one name under which the server loads and counts a model of ours."""
        listed = self.listed_name(model)
        return self.loaded_as.get(listed, listed)

    def listed_name(self, model: str) -> str:
        """The name under which the server lists a model of ours."""
        theirs = self.models.get(model, model)
        return self.aliases.get(theirs, theirs)

    def must_load(self, model: str) -> bool:
        """Whether a call for `model` would make it load one."""
        return (
            self.on_demand
            and (name := self.canonical_name(model)) not in self.loaded
            and name not in self.remote_models
        )

    def context_for(self, model: str) -> int | None:
        if not self.model_contexts or "context" in self.stated:
            return self.context
        return self.model_contexts.get(self.listed_name(model))

    def lacks(self, path: str) -> bool:
        return path in self.missing_paths and monotonic() < self.missing_paths[path]

    def slots_for(self, model: str) -> int | None:
        """How many slots a call for `model` competes for."""
        if self.on_demand:
            if self.remote_models and self.listed_name(model) in self.remote_models:
                return None
            return self.slots or self.model_slots.get(self.canonical_name(model), 1)
        return self.slots

    def count_in_flight(self, model: str, change: int) -> None:
        """For the core, when a call takes slots or gives them back."""
        self.in_flight += change
        if held := self._in_flight_by_model.pop(model, 0) + change:
            self._in_flight_by_model[model] = held

    def describe(self) -> dict[str, Any]:
        """Plain data for an operator, with no key."""
        shown = ("name", "state", "note", "kind", "slots", "on_demand", "in_flight", "context", "tags", "evictions")
        where = "in process" if self.target.app else str(self.target.socket or self.address)
        where = "not running" if self.state is State.COLD else where
        lists = {"models": list(self.models), "loaded": sorted(self.loaded)}
        kv_tokens = sum(load.kv_tokens or 0 for load in self.loads) or None
        memory = {"kv_tokens": kv_tokens, "tokens_in_use": kv_tokens and sum(load.tokens_in_use for load in self.loads)}
        more = {"url": where, "slot_use": self._slot_use(), "outages": self.outages.describe()}
        return {name: getattr(self, name) for name in shown} | more | lists | memory

    def _slot_use(self) -> list[dict[str, Any]]:
        """One row for the backend, or one for each loaded or busy model if it loads them on demand."""
        if not self.on_demand:
            return [{"model": None, "in_flight": self.in_flight, "slots": self.slots}]
        held = Counter(dict.fromkeys(self.loaded, 0))
        for model, slots in self._in_flight_by_model.items():
            held[self.canonical_name(model)] += slots
        return [{"model": model, "in_flight": held[model], "slots": self.slots_for(model)} for model in sorted(held)]

    def same_server(self, other: "Backend", *, same_credentials: bool = False) -> bool:
        """With a transport object of its own, a backend may lead anywhere, whatever its URL."""
        ours, theirs = self.target, other.target
        if not (isinstance(ours.transport, str) and isinstance(theirs.transport, str)):
            return self.name == other.name and ours.transport == theirs.transport
        if same_credentials and (ours.key, ours.headers, ours.query) != (theirs.key, theirs.headers, theirs.query):
            return False
        return (str(ours.address), ours.socket, ours.app) == (str(theirs.address), theirs.socket, theirs.app)

    def same_options(self, other: "Backend") -> bool:
        options = ("name", "key", "target", "stated", "tags", "routes", "weight", "overflow_after", "owner", "members")
        return all(
            getattr(self, name) == getattr(other, name) for name in (*options, "calls_per_minute", "tokens_per_minute")
        )

    def adopt(self, other: "Backend") -> None:
        """Takes another's options. What was learned stays, unless either set of options states it."""
        learned = {*LEARNABLE, "models_known"} - self.stated.keys() - other.stated.keys()
        kept = {name: getattr(self, name) for name in (*_STATUS, *learned)}
        vars(self).update(vars(other), **kept, revision=self.revision + 1)
        self.models_known |= other.models_known
        self.on_demand |= other.on_demand

    def __repr__(self) -> str:
        return f"<Backend {self.name} {self.state}>"


def without_overflow(backends: Sequence[Backend]) -> list[Backend]:
    """Those with no `overflow_after`, or all if every one has it."""
    return [backend for backend in backends if backend.overflow_after is None] or list(backends)


def make_backends(entries: Iterable[Backend | str | Mapping[str, Any]], directory: Path) -> list[Backend]:
    if isinstance(entries, str | Mapping):
        raise ConfigError("backends: expected a list.")
    backends: dict[str, Backend] = {}
    for index, entry in enumerate(entries):
        where = f"backends[{index}]"
        if isinstance(entry, Mapping) and (astray := entry.keys() & {"plugins", *parameters(Settings)}):
            raise ConfigError(f"{where}: unknown key {min(astray)!r}. Move it above the file's first [[table]].")
        if isinstance(entry, str | Mapping):
            options = check_options(Backend, {"url": entry} if isinstance(entry, str) else entry, where, directory)
            try:
                entry = Backend(**options)
            except (ConfigError, ValueError) as error:
                raise ConfigError(f"{where}: {error}") from None
        elif not isinstance(entry, Backend):
            raise ConfigError(f"{where}: expected a URL or a table.")
        entry.name = entry.name or f"backend-{index + 1}"
        if entry.name in backends:
            raise ConfigError(f"{where}.name: there are two backends named {entry.name!r}.")
        backends[entry.name] = entry
    return list(backends.values())


def _basic_login(login: tuple[str, str] | None) -> dict[bytes, bytes]:
    return {b"authorization": b"Basic " + b64encode(":".join(login).encode())} if login else {}
