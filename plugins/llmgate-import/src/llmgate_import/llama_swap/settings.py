"""Converts a whole llama-swap file."""

from collections import Counter

from llmgate_import import urls
from llmgate_import.llama_swap import filters
from llmgate_import.llama_swap.macros import Macros
from llmgate_import.llama_swap.servers import PID, PORT, base_url, server, timeouts
from llmgate_import.llama_swap.swapping import swap_groups
from llmgate_import.result import NO_KEYS, Result, Table, stated
from llmgate_import.setting import Setting
from llmgate_import.variables import has_variable, variable

HINTS = {
    r"name|description|metadata|capabilities|in|out|tools|reranker": "/v1/models shows no such description.",
    r"log.*": "llmgate logs one line for each call. Servers' output goes to the logger `llmgate.launch.output`.",
    r"startPort": "llmgate picks a free port at each start. For a fixed one, set a server's `url`.",
    r"sendLoadingState": "llmgate keeps a waiting call open with heartbeats, and adds no text to its answer.",
    r"metricsMaxInMemory|captureBuffer|performance|store|ui": "It is for llama-swap's own pages. See /metrics.",
    r"profiles": "Write the names in the `prefix` plugin's `aliases`, and reload to change them.",
    r"upstream|compat": "llmgate has no /upstream route. See the top-level `passthrough` option.",
    r"evict_costs": "llmgate stops exactly the servers that share a swap group with the one that it starts.",
    r"scheduler": "llmgate gives priorities to callers, and not to models. See a key's `priority`.",
    r"keepalive|tlsHandshake|idleConn|expectContinue": "llmgate has no such timeout.",
    r"groups|matrix": "The file's router does not use this section.",
}
_NO_MODEL = "It names a model that the file lacks or that was not carried."
_ENVIRONMENT = (
    "A server gets only part of the gateway's environment. Name any other variable that it needs in `inherit`. "
    "Its relative paths start from the folder of llmgate.toml."
)


def convert(root: Setting, result: Result) -> None:
    macros = Macros(root["macros"].fields, {}, result.secrets)
    for key, section in root.fields.items():
        if key not in ("macros", "models"):
            macros.fill(section)
    servers: dict[str, Table] = {}
    aliases: dict[str, str] = {}
    for name, model in root["models"].fields.items():
        if made := _model(name, model, root, result, aliases):
            servers[name] = made
    for name, groups in swap_groups(root, list(servers)).items():
        servers[name] |= stated({"swap_groups": groups})
    names = {name: name for name in servers} | aliases
    _preload(root["hooks"]["on_startup"]["preload"], servers, names)
    _add_peers(root["peers"], names, result)
    _add_selectors(root["selectors"], names, aliases)
    _add_keys(root["apiKeys"], result)
    if root["includeAliasesInList"].flag() is False and aliases:
        root["includeAliasesInList"].lose("llmgate lists every alias.")
    root["globalTTL"].number()  # No model may need it.
    for macro in root["macros"].children:
        if not macro.was_read:
            macro.lose("Nothing uses this macro.")
    result.put("prefix", "aliases", value=aliases)
    result.put("launch", "servers", value=list(servers.values()))
    if servers:
        result.notes.append(_ENVIRONMENT)
    elif not result.backends:
        result.notes.append("No model was carried. Add backends before you serve this file.")


def _model(name: str, model: Setting, root: Setting, result: Result, aliases: dict[str, str]) -> Table | None:
    # Not yet `{port}`, so that it can be told from the same text in the file, which `launch` would fill in too.
    reserved = {"MODEL_ID": name, "PORT": "\0\0PORT", "PID": "\0\0PID"}
    macros = Macros(root["macros"].fields | model["macros"].fields, reserved, result.secrets)
    for key, section in model.fields.items():
        if key != "macros":
            macros.fill(section)
    for setting in model.scalars():
        text = setting.written or ""
        if setting.key in ("cmd", "cmdStop", "env") and any(word in text for word in (PORT, PID, "{device}")):
            model.lose("Its command has the text {port}, {pid} or {device}, which `launch` would replace.")
            return None
        setting.written = text.replace(reserved["PORT"], PORT).replace(reserved["PID"], PID)
        setting.value = setting.written if isinstance(setting.value, str) else setting.value
    if (made := server(name, model, root, result)) is None:
        return None

    rule = filters.rule(model["filters"], name, result)
    by_name = {macros.filled(key, value): value for key, value in model["filters"]["setParamsByID"].fields.items()}
    own = filters.overrides(by_name.pop(name), name, result) if name in by_name else {}
    rule = stated(rule | {"overrides": rule.get("overrides", {}) | own})
    result.put("params", "models", name, value=rule)
    listed = {entry.text() or "": entry for entry in model["aliases"].entries}
    for alias, setting in (listed | by_name).items():
        if not alias or has_variable(alias) or alias in root["models"].fields or alias in aliases:
            setting.lose("An alias must be plain text, and not the name of another model or alias.")
            continue
        aliases[alias] = name
        overrides = filters.overrides(by_name[alias], name, result) if alias in by_name else {}
        result.put("params", "models", alias, "overrides", value=overrides)
        tables = {key: value for key, value in rule.get("overrides", {}).items() if key in overrides}
        if not filters.covers(overrides, own | tables):
            setting.change("The alias also gets those settings of its model's own name that it does not set itself.")
    return made


def _preload(section: Setting, servers: dict[str, Table], names: dict[str, str]) -> None:
    for entry in section.entries:
        if (name := names.get(entry.text() or "")) is None:
            entry.lose(_NO_MODEL)
            continue
        servers[name].pop("on_demand", None)
        if "swap_groups" in servers[name] and "idle_timeout" not in servers[name]:
            entry.change("The server also starts again whenever no other in its swap groups is running.")


def _add_peers(peers: Setting, names: dict[str, str], result: Result) -> None:
    """A peer's model is `peer/model`, and also `model` if nothing else has that name."""
    counts = Counter(entry.written for peer in peers.children for entry in peer["models"].entries)
    for name, peer in peers.fields.items():
        url, listed = base_url(peer["proxy"], name, result), peer["models"].texts()
        if not url or not listed or urls.problem(url) or any(map(has_variable, listed)):
            peer.lose("A peer needs a valid `proxy`, and `models` in plain text.")
            continue
        models = {f"{name}/{model}": model for model in listed}
        models |= {model: model for model in listed if counts[model] == 1 and model not in names}
        names |= {model: model for model in models}
        key = peer["apiKey"].text()
        key = key and result.secrets.hide_key(key, f"{name} api key", peer["apiKey"].path)
        backend = {"name": result.backend_name(name), "url": url, "api_key": key, "models": models}
        result.backends.append(stated(backend | timeouts(peer["timeouts"])))
        result.put("params", "backends", result.backends[-1]["name"], value=filters.rule(peer["filters"], name, result))


def _add_selectors(selectors: Setting, names: dict[str, str], aliases: dict[str, str]) -> None:
    for name, selector in selectors.fields.items():
        first, *others = selector["targets"].entries or [selector["targets"]]
        if (model := names.get(first.text() or "")) is None or name in names:
            selector.lose(_NO_MODEL)
            continue
        aliases[name] = model
        if model != first.written:
            first.change("The selector leads to the model, and does not get the settings of this alias.")
        if selector["strategy"].text() == "pin":
            selector["targets"].accept()
            continue
        for setting in filter(None, (selector["strategy"], selector["settings"], *others)):
            setting.lose("The selector is now an alias of its first target. Servers can share a name in `models`.")


def _add_keys(section: Setting, result: Result) -> None:
    paths: dict[str, str] = {}
    for entry in filter(None, section.entries or [section]):
        paths.setdefault(entry.text() or "", entry.path)
    keys = [result.secrets.hide(text, "client key", path, apart=True) for text, path in paths.items() if text]
    if section and not keys:
        keys = [variable("LLMGATE_CLIENT_KEY")]  # Malformed keys still show that the gateway should not be open.
    named = [{"name": f"key-{number}", "key": key} for number, key in enumerate(keys, 1)]
    result.put("auth", "keys", value=named)
    section.change("These keys can call models. To unload servers or see the status, give one `admin = true`.")
    if not keys:
        result.notes.append(NO_KEYS)
