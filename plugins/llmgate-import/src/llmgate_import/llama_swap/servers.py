"""Turns one of llama-swap's models into a server of the `launch` plugin."""

import re

from llmgate_import import urls
from llmgate_import.llama_swap import commands
from llmgate_import.result import Result, Table, stated
from llmgate_import.setting import Setting
from llmgate_import.variables import NAME, has_variable, variable

PORT, PID = "{port}", "{pid}"
_LEAST_START_SECONDS = 15
_KEY_VARIABLES = ("LLAMA_API_KEY", "VLLM_API_KEY")


def server(name: str, model: Setting, root: Setting, result: Result) -> Table | None:
    command = commands.words(model["cmd"], name, result.secrets)
    stop_command = commands.words(model["cmdStop"], name, result.secrets)
    env, url = _env(model["env"], name, result), _url(model["proxy"], name, result)
    if command is None or stop_command is None:
        return _skip(model, "A quote in its command is not closed.")
    if not command:
        return _skip(model, "It has no `cmd`.")
    if PORT in (url or PORT) and not any(PORT in word for word in (*command, *env.values())):
        return _skip(model, "It needs ${PORT} in its `cmd`, or a `proxy` with a port of its own.")
    if url and (not re.match(r"https?://", url) or urls.problem(url.replace(PORT, "1"))) and not url.startswith("\0"):
        return _skip(model, "Its `proxy` is not a valid http:// or https:// address.")

    ttl = model["ttl"].number(least=-1)
    start_timeout = root["healthCheckTimeout"].number()
    upstream_name = model["useModelName"].text()
    options = {
        "name": result.backend_name(name),
        "models": {name: upstream_name} if upstream_name else [name],
        "command": command,
        "stop_command": stop_command,
        "url": url,
        "env": env,
        "inherit": _inherited([*command, *stop_command]),
        "api_key": _api_key(command, env, model, name),
        "ready_path": _ready_path(model["checkEndpoint"]),
        "on_demand": True,
        "idle_timeout": (root["globalTTL"].number() if ttl is None or ttl < 0 else ttl) or None,
        "start_timeout": None if start_timeout is None else max(start_timeout, _LEAST_START_SECONDS),
        "stop_timeout": model["unloadTimeout"].number() or root["unloadTimeout"].number() or None,
        "slots": model["concurrencyLimit"].count(least=0) or None,
        "context": model["capabilities"]["context"].count(least=0) or None,
        "unlisted": model["unlisted"].flag() or None,
    }
    if options["slots"]:
        model["concurrencyLimit"].change("A call over the limit waits in the queue, and does not get a 429.")
    return stated(options | timeouts(model["timeouts"]))


def timeouts(section: Setting) -> Table:
    return {"connect_timeout": section["connect"].seconds(), "first_byte_timeout": section["responseHeader"].seconds()}


def base_url(setting: Setting, label: str, result: Result) -> str | None:
    """llama-swap adds the whole of a request's path to `proxy`."""
    if (url := setting.text()) is None:
        return None
    url = result.secrets.hide_within(url.strip(), label, setting.path).rstrip("/")
    return url if re.fullmatch(r"\w+://[^/]+", url) else urls.with_path(url, "/v1")


def _skip(model: Setting, reason: str) -> Table | None:
    model.lose(reason)
    return None


def _url(proxy: Setting, name: str, result: Result) -> str | None:
    url = base_url(proxy, name, result)
    return None if url in (f"http://127.0.0.1:{PORT}", f"http://localhost:{PORT}") else url


def _env(section: Setting, label: str, result: Result) -> dict[str, str]:
    env = {}
    for entry in section.entries:
        name, equals, value = (entry.text() or "").partition("=")
        if name and equals and not has_variable(name):
            env[name] = result.secrets.hide_within(value, label, entry.path, name)
        else:
            entry.lose("It should be NAME=value.")
    return env


def _inherited(words: list[str]) -> list[str]:
    """llama-swap passes on its whole environment. This is the part that the command shows a need for."""
    text = " ".join(words)
    names = re.findall(rf"\$\{{?({NAME})", text) + re.findall(rf"(?:^| )(?:-e|--env) ({NAME})(?= |$)", text)
    if re.search(r"\b(docker|podman)\b", text):
        names += ["DOCKER_*", "CONTAINER_*"]
    if re.search(r"(^| )(-hf\w*|--hf-repo\S*) |\b(vllm|sglang|mlx_lm)\b", text):
        names.append("HF_TOKEN")
    return list(dict.fromkeys(names))


def _api_key(command: list[str], env: dict[str, str], model: Setting, name: str) -> str | None:
    """llama-swap passes the client's key on to the server. llmgate never does, so it needs the server's own."""
    text = " ".join(command)
    found = re.search(r"(?:--api-key[ =]|(?:LLAMA|VLLM)_API_KEY=)['\"]?((?:\0[^\0]*\0)+)", text)
    key = found[1] if found else next((env[name] for name in _KEY_VARIABLES if env.get(name)), None)
    if key is None and "--api-key" in text:
        key = variable("_".join(["LLMGATE", *re.findall(r"[A-Z0-9]+", name.upper()), "SERVER_KEY"]))
    if key:
        model.change("The gateway sends the server's own key. Clients need only a key of the `auth` plugin.")
    return key


def _ready_path(setting: Setting) -> str | None:
    path = (setting.text() or "/health").strip()
    if path == "none":
        setting.change("Calls wait until the server answers any request.")
        return ""
    if not re.fullmatch(r"[\0!-~]+", path):
        setting.lose("It is not a URL's path.")
        return None
    return None if path == "/health" else "/" + path.removeprefix("/")
