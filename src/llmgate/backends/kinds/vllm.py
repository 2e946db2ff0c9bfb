from llmgate.backends.kinds.base import (
    COMMON_PATHS,
    IMAGE_PATHS,
    LOST_IN_MESSAGES,
    LOST_IN_RESPONSES,
    TRANSCRIPTION_PATHS,
    ServerKind,
    template_switch,
)
from llmgate.backends.kinds.vllm_metrics import read_loads
from llmgate.backends.load import Load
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
    # It may move a late system message to the top, which spoils its cache.
    loses = {"/v1/messages": LOST_IN_MESSAGES | {"late_system", "prefill"}, "/v1/responses": LOST_IN_RESPONSES}
    renamed_fields = {"repeat_penalty": "repetition_penalty"}
    reasoning_field = "reasoning"
    refuses_unused_stream_options = True
    writes_errors_in_dialect = False
    refuses_cap_past_context = True
    continuation_fields = {"continue_final_message": True, "add_generation_prompt": False}
    batches = True
    rank_header = "x-data-parallel-rank"
    salt_field = "cache_salt"
    overflow_wordings = ("(exceeds?|longer than|larger than) the .{0,30}maximum model length",)

    async def ping(self, probe: Probe) -> None:
        """Asleep or paused, it stays healthy and holds every call. Only one that can be has these routes."""
        await super().ping(probe)
        for state in ("sleeping", "paused"):
            if (await probe.optional(f"/is_{state}") or {}).get(f"is_{state}") is True:
                raise BackendError(Failure.BUSY, f"it is {state}")

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        return {"context": least(entry.get("max_model_len") for entry in models)}

    async def load(self, probe: Probe) -> list[Load]:
        return read_loads(await probe.page("/metrics") or b"")

    async def count_tokens(self, probe: Probe, request: Json) -> int | None:
        return least([(await probe.get("/tokenize", request)).get("count")])

    def reasoning_fields(self, effort: str) -> Json:
        return template_switch(effort) | ({} if effort == "none" else super().reasoning_fields(effort))

    def allowed_priority(self, asked: object, most: int) -> object:
        """The lowest goes first, and a call with none has 0."""
        return max(asked, min(-most, 0)) if type(asked) is int else None
