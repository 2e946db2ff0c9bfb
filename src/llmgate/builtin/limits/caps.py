"""What the operator may cap, and which calls a cap covers."""

from collections.abc import Mapping

from msgspec import Struct, structs

from llmgate import Count, Pool, matches

SECONDS = {"calls_at_once": None, "calls_per_minute": 60, "tokens_per_minute": 60, "tokens_per_day": 86400}


class Caps(Struct, frozen=True):
    calls_at_once: Count | None = None
    calls_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    tokens_per_day: Count | None = None


class TeamCaps(Caps, frozen=True, kw_only=True):
    models: dict[str, Caps] = {}


class CallerCaps(TeamCaps, frozen=True, kw_only=True):
    """What one caller has in place of the usual."""

    unlimited: bool = False


class Cap(Struct, frozen=True):
    option: str
    pattern: str | None
    """The models that it counts. None is all."""
    limit: int
    team: str | None = None
    """The team whose members share it. None is the caller alone."""

    @property
    def unit(self) -> str:
        return "tokens" if self.option.startswith("tokens") else "requests"


def merged(*layers: Mapping[None, Caps] | Mapping[str, Caps]) -> list[Cap]:
    """A later layer's cap replaces an earlier one's for the same option and models."""
    limits = {
        (option, pattern): limit
        for layer in layers
        for pattern, caps in layer.items()
        for option, limit in structs.asdict(caps).items()
        if option in SECONDS and limit is not None
    }
    return [Cap(option, pattern, limit) for (option, pattern), limit in limits.items()]


def covers(pattern: str, model: str, pool: Pool, backend: str | None = None) -> bool:
    """Whether the glob matches any name of a model, or with no model, any that the backend (or the pool) has."""
    models = [model] if model else [name for b in pool if backend in (None, b.name) for name in b.models]
    return any(matches(pattern, *pool.names(model)) for model in models)
