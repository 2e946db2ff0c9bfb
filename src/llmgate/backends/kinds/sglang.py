from llmgate.backends.kinds.base import COMMON_PATHS, IMAGE_PATHS, TRANSCRIPTION_PATHS, ServerKind
from llmgate.backends.probe import Probe, entries, least
from llmgate.protocol.jsontext import Json


class Sglang(ServerKind):
    name = "sglang"
    owned_by = ("sglang",)
    programs = ("sglang",)
    ping_path = "/v1/models"  # Its /health generates a token.
    paths = (
        *(*COMMON_PATHS, *TRANSCRIPTION_PATHS, *IMAGE_PATHS),
        *("/v1/audio/speech", "/v1/rerank", "/v1/score", "/invocations", "/generate", "/api/chat", "/api/generate"),
    )
    unsupported_fields = {"/api/chat": ("tools",)}
    refuses_cap_past_context = True

    async def ping(self, probe: Probe) -> None:
        """Recent versions have a route that says when it is paused."""
        if await probe.optional("/ready") is None:
            await super().ping(probe)

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        ranks = entries(await probe.get("/v1/loads?include=core"), "loads")
        return {
            # Asked for by its own name, an adapter is ignored and the base weights answer.
            "models": {e["id"]: f"{e['parent']}:{e['id']}" if e.get("parent") else e["id"] for e in models},
            "context": least(entry.get("max_model_len") for entry in models),
            "slots": sum(least([rank.get("max_running_requests")]) or 0 for rank in ranks) or None,
        }
