"""Reads each rank's load from vLLM's /metrics."""

import math
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from llmgate.backends.load import Load

# The page has hundreds of lines, and is read several times a second.
_WANTED = re.compile(
    rb"^vllm:(?:num_requests_(?:running|waiting)|(?:kv|gpu)_cache_usage_perc|cache_config_info"
    rb"|prefix_cache_(?:queries|hits)_total)[{ ].*",
    re.MULTILINE,
)


def read_loads(page: bytes) -> list[Load]:
    """In the order of the ranks. Raises `ValueError` if the page is malformed."""
    ranks: dict[int, dict[str, float]] = defaultdict(dict)
    settings: dict[str, str] = {}
    for family in text_string_to_metric_families(b"\n".join(_WANTED.findall(page)).decode()):
        for sample in family.samples:
            if sample.name == "vllm:cache_config_info":
                settings = sample.labels
            elif 0 <= sample.value < math.inf:
                ranks[int(sample.labels.get("engine", 0))][sample.name.removeprefix("vllm:")] = sample.value
    if not ranks or not all("num_requests_running" in values for values in ranks.values()):
        return []
    # Older versions give only the blocks, summed over the ranks.
    blocks = _number(settings, "num_gpu_blocks") // len(ranks)
    kv_tokens = _number(settings, "kv_cache_size_tokens") or blocks * _number(settings, "block_size") or None
    caches = settings.get("enable_prefix_caching") != "False"
    return [_load(values, kv_tokens, caches) for _, values in sorted(ranks.items())]


def _load(values: dict[str, float], kv_tokens: int | None, caches: bool) -> Load:
    asked = values.get("prefix_cache_queries_total") if caches else None
    return Load(
        running=int(values["num_requests_running"]),
        waiting=int(values.get("num_requests_waiting", 0)),
        kv_tokens=kv_tokens,
        kv_used=values.get("kv_cache_usage_perc", values.get("gpu_cache_usage_perc", 0)),
        computed=None if asked is None else asked - values.get("prefix_cache_hits_total", 0),
        caches=caches,
    )


def _number(settings: dict[str, str], name: str) -> int:
    return int(text) if (text := settings.get(name, "")).isdecimal() else 0
