"""What a person who has signed in may give to a key of their own."""

import time
from collections.abc import Mapping, Sequence

from llmgate import Caller, GatewayError, Team, invalid
from llmgate_keys.forms import NewPersonalKey
from llmgate_keys.records import Grant, Rights

_WILDCARDS = frozenset("*?[")


def grant_for(person: Caller, asked: NewPersonalKey, teams: Mapping[str, Team], lifetime: float) -> Grant:
    # A viewer reads metrics that a user cannot, so neither role is within the other.
    if asked.role != ("viewer" if person.viewer else "user") and not person.admin:
        raise _beyond_own_rights(f"You cannot give a key the role {asked.role}.", "role")
    own = _own_models(person, teams)
    for index, glob in enumerate(asked.models or ()):
        if not (person.may_use(glob) if _WILDCARDS.isdisjoint(glob) else _covers(own, glob)):
            raise _beyond_own_rights(f"models[{index}] allows a model that you may not use.", "models")
    expires_at = asked.moment() if asked.stated else time.time() + lifetime
    if expires_at is None or expires_at > time.time() + lifetime:
        message = f"A personal key can last at most {lifetime:.0f} s (personal_lifetime)."
        raise invalid(message, "expires_in")
    rights = Rights(
        role=asked.role,
        models=own if asked.models is None else asked.models,
        tags=dict(person.tags),
        weight=person.weight,
        priority=person.priority,
        limits=dict(person.limits),
        monthly_budget=person.monthly_budget,
    )
    return Grant(
        name=person.name, team=person.team, label=asked.label, personal=True, rights=rights, expires_at=expires_at
    )


def _own_models(person: Caller, teams: Mapping[str, Team]) -> list[str] | None:
    """Without the team's, which the core applies to each call, so that the key follows changes to the team."""
    team = teams.get(person.team or "")
    from_team = team is not None and person.team_models is None and person.models is team.models
    return None if person.models is None or from_team else list(person.models)


def _covers(own: Sequence[str] | None, glob: str) -> bool:
    """Whether every model that fits is surely allowed. `may_use` would take the glob for a name: `a*` fits `a?`."""
    if own is None:
        return True
    starts = [mine[:-1] for mine in own if mine.endswith("*") and _WILDCARDS.isdisjoint(mine[:-1])]
    return glob in own or glob.startswith(tuple(starts))


def _beyond_own_rights(message: str, field: str) -> GatewayError:
    return GatewayError(403, message, code="beyond_own_rights", param=field)
