from llmgate.backends.kinds.base import COMMON_PATHS, IMAGE_PATHS, TRANSCRIPTION_PATHS, ServerKind
from llmgate.backends.probe import Probe, least
from llmgate.errors import BackendError, Failure
from llmgate.protocol.jsontext import Json


class Vllm(ServerKind):
    name = "vllm"
    owned_by = ("vllm",)
    programs = ("vllm",)
    ping_path = "/health"
    paths = (
        *(*COMMON_PATHS, *TRANSCRIPTION_PATHS, *IMAGE_PATHS),
        *("/v1/audio/speech", "/v1/rerank", "/v2/rerank", "/v1/score", "/invocations"),
    )
    refuses_cap_past_context = True
    continuation_fields = {"continue_final_message": True, "add_generation_prompt": False}
    overflow_wordings = ("(exceeds?|longer than|larger than) the .{0,30}maximum model length",)

    async def ping(self, probe: Probe) -> None:
        """Asleep or paused, it stays healthy and holds every call. Only one that can be has these routes."""
        await super().ping(probe)
        for state in ("sleeping", "paused"):
            if (await probe.optional(f"/is_{state}") or {}).get(f"is_{state}") is True:
                raise BackendError(Failure.BUSY, f"it is {state}")

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        return {"context": least(entry.get("max_model_len") for entry in models)}
