"""Named API keys."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llmgate import Call, Caller, ConfigError, checked, hookimpl

HASH_PREFIX = "sha256:"


class Key(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    key: str
    """The key itself, or `sha256:` and its hash."""
    tags: dict[str, str] = {}
    models: list[str] | None = None
    weight: Annotated[float, Meta(gt=0)] = 1
    priority: int = 0
    admin: bool = False
    role: Literal["user", "viewer", "admin"] = "user"
    team: Annotated[str, Meta(min_length=1)] | None = None
    limits: dict[str, int] = {}
    monthly_budget: Decimal | None = None

    def caller(self) -> Caller:
        admin, viewer = self.admin or self.role == "admin", self.role == "viewer"
        own = self.name, self.tags, self.models, self.weight, self.priority
        return Caller(*own, admin, viewer, self.team, self.limits, self.monthly_budget)

    def __repr__(self) -> str:
        return f"Key(name={self.name!r})"


class Auth:
    """Admits callers by API key."""

    @checked
    def __init__(self, keys: Annotated[Sequence[Key], Meta(min_length=1)]) -> None:
        self._callers: dict[bytes, tuple[bytes, Caller]] = {}
        self._by_name: dict[str, list[Caller]] = {}
        for index, key in enumerate(keys):
            digest = _digest(key.key.strip(), f"keys[{index}].key")
            if digest[:8] in self._callers:
                raise ConfigError(f"keys[{index}] has the same key as {self._callers[digest[:8]][1].name!r}.")
            try:
                self._callers[digest[:8]] = digest, (caller := key.caller())
            except ValueError as error:
                raise ConfigError(f"keys[{index}]: {error}.") from None
            self._by_name.setdefault(key.name, []).append(caller)

    @hookimpl
    def authenticate(self, call: Call) -> Caller | None:
        for key in call.offered_keys():
            # The look-up's timing can reveal only part of a hash; the whole is compared in constant time.
            digest = hashlib.sha256(key).digest()
            known = self._callers.get(digest[:8])
            if known is not None and hmac.compare_digest(known[0], digest):
                return known[1]
        return None

    @hookimpl
    def callers(self, name: str | None) -> list[Caller]:
        return [caller for _, caller in self._callers.values()] if name is None else list(self._by_name.get(name, ()))


def _digest(key: str, where: str) -> bytes:
    if not key:
        raise ConfigError(f"{where} is empty.")
    if not key.startswith(HASH_PREFIX):
        return hashlib.sha256(key.encode()).digest()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key.removeprefix(HASH_PREFIX)):
        raise ConfigError(f"{where} must have 64 hex digits after {HASH_PREFIX!r}. `llmgate keygen` makes one.")
    return bytes.fromhex(key.removeprefix(HASH_PREFIX))
