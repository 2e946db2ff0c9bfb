from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

from msgspec import Meta

from llmgate.address import Address
from llmgate.errors import ConfigError, suggest
from llmgate.headers import Headers, header_value
from llmgate.options import checked
from llmgate.routes import MODEL_ROUTES, Kind, ModelRoute
from llmgate.settings import Count, Seconds

Weight = Annotated[float, Meta(gt=0)]


class State(StrEnum):
    COLD = "cold"
    """Not running, but a plugin will start it: listed and routable."""
    LOADING = "loading"
    READY = "ready"
    BACKED_OFF = "backed off"
    DOWN = "down"
    DRAINING = "draining"


_LIVE = (State.READY, State.COLD, State.BACKED_OFF)
_ROUTE_NAMES = {route.name for route in MODEL_ROUTES}
_STANDING = {"state", "note", "in_flight", "evictions", "probed"}
_LEARNED = {
    "kind",
    "models",
    "known",
    "aliases",
    "slots",
    "model_slots",
    "context",
    "on_demand",
    "max_models",
    "loaded",
}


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
        tags: Mapping[str, str] | None = None,
        kind: Kind | None = None,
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
        self.options = {key: value for key, value in locals().items() if key != "self"}
        if url is None and app is None and socket is None and isinstance(transport, str):
            raise ConfigError("missing key 'url'.")
        self.address = Address.parse(url if url is not None else "http://localhost")
        self.name = name
        self.tags = dict(tags or {})
        self.routes = routes
        for route in set(routes or ()) - _ROUTE_NAMES:
            if hint := suggest(route, _ROUTE_NAMES, cutoff=0.7):  # Any other name may be a plugin's.
                raise ConfigError(f"routes has no {route!r}.{hint}")
        self.weight = weight
        self.overflow_after = overflow_after
        self.owner = owner
        self.members = dict(members or {})

        self.kind = kind
        self.models = dict(models) if isinstance(models, Mapping) else {model: model for model in models or ()}
        """Our name for each model, and the server's."""
        self.aliases: dict[str, str] = {}
        """Other names that the server accepts, and the name that it lists for each."""
        self.slots = slots
        """None is no limit. On a server that loads models on demand, it counts for each model."""
        self.model_slots: dict[str, int] = {}
        self.context = context
        self.on_demand = kind == "ollama" or max_models is not None
        self.max_models = max_models
        self.loaded: frozenset[str] = frozenset()

        self.state = State.READY
        self.note = ""
        """What went wrong last, for the operator."""
        self.in_flight = 0
        """The slots that this gateway's calls hold."""
        self.evictions = 0
        self.known = models is not None
        """Whether its models are known."""
        self.probed = False
        """Whether a plugin will readmit it when it is down. If none will, the pool tries it again by itself."""

        self.headers = _credentials(api_key, self.address.login) | Headers.of(headers or {}).raw
        queries = dict(self.address.query) | dict(query or {})
        self.query = urlencode(queries).encode()
        hidden = [api_key or "", *(self.address.login or ()), *(headers or {}).values(), *queries.values()]
        self.secrets = sorted({word for text in hidden for word in text.split() if len(word) >= 8}, key=len)[::-1]

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    @property
    def key(self) -> str:
        """What to remember it by. A default name will not do, since it goes by the backend's place in the file."""
        return self.name if self.options["name"] or not self.options["url"] else str(self.address)

    @property
    def shares(self) -> tuple[tuple[str, str | None, float], ...]:
        """Who does its work, with the owner and the weight of each: its members, or itself."""
        owner = self.owner
        if not self.members and (owner is None or isinstance(owner, str)):
            return ((self.name, owner, 1),)
        parts = (self.members or {self.name: 1}).items()
        return tuple((name, owner.get(name) if isinstance(owner, Mapping) else owner, share) for name, share in parts)

    def serves(self, model: str) -> bool:
        return model in self.models or (model in self.aliases and self.options["models"] is None)

    def has(self, route: ModelRoute) -> bool:
        if self.routes is not None and route.gated:
            return route.name in self.routes
        return route.kinds is None or (self.kind or "openai") in route.kinds

    def resident(self, model: str) -> str:
        """The one name under which the server loads and counts a model of ours."""
        theirs = self.models.get(model, model)
        return self.aliases.get(theirs, theirs)

    def capacity(self, model: str) -> int | None:
        """How many slots a call for `model` competes for."""
        if self.on_demand:
            return self.slots or self.model_slots.get(self.resident(model), 1)
        return self.slots

    def describe(self) -> dict[str, Any]:
        """Plain data for an operator, with no key."""
        shown = ("name", "state", "note", "kind", "slots", "on_demand", "in_flight", "context", "tags", "evictions")
        where = "in process" if self.options["app"] else str(self.options["socket"] or self.address)
        where = "not running" if self.state is State.COLD else where
        lists = {"models": list(self.models), "loaded": sorted(self.loaded)}
        return {name: getattr(self, name) for name in shown} | {"url": where} | lists

    def adopt(self, other: Backend) -> None:
        """Takes another's options. What was learned stays, unless either set of options speaks of it."""
        spoken = {name for name, value in (*self.options.items(), *other.options.items()) if value is not None}
        kept = {name: getattr(self, name) for name in _STANDING | (_LEARNED - spoken)}
        vars(self).update(vars(other), **kept)
        self.known |= other.known
        self.on_demand |= other.on_demand

    def __repr__(self) -> str:
        return f"<Backend {self.name} {self.state}>"


def _credentials(api_key: str | None, login: tuple[str, str] | None) -> dict[bytes, bytes]:
    if api_key and api_key.strip():
        return {b"authorization": b"Bearer " + header_value(api_key)}
    return {b"authorization": b"Basic " + b64encode(":".join(login).encode())} if login else {}
