"""What a job may do, when its owner's keys change while it runs."""

from collections.abc import Sequence

from msgspec.structs import replace

from llmgate import Caller

_WILDCARDS = frozenset("*?[")


def normalized(caller: Caller) -> Caller:
    """The caller as it comes back from JSON, whatever containers its authenticator chose."""
    models = None if caller.models is None else list(caller.models)
    # The core applies the team's models afresh to each call.
    return replace(caller, tags=dict(caller.tags), models=models, limits=dict(caller.limits), team_models=None)


def remaining_permissions(owner: Caller, keys: Sequence[Caller]) -> Caller | None:
    """What the owner could do when the job was made, and a key of its name still can. None if there is no such key.

    An edited key cannot be told from another of the same name, so a job may lose permissions and never gains any.
    """
    # Tags say where its prompts may go.
    alike = [k for k in map(normalized, keys) if (k.tags, k.key_id) == (owner.tags, owner.key_id) and not k.viewer]
    if not alike:
        return None
    if owner in alike:
        return owner
    weight = min(owner.weight, max(key.weight for key in alike))
    priority = min(owner.priority, max(key.priority for key in alike))
    admin = owner.admin and any(key.admin for key in alike)
    # Its team, limits and budget are those that the key has now, so that they count as its other calls do.
    now = next((key for key in alike if key.team == owner.team), alike[0])
    return replace(now, models=_common_models(owner, alike), weight=weight, priority=priority, admin=admin)


def _common_models(owner: Caller, keys: list[Caller]) -> Sequence[str] | None:
    if any(key.models is None for key in keys):
        return owner.models
    kept = [glob for glob in owner.models or () if any(_allows_all(key, glob) for key in keys)]
    return kept + [glob for key in keys for glob in key.models or () if _allows_all(owner, glob) and glob not in kept]


def _allows_all(caller: Caller, glob: str) -> bool:
    """Whether it may surely use every model that fits. `may_use` would take the glob for a name: `a?` fits `a*`."""
    if caller.models is None or _WILDCARDS.isdisjoint(glob):
        return caller.may_use(glob)
    starts = [own[:-1] for own in caller.models if own.endswith("*") and _WILDCARDS.isdisjoint(own[:-1])]
    return glob in caller.models or glob.startswith(tuple(starts))
