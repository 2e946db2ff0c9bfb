import msgspec
from msgspec import Struct

from llmgate.backends.kinds.base import (
    COMMON_PATHS,
    IMAGE_PATHS,
    LOST_IN_MESSAGES,
    LOST_IN_RESPONSES,
    TRANSCRIPTION_PATHS,
    ServerKind,
    template_switch,
)
from llmgate.backends.load import Load
from llmgate.backends.probe import Probe, entries, least
from llmgate.protocol.jsontext import Json

_LOADS = "/v1/loads?include=core"


class _Rank(Struct):
    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_used_tokens: int = 0
    max_total_num_tokens: int = 0
    total_prefill_uncached_tokens: int | None = None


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
    loses = {
        "/v1/messages": LOST_IN_MESSAGES,
        "/v1/responses": LOST_IN_RESPONSES | {"namespace_tools", "deferred_tools"},
    }
    renamed_fields = {"repeat_penalty": "repetition_penalty"}
    writes_errors_in_dialect = False
    overflow_wordings = (r"input length \(\d+ tokens\) exceeds the maximum allowed length",)
    refuses_cap_past_context = True
    batches = True
    rank_header = "x-data-parallel-rank"
    salt_field = "cache_salt"

    async def ping(self, probe: Probe) -> None:
        """Recent versions have a route that says when it is paused."""
        if await probe.optional("/ready") is None:
            await super().ping(probe)

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        ranks = entries(await probe.get(_LOADS), "loads")
        return {
            # Asked for by its own name, an adapter is ignored and the base weights answer.
            "models": {e["id"]: f"{e['parent']}:{e['id']}" if e.get("parent") else e["id"] for e in models},
            "context": least(entry.get("max_model_len") for entry in models),
            "slots": sum(least([rank.get("max_running_requests")]) or 0 for rank in ranks) or None,
        }

    async def load(self, probe: Probe) -> list[Load]:
        ranks = msgspec.convert(entries(await probe.optional(_LOADS) or {}, "loads"), list[_Rank])
        ranks.sort(key=lambda rank: rank.dp_rank)
        if len(ranks) > 1 and ranks[-1].dp_rank != len(ranks) - 1:
            return []  # A rank has yet to report.
        return [
            Load(
                running=rank.num_running_reqs,
                waiting=rank.num_waiting_reqs,
                kv_tokens=rank.max_total_num_tokens or None,
                kv_used=rank.num_used_tokens / max(rank.max_total_num_tokens, 1),
                computed=rank.total_prefill_uncached_tokens,
            )
            for rank in ranks
        ]

    async def count_tokens(self, probe: Probe, request: Json) -> int | None:
        return least([(await probe.get("/tokenize", request)).get("count")])

    def reasoning_fields(self, effort: str) -> Json:
        return template_switch(effort) | ({} if effort == "none" else super().reasoning_fields(effort))

    def allowed_priority(self, asked: object, most: int) -> object:
        """The highest goes first, and a call with none goes last, so that any number is a rise."""
        return min(asked, most) if type(asked) is int and most > 0 else None
