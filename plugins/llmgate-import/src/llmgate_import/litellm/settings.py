"""Converts a whole LiteLLM file."""

from pathlib import Path

from llmgate_import.litellm import routing, services
from llmgate_import.litellm.backends import Models, add_backends
from llmgate_import.litellm.deployments import deployments, drop_params, field_to_drop
from llmgate_import.litellm.files import sections
from llmgate_import.result import Result, stated
from llmgate_import.setting import Setting
from llmgate_import.variables import variable

SECTIONS = {"model_list", "litellm_settings", "router_settings", "general_settings", "credential_list", "include"}
HINTS = {
    r"guardrails?": "llmgate has no guardrails, so these checks do not run. A plugin of yours can refuse calls.",
    r"allowed_ips|allowed_routes|admin_only_routes": "llmgate does not enforce this. Use a firewall or a proxy.",
    r"custom_auth|.*jwt_?auth|.*oauth2.*|.*sso.*": "Use the `oidc` plugin, or a plugin's `authenticate` hook.",
    r"team_id|team_public_model_name": "Any caller may use this model. Limit each team with `models` in `[teams]`.",
    r".*callbacks?|callback_settings|alerting.*|alert_.*": "Use /metrics, the `log` plugin or a plugin of your own.",
    r"cache.*|.*caching.*": "llmgate has no cache of answers.",
    r"content_policy_fallbacks": "llmgate gives a refusal of a call's content to the client, and tries no other model.",
    r"cooldown_time|allowed_fails.*|disable_cooldowns|.*retry_policy": (
        "llmgate decides by the kind of failure when to retry, and how long to avoid a backend."
    ),
    r".*health_check.*": "llmgate probes backends without generating. See the `health` plugin's `interval`.",
    r"enable_pre_call_checks": "llmgate sends the call, and moves it to a larger context if the backend refuses it.",
    r".*budget.*": "Set a `monthly_budget` for callers or teams in the `ledger` plugin.",
    r".*_key_generate_params|default_.*_(params|settings)|.*[rt]pm_limit|global_max_parallel_requests": (
        "Set limits for callers or teams in the `limits` plugin."
    ),
    r".*cost.*|base_model": "The ledger has no such price. See its `prices`.",
    r"store_model_in_db": "Models that LiteLLM stored are not in its file. Add them as backends.",
    r"database_.*|.*spend_logs?.*|proxy_batch_write_at": "It tunes LiteLLM's database, which llmgate does not use.",
    r"ui_.*": "llmgate's status page takes a viewer's or an admin's key.",
    r"set_verbose|debug|.*_logs|.*logging|telemetry": "llmgate logs one line for each call, with no prompt.",
    r"max_tokens|max_output_tokens": "It only describes the model. To cap answers, use the `params` plugin.",
    r"supports_.*|supported_.*|description|id|mode|credential_info": "llmgate keeps no such description.",
    r"tags|enable_tag_filtering": "Route by backends' `tags`, with the `prefix` plugin.",
    r"azure_ad_token.*|tenant_id|client_id|client_secret": "llmgate signs in to Azure only with an API key.",
    r"mcp_.*|vector_store.*|search_tools|.*assistant_settings|files_settings|finetune_settings": (
        "llmgate does not have this feature."
    ),
    r"pass_through_endpoints": "See the top-level `passthrough` option.",
    r"forward_.*headers.*": "Name the headers in the top-level `forward_headers` option.",
    r"ssl_verify": "llmgate always checks certificates. For a private authority, set a backend's `ca_file`.",
    r"allowed_openai_params|modify_params": "llmgate passes a request's fields on as they are.",
    r"merge_reasoning_content_in_choices": "llmgate keeps reasoning in a field of its own.",
}


def convert(path: Path, result: Result) -> None:
    file = sections(path, result)
    router, settings, general = file["router_settings"], file["litellm_settings"], file["general_settings"]
    models = Models(deployments(file, result))
    routing.add_aliases(models, router, settings)
    routing.add_fallbacks(models, router, settings, result)
    routing.add_retries(models, router, settings, result)
    add_backends(models, result)
    routing.add_strategy(router, result)
    services.add_keys(general, file["environment_variables"], result)
    services.add_redis(router, settings, result)
    _add_limits(router, settings, general, result)
    drop_params(settings["drop_params"])
    drop = [name for entry in settings["additional_drop_params"].entries if (name := field_to_drop(entry))]
    result.put("params", "models", "*", "drop", value=drop)
    result.put("log", "format", value="json" if settings["json_logs"].flag() else None)
    _note_variables(file["environment_variables"], result)
    if not result.backends:
        result.notes.append("No model was carried. Add backends before you serve this file.")
    elif "ledger" in result.plugins:
        result.notes.append("The ledger has only this file's prices, and not those that are built into LiteLLM.")


def _add_limits(router: Setting, settings: Setting, general: Setting, result: Result) -> None:
    whole = routing.preferred(router["timeout"], settings["request_timeout"])
    router["stream_timeout"].change("It limits a gap within an answer. `first_byte` limits the first wait.")
    result.top["timeouts"] = stated({"first_byte": whole.seconds(), "silence": router["stream_timeout"].seconds()})
    for key, ours in (("max_request_size_mb", "body_bytes"), ("max_response_size_mb", "reply_bytes")):
        if megabytes := general[key].number(least=1):
            result.top.setdefault("limits", {})[ours] = int(megabytes * 2**20)
    result.put("limits", "calls_at_once", value=general["max_parallel_requests"].count())


def _note_variables(defined: Setting, result: Result) -> None:
    """Their values are not copied, since any of them may be a secret."""
    used = repr(result.config())
    for name, setting in defined.fields.items():
        if any(repr(start)[1:-1] in used for start in (variable(name), f"\0{name}:-")):
            setting.accept()
            result.secrets.origins[name] = setting.path
        else:
            setting.lose("llmgate.toml sets no variables, and nothing that was carried reads this one.")
