"""A key and a change, as they are stored and as they are shown."""

import hmac
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from llmgate import Caller

Role = Literal["user", "viewer", "admin"]


class Rights(Struct, frozen=True, kw_only=True, omit_defaults=True):
    role: Role = "user"
    models: list[str] | None = None
    tags: dict[str, str] = {}
    weight: float = 1
    priority: int = 0
    limits: dict[str, int] = {}
    monthly_budget: Decimal | None = None


class Grant(Struct, frozen=True, kw_only=True):
    """Whose a key is, what it may do, and until when."""

    name: str
    team: str | None = None
    label: str = ""
    personal: bool = False
    rights: Rights = Rights()
    expires_at: float | None = None

    def caller(self, key_id: str | None = None) -> Caller:
        rights = msgspec.structs.asdict(self.rights)
        role = rights.pop("role")
        return Caller(
            self.name, team=self.team, admin=role == "admin", viewer=role == "viewer", key_id=key_id, **rights
        )


class Key(Grant, frozen=True, kw_only=True):
    id: str
    hash: str
    old_hash: str | None = None
    """That of the secret before the last rotation, which works until `overlap_until`."""
    overlap_until: float | None = None
    created_at: float
    created_by: str
    revoked_at: float | None = None
    first_change: int
    last_change: int

    @classmethod
    def of_row(cls, row: Mapping[Any, Any]) -> Self:
        return cls(**{**row, "rights": msgspec.json.decode(row["rights"], type=Rights)})

    def row(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"rights": msgspec.json.encode(self.rights).decode()}

    def status(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"

    def accepts(self, hashed: str, now: float) -> bool:
        if self.status(now) != "active":
            return False
        if hmac.compare_digest(hashed, self.hash):
            return True
        return now < (self.overlap_until or 0) and hmac.compare_digest(hashed, self.old_hash or "")

    def shown(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "team": self.team,
            "label": self.label,
            "personal": self.personal,
            "status": self.status(time.time()),
            **msgspec.to_builtins(msgspec.structs.asdict(self.rights)),
            "created_at": shown_time(self.created_at),
            "created_by": self.created_by,
            "expires_at": shown_time(self.expires_at),
            "overlap_until": shown_time(self.overlap_until),
            "revoked_at": shown_time(self.revoked_at),
        }


class Actor(Struct, frozen=True):
    """Who makes a change."""

    name: str
    key_id: str | None = None


class Change(Struct, frozen=True, kw_only=True):
    number: int
    at: float
    action: str
    key_id: str
    name: str
    actor: str
    actor_key_id: str | None
    details: str
    """JSON."""

    def shown(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"at": shown_time(self.at), "details": msgspec.json.decode(self.details)}


def shown_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
