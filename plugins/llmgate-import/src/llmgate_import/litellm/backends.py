"""Turns deployments into backends, with the names, settings and prices that go with them."""

import glob
from collections import defaultdict

from llmgate_import.litellm.deployments import Deployment
from llmgate_import.result import Result, Table, stated

_OWN_LIMITS = {"slots", "calls_per_minute", "tokens_per_minute"}
_NAMED = {"names": "listed"}


class Models:
    """The deployments of each name, and the other names that lead to them."""

    def __init__(self, deployments: list[Deployment]) -> None:
        self.groups: dict[str, list[Deployment]] = defaultdict(list)
        self.aliases: dict[str, str] = {}
        for deployment in deployments:
            group = self.groups[deployment.name]
            if deployment.is_wildcard and group and group[0].model != deployment.model:
                deployment.entry.lose("An earlier entry renames this wildcard's models in another way.")
            else:
                group.append(deployment)

    @property
    def wildcards(self) -> list[str]:
        """The most specific first."""
        return sorted((name for name in self.groups if name.endswith("*")), key=len, reverse=True)

    @property
    def names(self) -> list[str]:
        return [name for name in self.groups if not name.endswith("*")]

    def find(self, name: str) -> str | None:
        """The pool's name for it. A name that only a wildcard covers gets backends of its own."""
        if "*" in name or "\0" in name:
            return None
        if name in self.aliases or name in self.groups:
            return self.aliases.get(name, name)
        for own in self.names:
            if any(deployment.params["model"].written == name for deployment in self.groups[own]):
                return own
        for pattern in self.wildcards:
            if name.startswith(pattern[:-1]):
                self.groups[name] = [deployment.named(name) for deployment in self.groups[pattern]]
                return name
        return None


def add_backends(models: Models, result: Result) -> None:
    shared: list[tuple[Table, Table]] = []
    wildcards = bool(models.wildcards)
    for name, group in models.groups.items():
        _share_calls(group)
        # Through a wildcard, another provider's model may have the same name in the pool.
        one_rule = not wildcards and all(deployment.rule == group[0].rule for deployment in group)
        one_price = not wildcards and all(deployment.price == group[0].price for deployment in group)
        for deployment in group:
            options = deployment.options
            if wildcards:
                options["tags"] = {"names": name} if deployment.is_wildcard else _NAMED
            alone = deployment.is_wildcard or options.keys() & _OWN_LIMITS or (deployment.rule and not one_rule)
            fitting = (backend for same, backend in shared if same == options and name not in backend["models"])
            if alone or (backend := next(fitting, None)) is None:
                label = name if alone and not deployment.is_wildcard else deployment.provider
                backend = {"name": result.backend_name(label)} | options
                result.backends.append(backend)
                if not alone:
                    shared.append((options, backend))
            if not deployment.is_wildcard:
                backend.setdefault("models", {})[name] = deployment.model
            own = "backends", backend["name"]
            result.put("params", *(("models", name) if one_rule else own), value=deployment.rule)
            priced = "*" if deployment.is_wildcard else name
            result.put("ledger", *(() if one_price else own), "prices", priced, value=deployment.price)
    for backend in result.backends:
        if "models" in backend and all(ours == theirs for ours, theirs in backend["models"].items()):
            backend["models"] = list(backend["models"])
    _add_names(models, result)
    _add_teams(models, result)


def _share_calls(group: list[Deployment]) -> None:
    """Sets `weight` and `overflow_after`. As in LiteLLM, rpm or tpm stands in for a weight."""
    orders = [deployment.params["order"].number() for deployment in group]
    levels = sorted({order for order in orders if order is not None})
    weights = [deployment.params["weight"].number() for deployment in group]
    for rate in ("calls_per_minute", "tokens_per_minute"):
        rates = [deployment.options.get(rate) for deployment in group]
        if not any(weights) and all(isinstance(value, int) for value in rates):
            weights = rates
    for deployment, order, weight in zip(group, orders, weights, strict=True):
        if len(set(weights)) > 1 and weight:
            deployment.options["weight"] = weight
        if (levels and order != levels[0]) or (weight == 0 and any(weights)):
            deployment.options["overflow_after"] = 0
        if order in levels[2:]:
            deployment.params["order"].change("llmgate has two levels, so all orders after the first rank equally.")


def _add_names(models: Models, result: Result) -> None:
    """A wildcard's backend has all of its provider's models, so tags keep each name to its own backends."""
    if not models.wildcards:
        return result.put("prefix", "aliases", value=models.aliases)
    rules = [
        stated({"match": name[:-1], "replace": models.groups[name][0].model[:-1] or None, "tags": {"names": name}})
        for name in models.wildcards
        if name != "*"
    ]
    aliases = {name: name for name in models.names} | models.aliases
    result.put("prefix", "rules", value=rules)
    result.put("prefix", "require", value="*" not in models.groups or None)
    result.put("prefix", "aliases", value={name: {"model": model, "tags": _NAMED} for name, model in aliases.items()})
    for name in models.wildcards:
        for deployment in models.groups[name]:
            deployment.entry["model_name"].change("A wildcard covers only the models that its provider lists.")
            if name == "*" and (deployment.model != "*" or rules):
                deployment.entry["model_name"].change("A lone * renames nothing, and reaches every wildcard's backend.")


def _add_teams(models: Models, result: Result) -> None:
    teams: dict[str, dict[str, None]] = defaultdict(dict)
    for name, group in models.groups.items():
        for deployment in group:
            setting = deployment.entry["model_info"]["access_groups"]
            setting.change("Each access group is now a team with those models. A key can be in only one team.")
            for team in setting.texts():
                if "\0" in team:
                    setting.lose("A team's name cannot be a variable.")
                else:
                    teams[team][glob.escape(name[:-1]) + "*" if deployment.is_wildcard else glob.escape(name)] = None
    result.top["teams"] = {team: {"models": list(names)} for team, names in teams.items()}
