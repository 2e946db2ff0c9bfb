"""Aliases, fallbacks, retries and the choice among deployments."""

from collections.abc import Iterator

from llmgate_import.litellm.backends import Models
from llmgate_import.result import Result
from llmgate_import.setting import Setting

_NO_MODEL = "It names a pattern, or a model that the file lacks or that was not carried."
_LONGEST_PAUSE = 5  # The `failover` plugin's default.


def add_aliases(models: Models, router: Setting, settings: Setting) -> None:
    for name, setting in (*settings["model_alias_map"].fields.items(), *router["model_group_alias"].fields.items()):
        if model := models.find((setting["model"] or setting).text() or ""):
            models.aliases[name] = model
            if setting["hidden"].flag():
                setting["hidden"].lose("llmgate lists every alias.")
        else:
            setting.lose(_NO_MODEL)


def preferred(router: Setting, settings: Setting) -> Setting:
    """For what can be set in two sections."""
    if router and settings:
        if settings.written is not None and settings.written == router.written:
            settings.accept()
        else:
            settings.lose("`router_settings` has this setting too, and its value is used.")
    return router or settings


def add_fallbacks(models: Models, router: Setting, settings: Setting, result: Result) -> None:
    def section(key: str) -> Setting:
        return preferred(router[key], settings[key])

    direct = dict(_lists(section("fallbacks"), models))
    default = direct.pop("*", []) + _targets(section("default_fallbacks"), models)
    overflow = dict(_lists(section("context_window_fallbacks"), models))
    for entry in section("context_window_fallbacks").entries:
        entry.change("llmgate has one list of fallbacks for a model, so these follow its others after any failure.")

    def chain(name: str, seen: dict[str, None]) -> dict[str, None]:
        """LiteLLM also tries a fallback's own fallbacks."""
        for target in direct.get(name, default):
            if target not in seen:
                seen[target] = None
                chain(target, seen)
        return seen

    for name in models.names:
        tried = chain(name, {name: None}) | dict.fromkeys(overflow.get(name, overflow.get("*", [])))
        result.put("failover", "fallbacks", name, value=list(tried)[1:])
    if default and models.wildcards:
        (section("default_fallbacks") or section("fallbacks")).change("A wildcard's models get no default fallbacks.")


def _lists(section: Setting, models: Models) -> Iterator[tuple[str, list[str]]]:
    seen = set()
    for entry in section.entries or [section]:
        for key, setting in entry.fields.items():
            if (name := key if key == "*" else models.find(key)) is None:
                setting.lose(_NO_MODEL)
            elif name in seen:
                setting.lose("An earlier entry gives this model's fallbacks.")
            else:
                seen.add(name)
                yield name, _targets(setting, models)


def _targets(setting: Setting, models: Models) -> list[str]:
    targets = []
    for entry in filter(None, setting.entries or [setting]):
        if name := models.find((entry["model"] or entry).text() or ""):
            targets.append(name)
        else:
            entry.lose(_NO_MODEL)
    return targets


def add_retries(models: Models, router: Setting, settings: Setting, result: Result) -> None:
    retries = preferred(router["num_retries"], settings["num_retries"]).count(least=0)
    deployments = [deployment for group in models.groups.values() for deployment in group]
    own = [setting for each in deployments if (setting := each.params["num_retries"] or each.params["max_retries"])]
    if retries is None:
        retries = max((count for setting in own if isinstance(count := setting.count(least=0), int)), default=None)
    for setting in own:
        if setting.count(least=0) != retries:
            setting.change("llmgate has one number of retries for all models: `retries`, in the `failover` plugin.")
    result.put("failover", "retries", value=retries)
    if pause := router["retry_after"].number():
        result.put("failover", "pause", value=pause)
        result.put("failover", "longest_pause", value=pause if pause > _LONGEST_PAUSE else None)


def add_strategy(router: Setting, result: Result) -> None:
    strategy = router["routing_strategy"].text() or "simple-shuffle"
    if strategy == "simple-shuffle" and any("weight" in backend for backend in result.backends):
        result.put("balance", "strategy", value="weights")
    elif strategy != "least-busy":
        router["routing_strategy"].change("llmgate picks the least loaded backend, or one that has the prompt cached.")
