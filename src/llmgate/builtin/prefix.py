"""Model names as clients use them: prefixes and aliases."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from llmgate import Backend, Call, Caller, ConfigError, Gateway, GatewayError, checked, hookimpl, invalid

_UNCONFINED = "names no backend tags, so it leads to every backend. Give it `tags`, or `all_backends = true`."


class Rule(Struct, frozen=True, kw_only=True):
    match: Annotated[str, Meta(min_length=1)]
    replace: str = ""
    tags: dict[str, str] = {}
    """Confines the rule's calls to backends that have all of these."""
    all_backends: bool = False
    """Says that a caller who is allowed this prefix may use every backend through it."""

    def escapes(self, caller: Caller, name: str) -> bool:
        """Whether it takes a name that the caller may use to one that it may not, with nothing to confine it."""
        confined = self.tags or self.replace or self.all_backends
        return not confined and name.startswith(self.match) and not caller.may_use(name.removeprefix(self.match))


class Alias(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1)]
    tags: dict[str, str] = {}


class Prefix:
    """Swaps one prefix of a model's name, or the whole name."""

    @checked
    def __init__(
        self, rules: Sequence[Rule] = (), aliases: Mapping[str, str | Alias] | None = None, require: bool = False
    ) -> None:
        self._rules = rules
        self._aliases = {name: Alias(model=to) if isinstance(to, str) else to for name, to in (aliases or {}).items()}
        self._require = require

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        found = self._resolve(call.model)
        if found is None:
            if self._require:
                raise self._refusal(call.model)
            return call
        model, tags = found
        if not model:
            raise invalid(f"The model {call.model!r} is only a prefix. Put a model's name after it.", "model")
        if call.caller.models is not None and (rule := self._escaping(call.caller, call.model)):
            raise GatewayError(
                403, f"The rule for {rule.match!r} {_UNCONFINED}", code="model_not_allowed", param="model"
            )
        call = call.with_model(model)
        return call.with_notes(prefix_tags=(*call.notes.get("prefix_tags", ()), *tags.items())) if tags else call

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        wanted = call.notes.get("prefix_tags")
        return _tagged(backends, wanted) if wanted else backends

    @hookimpl
    def models(self, call: Call, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Lists each name that `rewrite` would take to a model, and no other."""
        entries, pool = {entry["id"]: entry for entry in models}, call.gateway.pool
        names = [*entries, *self._aliases]
        for rule in self._rules:
            names += [rule.match + name.removeprefix(rule.replace) for name in entries if name.startswith(rule.replace)]
        shown = []
        for name in dict.fromkeys(names):
            found = self._resolve(name)
            if self._escaping(call.caller, name):
                continue
            if found is None and not self._require:
                shown.append(entries[name])
            elif found is not None and (entry := entries.get(found[0]) or entries.get(pool.names(found[0])[0])):
                backends = _tagged(entry.get("backends", []), tuple(found[1].items()))
                if backends or not found[1]:
                    shown.append(entry | {"id": name, "backends": backends})
        return shown

    @hookimpl
    def validate(self, callers: Sequence[Caller]) -> None:
        for caller in callers:
            for glob in caller.models or ():
                if rule := self._escaping(caller, glob):
                    raise ConfigError(
                        f"prefix: {caller.name!r} may use {glob!r}, and the rule for {rule.match!r} {_UNCONFINED}"
                    )

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        return [
            f"no backend has the tags of the rule for {rule.match!r}, unless a plugin adds one."
            for rule in self._rules
            if rule.tags and not _tagged(list(gateway.pool), tuple(rule.tags.items()))
        ]

    def _escaping(self, caller: Caller, name: str) -> Rule | None:
        rule = next((rule for rule in self._rules if name.startswith(rule.match)), None)
        return rule if rule and name not in self._aliases and rule.escapes(caller, name) else None

    def _resolve(self, name: str) -> tuple[str, dict[str, str]] | None:
        if alias := self._aliases.get(name):
            return alias.model, alias.tags
        for rule in self._rules:
            if name.startswith(rule.match):
                rest = name[len(rule.match) :]
                return rest and rule.replace + rest, rule.tags
        return None

    def _refusal(self, name: str) -> GatewayError:
        prefixes = " or ".join(repr(rule.match) for rule in self._rules)
        if not name:
            return invalid("This gateway needs a `model` on every call.", "model")
        hint = f"Names here start with {prefixes}." if prefixes else "GET /v1/models lists the models."
        message = f"The model {name[:200]!r} does not exist. {hint}"
        return GatewayError(404, message, code="model_not_found", param="model")


def _tagged(backends: list[Backend], wanted: Sequence[tuple[str, str]]) -> list[Backend]:
    return [backend for backend in backends if all(backend.tags.get(tag) == value for tag, value in wanted)]
