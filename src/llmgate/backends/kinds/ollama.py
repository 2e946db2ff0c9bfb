from llmgate.backends.kinds.base import COMMON_PATHS, IMAGE_PATHS, ServerKind
from llmgate.backends.probe import Probe, entries, least
from llmgate.protocol.jsontext import Json


class Ollama(ServerKind):
    name = "ollama"
    programs = ("ollama",)
    ping_path = "/api/version"
    on_demand = True
    paths = (*COMMON_PATHS, *IMAGE_PATHS, "/api/chat", "/api/generate", "/api/embed", "/api/embeddings")
    ignored_fields = ("n", "max_completion_tokens")

    async def detect(self, probe: Probe) -> bool:
        version = await probe.get("/api/version")
        return "version" in version and "llmgate" not in version

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        running = entries(await probe.get("/api/ps"), "models")
        loaded = frozenset(str(entry.get("name")) for entry in running)
        return {
            "aliases": {e["id"].removesuffix(":latest"): e["id"] for e in models if e["id"].endswith(":latest")},
            # How many fit depends on their sizes, so count on no more than it has been seen to hold.
            "max_models": max(len(loaded), probe.backend.max_models or 1),
            "loaded": loaded,
            "context": least(entry.get("context_length") for entry in running) or probe.backend.context,
        }
