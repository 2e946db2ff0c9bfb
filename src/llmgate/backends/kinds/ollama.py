import re

from llmgate.backends.kinds.base import (
    AGENTS_TOOLS,
    COMMON_PATHS,
    IMAGE_PATHS,
    LOST_IN_MESSAGES,
    LOST_IN_RESPONSES,
    ServerKind,
)
from llmgate.backends.probe import Probe, entries, least
from llmgate.protocol.jsontext import Json

_WEIGHTS = re.compile(r"^(?:FROM|ADAPTER) .*$", re.MULTILINE)
# Models of the same weights share one loaded copy, unless they differ in one of these.
_LOADING_OPTIONS = re.compile(r"^(num_(?:ctx|batch|gpu|thread)|main_gpu|use_mmap)\s+(\S+)", re.MULTILINE)
_MOST_SHOWN_AT_ONCE = 8


class Ollama(ServerKind):
    name = "ollama"
    programs = ("ollama",)
    ping_path = "/api/version"
    on_demand = True
    paths = (
        *(*COMMON_PATHS, *IMAGE_PATHS, "/v1/audio/transcriptions"),
        *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings"),
    )
    ignored_fields = ("n", "max_completion_tokens")
    unsupported_fields = {"/v1/responses": ("previous_response_id", "conversation")}
    loses = {
        "/v1/messages": LOST_IN_MESSAGES | {"late_system", "output_format", "tool_choice"},
        "/v1/responses": LOST_IN_RESPONSES
        | AGENTS_TOOLS
        | {"developer_role", "plain_reasoning", "tool_choice", "stored"},
    }
    reasoning_field = "reasoning"
    ignored_tool_choices = ("none", "required", "function")
    streams_tool_calls_well = False  # Older versions give every call the index 0.
    writes_unique_ids = False  # A response has one of a million numbers.
    writes_errors_in_dialect = False
    marks_cut_responses = False
    cuts_long_prompts = True
    overflow_wordings = ("input length exceeds (the |maximum )?context length",)

    async def detect(self, probe: Probe) -> bool:
        version = await probe.get("/api/version")
        return "version" in version and "llmgate" not in version

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        installed, running = (
            entries(await probe.get("/api/tags"), "models"),
            entries(await probe.get("/api/ps"), "models"),
        )
        remote = frozenset(str(entry.get("name")) for entry in installed if entry.get("remote_host"))
        shown = await _shown(probe, [entry for entry in installed if entry.get("name") not in remote])
        first_with: dict[object, str] = {}
        loaded_as = {name: first_with.setdefault(shown[name][0], name) for name in sorted(shown) if shown[name][0]}
        loaded = {loaded_as.get(name := str(entry.get("name")), name): entry for entry in running}
        contexts = {name: size for name, size in probe.backend.model_contexts.items() if name in shown}
        for name, (_, stated) in shown.items():
            if size := least([loaded.get(loaded_as.get(name, name), {}).get("context_length")]) or stated:
                contexts[name] = size
        return {
            "aliases": {e["id"].removesuffix(":latest"): e["id"] for e in models if e["id"].endswith(":latest")},
            # How many fit depends on their sizes, so count on no more than it has been seen to hold.
            "max_models": max(len(loaded), probe.backend.max_models or 1),
            "loaded": frozenset(loaded),
            "loaded_as": {name: first for name, first in loaded_as.items() if name != first},
            "remote_models": remote,
            "model_contexts": contexts,
            "context": least(entry.get("context_length") for entry in running) or probe.backend.context,
        }


async def _shown(probe: Probe, installed: list[Json]) -> dict[str, tuple[object, int | None]]:
    """For each model, what decides whether it shares a loaded copy, and the context that its Modelfile states."""
    keys = {str(entry.get("name")): (str(entry.get("name")), str(entry.get("digest"))) for entry in installed}
    known = probe.backend.probe_cache = {k: v for k, v in probe.backend.probe_cache.items() if k in keys.values()}
    for name in [name for name, key in keys.items() if key not in known][:_MOST_SHOWN_AT_ONCE]:
        about = await probe.get("/api/show", {"model": name})
        weights = tuple(_WEIGHTS.findall(str(about.get("modelfile"))))
        options = dict(_LOADING_OPTIONS.findall(str(about.get("parameters"))))
        context = int(options["num_ctx"]) if options.get("num_ctx", "").isdecimal() else None
        known[keys[name]] = weights and (weights, frozenset(options.items())), context
    return {name: known[key] for name, key in keys.items() if key in known}
