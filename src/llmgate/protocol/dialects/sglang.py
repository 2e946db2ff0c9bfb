"""SGLang's own /generate."""

from typing import Any

from llmgate.protocol.dialects.base import Dialect, Place
from llmgate.protocol.dialects.meter import ABORTED, Meter
from llmgate.protocol.dialects.operation import Operation

_GENERATE = Operation(
    text=("text", "input_ids"),
    prompt_lists=("text", "input_ids"),
    max_tokens=("max_new_tokens",),
    choices=("n",),
    nested_in="sampling_params",
)
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class SglangMeter(Meter):
    class Shape(Meter.Shape):
        index: int | None = None
        meta_info: dict[str, Any] | None = None

    def _read(self, seen: Shape) -> None:
        """Each event has its answer's counts so far."""
        about = seen.meta_info or {}
        if isinstance(reason := about.get("finish_reason"), dict) and reason.get("type") == "abort":
            self.error = {"message": reason.get("message") or ABORTED, "code": reason.get("status_code")}
        self._latest = self._latest if seen.index is None else seen.index
        self._read_usage(about | {"prompt_tokens_details": about})
        self._count_apart()


class Sglang(Dialect):
    name = "sglang"
    operations = {"/generate": _GENERATE}
    default_operation = _GENERATE
    meter = SglangMeter

    def _place_of(self, name: str) -> Place:
        return ("sampling_params", name) if name in _SAMPLING else (name, None)
