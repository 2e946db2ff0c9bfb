from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct


class Caller(Struct, frozen=True):
    """Who is calling. Callers of one name share a place in the queue."""

    name: str
    tags: Mapping[str, str] = {}
    models: Sequence[str] | None = None
    weight: float = 1
    priority: int = 0
    admin: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.models, str):
            raise TypeError(f"models must be a list of patterns, such as [{self.models!r}]")
        if not self.weight > 0:
            raise ValueError("weight must be above 0")

    def may_use(self, model: str) -> bool:
        return self.models is None or any(model == glob or fnmatchcase(model, glob) for glob in self.models)


ANONYMOUS = Caller("anonymous")
