"""Which calls are captured, and until when."""

import time
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from llmgate import Call, invalid, matches

Globs = Annotated[list[Annotated[str, Meta(min_length=1, max_length=200)]], Meta(max_length=100)]


class _Asked(Struct, forbid_unknown_fields=True):
    callers: Globs = []
    models: Globs = []
    seconds: Annotated[float, Meta(gt=0)] | None = None


class Rule(Struct, frozen=True):
    """An empty list stands for all."""

    callers: list[str] = []
    models: list[str] = []
    until: float = 0.0
    by: str | None = None

    @classmethod
    def asked(cls, fields: dict[str, Any], admin: str, longest_seconds: float) -> Self:
        try:
            asked = msgspec.convert(fields, _Asked)
        except msgspec.ValidationError as error:
            raise invalid(f"{str(error)[:200]}. Send lists of `callers` and `models`, and `seconds`.") from None
        if not (asked.callers or asked.models):
            raise invalid('Name the `callers` or the `models` to capture. For every call, send ["*"].', "callers")
        if (seconds := asked.seconds or min(900, longest_seconds)) > longest_seconds:
            raise invalid(f"`seconds` must be at most {longest_seconds:g} (longest_seconds).", "seconds")
        return cls(asked.callers, asked.models, time.time() + seconds, admin)

    @property
    def active(self) -> bool:
        return self.until > time.time()

    def covers_caller(self, name: str) -> bool:
        return self.active and _covers(self.callers, [name])

    def covers_model(self, call: Call) -> bool:
        return self.active and _covers(self.models, [call.requested_model, *call.gateway.pool.names(call.model)])

    def described(self) -> dict[str, Any]:
        return {"active": self.active} | msgspec.structs.asdict(self if self.active else Rule())


def _covers(globs: list[str], names: list[str]) -> bool:
    return not globs or any(matches(glob, *names) for glob in globs)
