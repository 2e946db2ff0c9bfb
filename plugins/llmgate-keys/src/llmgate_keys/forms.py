"""Checks what is asked for, over HTTP or on the command line. A mistake is a `GatewayError`."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from llmgate import GatewayError, invalid, printable
from llmgate_keys import secret
from llmgate_keys.records import Grant, Rights, Role

Form = TypeVar("Form")
Text = Annotated[str, Meta(max_length=500)]
Name = Annotated[str, Meta(min_length=1, max_length=500)]
Models = Annotated[list[Name], Meta(max_length=200)]
Duration = float | str

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 36500 * _UNITS["d"]
_LARGEST_BUDGET = 10**9


class Expiry(Struct, kw_only=True, forbid_unknown_fields=True):
    expires_in: Duration | UnsetType = UNSET
    expires_at: Annotated[datetime, Meta(tz=True)] | UnsetType | None = UNSET

    @property
    def stated(self) -> bool:
        return self.expires_in is not UNSET or self.expires_at is not UNSET

    def moment(self) -> float | None:
        """None is never."""
        if self.expires_in is not UNSET:
            if self.expires_at is not UNSET:
                raise invalid("Give expires_in or expires_at, and not both.", "expires_in")
            return time.time() + seconds(self.expires_in, "expires_in")
        if not isinstance(self.expires_at, datetime):
            return None
        if not 0 < (moment := self.expires_at.timestamp()) < time.time() + _LONGEST:
            raise invalid("expires_at must be after 1970, and at most 100 years from now.", "expires_at")
        return moment


class NewPersonalKey(Expiry, kw_only=True, forbid_unknown_fields=True):
    label: Text = ""
    role: Role = "user"
    models: Models | None = None


class NewKey(NewPersonalKey, kw_only=True, forbid_unknown_fields=True):
    name: Name
    team: Name | None = None
    tags: Annotated[dict[Name, Text], Meta(max_length=50)] = {}
    weight: Annotated[float, Meta(gt=0, le=10**6)] = 1
    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] = 0
    limits: dict[str, Annotated[int, Meta(le=10**15)]] = {}
    monthly_budget: Decimal | None = None

    def grant(self) -> Grant:
        rights = Rights(**{field: getattr(self, field) for field in Rights.__struct_fields__})
        return Grant(name=self.name, team=self.team, label=self.label, rights=rights, expires_at=self.moment())


class Rotation(Struct, forbid_unknown_fields=True):
    overlap: Duration = 0


def parse(fields: Mapping[str, Any], form: type[Form]) -> Form:
    try:
        return msgspec.convert(fields, form)
    except UnicodeError:
        raise invalid("The request has text that is not valid Unicode.") from None
    except msgspec.ValidationError as error:
        # The message may quote a value.
        problem = "A field has a key as its value" if secret.holds_secret(str(error)) else printable(str(error)[:300])
        field = re.search(r"`\$\.(\w+)|field `(\w+)`", problem)
        raise invalid(f"{problem.replace('`$.', '`')}.", (field[1] or field[2]) if field else None) from None


def seconds(duration: Duration, field: str) -> float:
    if isinstance(duration, str):
        found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([smhd]?)", duration)
        duration = float(found[1]) * _UNITS[found[2]] if found else -1
    if not 0 <= duration <= _LONGEST:
        raise invalid(f"{field} must be a number of seconds, or like 90s, 15m, 12h or 30d, up to 100 years.", field)
    return duration


def text(value: str, field: str) -> str:
    """What may be stored, listed and logged."""
    if not value.isprintable() or value != value.strip():
        raise invalid(f"{field} must be printable, with no space at either end.", field)
    if secret.holds_secret(value):
        raise invalid(f"{field} must not hold a key, since it is listed and logged.", field)
    return value


def check_grant(grant: Grant, *, enforces_budgets: bool) -> None:
    rights = grant.rights
    texts = {"name": [grant.name], "team": [grant.team or ""], "label": [grant.label], "models": rights.models or []}
    for field, values in (texts | {"tags": [*rights.tags, *rights.tags.values()]}).items():
        for value in values:
            text(value, field)
    try:
        grant.caller()
    except ValueError as error:
        raise invalid(f"{error}.", str(error).partition(" ")[0]) from None
    if grant.expires_at is not None and grant.expires_at <= time.time():
        raise invalid("The key would have expired already.", "expires_at")
    if (budget := rights.monthly_budget) is not None:
        if budget > _LARGEST_BUDGET or budget != round(budget, 6):
            raise invalid(f"monthly_budget must be at most {_LARGEST_BUDGET:,}, in six decimals.", "monthly_budget")
        if not enforces_budgets:
            message = "No plugin enforces budgets, so a key cannot have one. List `ledger`."
            raise GatewayError(400, message, code="no_ledger", param="monthly_budget")
