"""Turns a verified token's claims into a caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from llmgate import Caller, GatewayError, matches

Text = Annotated[str, Meta(min_length=1)]
Conditions = dict[Text, Text | bool | Annotated[list[Text], Meta(min_length=1)]]
_LONGEST_NAME = 255


class Rule(Struct, frozen=True, kw_only=True):
    """What to give a person whose claims fit `when`."""

    when: Conditions = {}
    team: Text | None = None
    role: Literal["user", "viewer", "admin"] | None = None
    models: list[str] | None = None
    tags: dict[str, str] | None = None
    weight: float | None = None
    priority: int | None = None
    limits: dict[str, int] | None = None
    monthly_budget: Decimal | None = None

    def gives(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "when" and value is not None}


def make_caller(name: str, *, role: str = "user", **fields: Any) -> Caller:
    return Caller(name, admin=role == "admin", viewer=role == "viewer", signed_in=True, **fields)


@dataclass(frozen=True, kw_only=True)
class ClaimMapping:
    key_id: str
    name_claim: str
    name_prefix: str
    team_claim: str | None
    models_claim: str | None
    trust_email: bool
    require: Conditions
    rules: Sequence[Rule]

    def caller(self, claims: Mapping[str, Any]) -> Caller:
        if "email" in claims and not self.trust_email and values(claims, "email_verified") != ["true"]:
            # At many providers, people can type any address.
            if "email" in (self.name_claim, *self.require):
                raise _refused("The provider has not verified your email address (email_verified).")
            claims = {name: value for name, value in claims.items() if name != "email"}
        for claim, wanted in self.require.items():
            if not _fits(claims, {claim: wanted}):
                raise _refused(f"Your token's claim {claim!r} does not allow you to use this gateway.")
        name = _one(claims, self.name_claim, "name")
        if self.name_claim == "email" and "@" not in name:  # Or it could be the name of any API key.
            raise _refused("Your token's claim 'email' is not an email address.")
        given: dict[str, Any] = {}
        for rule in self.rules:
            if _fits(claims, rule.when):
                given = rule.gives() | given
        # A missing claim must not free a person from a team's limits, or allow every model.
        if self.team_claim and "team" not in given:
            given["team"] = _one(claims, self.team_claim, "team")
        if self.models_claim and "models" not in given:
            given["models"] = values(claims, self.models_claim)
        return make_caller(self.name_prefix + name, key_id=self.key_id, **given)


def values(claims: Mapping[str, Any], path: str) -> list[str]:
    """A claim as a list of strings, which is empty if the claim is missing."""
    found = _find(claims, path)
    if isinstance(found, str) and path in ("scope", "scp"):
        return found.split()
    listed = found if isinstance(found, list) else [found]
    return [one if isinstance(one, str) else str(one).lower() for one in listed if isinstance(one, str | int)]


def _find(within: object, path: str) -> object:
    """A dot may lead into an object or be part of a name, as in a URL. The longest name wins."""
    if not isinstance(within, Mapping):
        return None
    if path in within:
        return within[path]
    for dot in reversed([index for index, char in enumerate(path) if char == "."]):
        if (found := _find(within.get(path[:dot]), path[dot + 1 :])) is not None:
            return found
    return None


def _fits(claims: Mapping[str, Any], conditions: Conditions) -> bool:
    return all(
        any(matches(glob, value) for value in values(claims, claim) for glob in _globs(wanted))
        for claim, wanted in conditions.items()
    )


def _globs(wanted: str | bool | list[str]) -> list[str]:
    if isinstance(wanted, bool):
        return [str(wanted).lower()]
    return [wanted] if isinstance(wanted, str) else wanted


def _one(claims: Mapping[str, Any], claim: str, purpose: str) -> str:
    found = values(claims, claim)
    if len(found) != 1:
        raise _refused(f"Your token's claim {claim!r} must give one {purpose}, and it gives {len(found)}.")
    if not 0 < len(text := found[0]) <= _LONGEST_NAME or not text.isprintable() or text != text.strip():
        raise _refused(f"Your token's claim {claim!r} must be 1 to {_LONGEST_NAME} printable characters.")
    return text


def _refused(message: str) -> GatewayError:
    return GatewayError(403, message, code="claims_refused")
