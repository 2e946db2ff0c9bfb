"""What each kind of simulated server says about itself, and how it spells an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llmgate.testing.anthropic.service import error_envelope

if TYPE_CHECKING:
    from llmgate.testing.batching import BatchingEngine
    from llmgate.testing.server import SimulatedServer

_OWNERS = {"llama.cpp": "llamacpp", "ollama": "library"}


def describe(server: SimulatedServer, path: str, query: str) -> dict[str, Any] | None:
    """The answer to a GET, or None where this kind has no such route."""
    kind, loaded = server.kind, server.engine.loaded
    if path == "/v1/models":
        return {"object": "list", "data": [_model(server, name) for name in server.models]}
    if path == "/health" and kind in ("llama.cpp", "vllm", "sglang"):
        return {"status": "ok"}
    if path == "/props" and kind == "llama.cpp":
        if server.max_models and "model=" not in query:
            return {"role": "router", "max_instances": server.max_models}
        return {"total_slots": server.slots, "default_generation_settings": {"n_ctx": server.context}}
    if path == "/v1/loads" and kind == "sglang" and server.ranks:
        return {"loads": [_sglang_load(*rank) for rank in enumerate(server.ranks)]} if server.metrics else None
    if path == "/v1/loads" and kind == "sglang":
        return {"loads": [{"num_running_reqs": server.active, "max_running_requests": server.slots}]}
    if kind == "ollama":
        tags = [{"name": name, "model": name, "size": 1000, "digest": "0" * 64} for name in server.models]
        loaded_facts = {"context_length": server.context, "expires_at": "2100-01-01T00:00:00Z"}
        running = [tag | loaded_facts for tag in tags if tag["name"] in loaded]
        answers: dict[str, dict[str, Any]] = {
            "/api/version": {"version": "0.12.0"},
            "/api/tags": {"models": tags},
            "/api/ps": {"models": running},
        }
        return answers.get(path)
    return None


def vllm_metrics(ranks: Sequence[BatchingEngine], model: str) -> str:
    lines = []
    for number, rank in enumerate(ranks):
        stats, size = rank.stats, rank.hardware.kv_tokens
        values = {
            "num_requests_running": stats.running,
            "num_requests_waiting": stats.waiting,
            "kv_cache_usage_perc": stats.used_tokens / size,
            "prefix_cache_queries_total": stats.asked_tokens,
            "prefix_cache_hits_total": stats.asked_tokens - stats.computed_tokens,
        }
        lines += [f'vllm:{name}{{engine="{number}",model_name="{model}"}} {float(v)}' for name, v in values.items()]
        settings = f'block_size="16",enable_prefix_caching="True",engine="{number}",kv_cache_size_tokens="{size}"'
        lines.append(f'vllm:cache_config_info{{{settings},num_gpu_blocks="{size // 16 * len(ranks)}"}} 1.0')
    return "\n".join([*lines, ""])


def _sglang_load(number: int, rank: BatchingEngine) -> dict[str, int]:
    return {
        "dp_rank": number,
        "num_running_reqs": rank.stats.running,
        "num_waiting_reqs": rank.stats.waiting,
        "num_used_tokens": rank.stats.used_tokens,
        "max_total_num_tokens": rank.hardware.kv_tokens,
        "max_running_requests": rank.hardware.sequences,
        "total_prefill_uncached_tokens": rank.stats.computed_tokens,
    }


def _model(server: SimulatedServer, name: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": name, "object": "model", "owned_by": _OWNERS.get(server.kind, server.kind)}
    if server.kind in ("vllm", "sglang"):
        entry["max_model_len"] = server.context
    if server.kind == "llama.cpp" and server.max_models:
        entry["status"] = {"value": "loaded" if name in server.engine.loaded else "unloaded"}
    return entry


def error_body(kind: str, status: int, message: str, code: str | None = None) -> dict[str, Any]:
    if kind == "anthropic":
        return error_envelope(status, message)
    error_type = "invalid_request_error" if status < 500 else "server_error"
    usual = None if kind in ("ollama", "openai") else status
    error = {"message": message, "type": error_type, "code": code or usual}
    return {"object": "error", **error} if kind == "sglang" else {"error": error}


def overflow_message(kind: str, tokens: int, context: int) -> str:
    if kind == "anthropic":
        return f"prompt is too long: {tokens} tokens > {context} maximum"
    if kind == "vllm":
        return f"This model's maximum context length is {context} tokens. Your prompt contains {tokens} input tokens."
    return f"the request ({tokens} tokens) exceeds the available context size"
