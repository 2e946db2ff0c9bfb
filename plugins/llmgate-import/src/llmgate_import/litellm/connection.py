"""Where a deployment is, and how to be let in."""

import re
from collections.abc import Collection
from urllib.parse import quote

from llmgate_import import urls
from llmgate_import.litellm.providers import PROVIDERS
from llmgate_import.result import Table, stated
from llmgate_import.secrets import Secrets
from llmgate_import.setting import Setting
from llmgate_import.variables import has_variable, is_variable, variable

# Any other header may be a key.
_PLAIN_HEADER = re.compile(r"(?i)accept|content-type|user-agent|(http-)?referer|x-title|.*-(version|beta)")
_ADDS_V1 = (
    "llmgate adds /v1 to a URL that has no path, and LiteLLM does not. If the server has no /v1, end the URL with `/.`."
)


def connection(
    prefix: str, model: str, params: Setting, label: str, secrets: Secrets, defined: Collection[str]
) -> Table:
    """A backend's options. `defined` has the variables that the file itself sets."""
    provider, base, key = PROVIDERS[prefix], params["api_base"] or params["base_url"], params["api_key"]
    url_variable = (
        f"{provider.stem}_BASE_URL" if f"{provider.stem}_BASE_URL" in defined else f"{provider.stem}_API_BASE"
    )
    if url := base.text():
        url = secrets.hide_within(url.strip(), label, base.path)
    elif provider.url is None or url_variable in defined:
        url = variable(url_variable)
    else:  # The variable may name a private proxy, which must not be passed over.
        url = provider.url if has_variable(provider.url) else variable(url_variable, provider.url)
    if api_key := key.text():
        api_key = secrets.hide_key(api_key, f"{label} api key", key.path)
    else:
        optional = provider.self_hosted or (bool(base) and not provider.kind)
        api_key = variable(f"{provider.stem}_API_KEY", "" if optional else None)

    query = None
    if prefix == "azure":
        url, query = _azure(url, model, params)
    elif prefix == "anthropic" and base and not is_variable(url):
        url = urls.with_path(re.sub(r"(/v1(/messages)?)?/*$", "", url), "/v1")
    elif prefix == "cloudflare":
        url = re.sub(r"/ai/run/?$", "/ai/v1", url)
    elif prefix == "gemini" and base:
        url = re.sub(r"/v1beta/?$", "/v1beta/openai", url)
        base.change("llmgate calls Gemini's OpenAI-compatible API, at /v1beta/openai. A proxy must pass that path on.")
    elif not provider.kind and re.fullmatch(r"\w+://[^/]+/?", url):
        (base or params["model"]).change(_ADDS_V1)
    headers = _headers(params, label, secrets)
    return stated({"url": url, "kind": provider.kind, "api_key": api_key, "headers": headers, "query": query})


def _azure(url: str, model: str, params: Setting) -> tuple[str, Table | None]:
    """A dated version of the API has the deployment in its path. The v1 API has neither."""
    version = params["api_version"].text()
    if version in (None, "v1", "preview", "latest") or "/openai/v1" in url:
        if version not in (None, "v1", "preview", "latest"):
            params["api_version"].change("llmgate calls Azure's v1 API for this entry, and that takes no version.")
        return re.sub(r"/openai(/deployments/.*|/?)$", "", url), None
    if "*" in model or has_variable(model):
        params["api_version"].change("llmgate calls Azure's v1 API for this entry, and that takes no version.")
        return url, None
    if has_variable(version):
        params["api_version"].change(
            "The variable must hold a dated version. For Azure's v1 API, remove it and import again."
        )
    if "/openai/deployments/" not in url:
        if is_variable(url):
            params["api_base"].change("A path is added to this variable, so its value should not end with a slash.")
        url = urls.with_path(re.sub(r"/openai/?$", "", url), f"/openai/deployments/{quote(model, safe='')}")
    return url, {"api-version": version}


def _headers(params: Setting, label: str, secrets: Secrets) -> Table:
    headers = {"OpenAI-Organization": params["organization"].text()}
    for name, setting in (*params["headers"].fields.items(), *params["extra_headers"].fields.items()):
        value = (setting.text() or "").strip()
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or re.search(r"[\r\n]", value):
            setting.lose("It is not a valid header.")
        elif _PLAIN_HEADER.fullmatch(name):
            headers[name] = secrets.hide_within(value, label, setting.path)
        else:
            headers[name] = secrets.hide(value, f"{label} {name}", setting.path)
    return stated(headers)
