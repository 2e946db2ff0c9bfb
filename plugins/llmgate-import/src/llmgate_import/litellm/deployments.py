"""Reads the entries of `model_list`."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from urllib.parse import unquote

from llmgate_import import urls
from llmgate_import.litellm import providers
from llmgate_import.litellm.connection import connection
from llmgate_import.result import Result, Table, may_change, stated
from llmgate_import.setting import Setting
from llmgate_import.variables import has_variable

_OPENAI_FIELDS = {
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "stop", "seed", "presence_penalty", "user"),
    *("frequency_penalty", "logit_bias", "logprobs", "top_logprobs", "response_format", "tools", "tool_choice"),
    *("parallel_tool_calls", "reasoning_effort", "verbosity", "service_tier", "store", "modalities", "audio"),
    *("web_search_options", "dimensions", "encoding_format", "voice", "size", "quality", "stream", "n"),
    "stream_options",
}
_OTHER_FIELDS = {
    *("top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", "repeat_last_n", "chat_template_kwargs"),
    *("thinking", "think", "reasoning", "include_reasoning", "enable_thinking", "num_ctx", "num_predict"),
    *("keep_alive", "provider", "transforms", "input_type", "truncate", "min_tokens", "max_output_tokens"),
}
_PER_MILLION = {
    "input_cost_per_token": "input",
    "cache_read_input_token_cost": "cached_input",
    "output_cost_per_token": "output",
    "input_cost_per_character": "character",
}
_ONLY_ON_OLLAMAS_ROUTES = (
    *(
        "num_ctx",
        "num_predict",
        "keep_alive",
        "think",
        "top_k",
        "min_p",
        "typical_p",
        "repeat_penalty",
        "repeat_last_n",
    ),
)
_OLLAMAS_ROUTES = (
    "Ollama reads it only on its own routes, and llmgate sends other clients' calls to the routes that they used. "
    "Set it in a Modelfile or in Ollama's environment. For `think`, use `reasoning_effort`."
)
_BASE_URL = (
    "LiteLLM also reads OPENAI_BASE_URL and ANTHROPIC_BASE_URL from its environment. If you set either there, set "
    "OPENAI_API_BASE or ANTHROPIC_API_BASE for llmgate. Otherwise those models' calls go to the public APIs."
)
_NO_PROVIDER = (
    "llmgate has no backend for this provider, or the name has no provider's prefix. "
    "If it has an OpenAI-compatible URL, add that as a backend."
)


@dataclass(eq=False)
class Deployment:
    entry: Setting
    params: Setting
    name: str
    """What clients ask for. A wildcard ends with `*`."""
    provider: str
    model: str
    """The provider's name for it."""
    options: Table
    rule: Table
    price: Table

    @property
    def is_wildcard(self) -> bool:
        return self.name.endswith("*")

    def named(self, name: str) -> "Deployment":
        """What a wildcard gives for one name."""
        model = self.model.replace("*", name.removeprefix(self.name[:-1]))
        return replace(self, name=name, model=model, options=dict(self.options))


def deployments(file: Setting, result: Result) -> list[Deployment]:
    found = [_deployment(entry, file, result) for entry in file["model_list"].entries]
    return [deployment for deployment in found if deployment]


def _deployment(entry: Setting, file: Setting, result: Result) -> Deployment | None:
    params, info = _params(entry, file), entry["model_info"]
    name, full = entry["model_name"].text() or "", params["model"].text() or ""
    prefix, model = providers.split(full, params["custom_llm_provider"].text())
    if reason := _why_not(name, prefix, model, entry):
        entry.lose(reason)
        return None
    assert prefix is not None
    if prefix in ("openai", "azure") and (plain := re.sub(r"^(responses|o_series|gpt5_series)/", "", model)) != model:
        model = plain
        params["model"].change("The part of the name that picks an API is dropped. The client's route picks it.")
    base = (params["api_base"] or params["base_url"]).text() or ""
    if prefix == "azure" and "*" not in model and (named := re.search(r"/openai/deployments/([^/?]+)", base)):
        model = unquote(named[1])  # LiteLLM calls this deployment, whatever `model` says.
    if prefix in ("openai", "anthropic") and not base and _BASE_URL not in result.notes:
        result.notes.append(_BASE_URL)
    if prefix in ("ollama", "ollama_chat"):
        for field in _ONLY_ON_OLLAMAS_ROUTES:
            params[field].change(_OLLAMAS_ROUTES)
    options = connection(prefix, model, params, name, result.secrets, file["environment_variables"].fields)
    if reason := urls.problem(options["url"]):
        entry.lose(reason)
        return None
    options |= _limits(entry, params, file["router_settings"])
    if info["mode"].written in ("chat", "completion", "embedding", "rerank", "image_generation", "moderation"):
        info["mode"].accept()  # It only picks LiteLLM's health check.
    return Deployment(entry, params, name, prefix, model, options, _rule(params, name, result), _price(params, info))


def _params(entry: Setting, file: Setting) -> Setting:
    """With the router's defaults and the named credential filled in."""
    own = entry["litellm_params"]
    fields = dict(file["router_settings"]["default_litellm_params"].fields)
    wanted = own["litellm_credential_name"]
    for credential in file["credential_list"].entries:
        if wanted and credential["credential_name"].written == wanted.written:
            wanted.accept()
            credential["credential_name"].accept()
            fields |= credential["credential_values"].fields
    return Setting(own.path, fields=fields | {key: value for key, value in own.fields.items() if value})


def _why_not(name: str, prefix: str | None, model: str, entry: Setting) -> str:
    credential = entry["litellm_params"]["litellm_credential_name"]
    if not name or not model:
        return "An entry needs a `model_name`, and a `model` in its `litellm_params`."
    if has_variable(name):
        return "A model's name cannot be a variable in llmgate."
    if prefix is None and model.startswith("\0"):
        return "Its `model` is a variable, so its provider is not known. Set `custom_llm_provider`, and import again."
    if prefix is None:
        return _NO_PROVIDER
    if credential and not credential.was_read:
        return "Its credential is not in `credential_list`. Write its URL and key in the entry, and import again."
    if entry["model_info"]["blocked"].flag():
        return "The entry is blocked, so it is left out."
    if "*" in name[:-1] + model[:-1] or name.endswith("*") != model.endswith("*"):
        return "llmgate needs the * at the end of both names. List each name in the `prefix` plugin's `aliases`."
    return ""


def _limits(entry: Setting, params: Setting, router: Setting) -> Table:
    rpm, tpm, info = params["rpm"] or entry["rpm"], params["tpm"] or entry["tpm"], entry["model_info"]
    for rate in (rpm, tpm):
        rate.change("llmgate always holds a backend to this rate. A call over it goes elsewhere, or waits.")
    params["stream_timeout"].change("It limits a gap within an answer. `first_byte_timeout` limits the first wait.")
    limits = {
        "slots": (params["max_parallel_requests"] or router["default_max_parallel_requests"]).count(),
        "calls_per_minute": rpm.count(),
        "tokens_per_minute": tpm.count(),
        "context": (info["max_input_tokens"] or params["max_input_tokens"]).count(),
        "first_byte_timeout": (params["timeout"] or params["request_timeout"]).seconds(),
        "silence_timeout": params["stream_timeout"].seconds(),
    }
    return stated(limits)


def _rule(params: Setting, label: str, result: Result) -> Table:
    """As in LiteLLM, the client's value wins, unless `extra_body` has one of OpenAI's own fields."""
    known = {key: value for key, value in params.fields.items() if key in _OPENAI_FIELDS | _OTHER_FIELDS}
    defaults = result.request_fields(known, label)
    extra = result.request_fields(params["extra_body"].fields, label)
    drop = [name for entry in params["additional_drop_params"].entries if (name := field_to_drop(entry))]
    defaults |= {key: value for key, value in extra.items() if key not in _OPENAI_FIELDS}
    overrides = {key: value for key, value in extra.items() if key in _OPENAI_FIELDS}
    defaults = {key: value for key, value in defaults.items() if key not in drop}
    drop_params(params["drop_params"])
    return stated({"defaults": defaults, "overrides": overrides, "drop": drop})


def field_to_drop(entry: Setting) -> str | None:
    if (name := entry.text()) and re.search(r"[.\[]", name):
        entry.lose("llmgate drops only a request's top-level fields.")
        return None
    return name if name and may_change(name, entry) else None


def drop_params(setting: Setting) -> None:
    if setting.flag():
        setting.change(
            "llmgate has no table of what each provider takes. A translated call is sent again without a sampling "
            "setting that is refused. For other calls, name such fields in `drop`, in the `params` plugin."
        )


def _price(params: Setting, info: Setting) -> Table:
    def amount(key: str, scale: int) -> Decimal | None:
        setting = params[key] or info[key]
        if info[key].written == setting.written:
            info[key].accept()
        if (number := setting.decimal()) is None:
            return None
        if (rounded := round(exact := number.scaleb(scale), 9)) != exact:
            setting.change("The ledger keeps nine decimal places, so the price is rounded.")
        return rounded

    price = {ours: amount(theirs, 6) for theirs, ours in _PER_MILLION.items()}
    # In other modes these keys price an image in the prompt, and the time that a call takes.
    if info["mode"].written == "image_generation":
        price["image"] = amount("output_cost_per_image", 0) or amount("input_cost_per_image", 0)
    elif info["mode"].written == "audio_transcription":
        price["second"] = amount("input_cost_per_second", 0)
    if info["mode"].written in ("audio_transcription", "audio_speech"):
        info["mode"].accept()
    price = stated(price)
    if price and price.keys() <= {"input", "cached_input", "output"} and not price.keys() >= {"input", "output"}:
        for key in _PER_MILLION:
            (params[key] or info[key]).change("The entry lacks an input or an output price, so that one is 0.")
        return {"input": 0, "output": 0} | price
    return price
