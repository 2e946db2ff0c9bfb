"""llama.cpp's own /completion and /infill."""

from typing import Any

from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.dialects.operation import Operation


class LlamaMeter(Meter):
    class Shape(Meter.Shape):
        stop: Any = False

    marks_its_end = True

    def _read(self, seen: Shape) -> None:
        # With several choices each has its own `stop`, so only the connection can end the stream.
        self.finished = seen.stop is True
        self.deltas += not self.finished


class LlamaCpp(Dialect):
    name = "llama.cpp"
    default_operation = Operation(
        messages=("input_extra",),
        text=("input_prefix", "prompt"),
        max_tokens=("n_predict", "max_tokens"),
        choices=("n_cmpl", "n"),
    )
    meter = LlamaMeter
