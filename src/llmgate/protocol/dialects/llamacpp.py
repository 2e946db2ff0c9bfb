"""llama.cpp's own /completion and /infill."""

from typing import Any

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.editors import LlamaEditor
from llmgate.protocol.dialects.meter import Meter
from llmgate.protocol.dialects.operation import CHOICES, Operation
from llmgate.protocol.jsontext import Json

_COMPLETION = Operation(
    messages=("input_extra",),
    text=("input_prefix", "prompt"),
    prompt_lists=("prompt",),
    max_tokens=("n_predict", "max_tokens", "max_completion_tokens"),
    choices=CHOICES,
)
_METERED = ("index", "stop", "timings")


class LlamaMeter(Meter):
    class Shape(Meter.Shape):
        index: int = 0
        stop: Any = False

    marks_its_end = True

    _stopped: set[int] = set()

    def _read(self, seen: Shape) -> None:
        # With several choices each has its own `stop`, so only the connection can end the stream.
        self._latest = seen.index
        self._begun.add(seen.index)
        if seen.stop is True:
            self._stopped.add(seen.index)
        else:
            self.deltas += 1
        self.finished = len(self._stopped) == len(self._begun)


class LlamaCpp(Dialect):
    name = "llama.cpp"
    operations = dict.fromkeys(("/completion", "/infill"), _COMPLETION)
    default_operation = _COMPLETION
    meter = LlamaMeter
    editor = LlamaEditor

    def asking_for_usage(self, body: Body, *, silent_stream: bool) -> Json | None:
        """`response_fields` leaves all others out of a plain answer, and out of a stream's last event."""
        listed = body.get("response_fields")
        if not listed or not isinstance(listed, list) or all(name in listed for name in _METERED):
            return None
        return {"response_fields": [*listed, *(name for name in _METERED if name not in listed)]}

    def without_usage(self, data: bytes, body: Body) -> bytes | None:
        if b'"timings"' not in data:
            return data
        added, answers = [name for name in _METERED if name not in body.get("response_fields")], jsontext.loads(data)
        for answer in answers if isinstance(answers, list) else [answers]:
            for name in added if isinstance(answer, dict) and answer.get("stop") else ():
                answer.pop(name, None)
        return jsontext.encode(answers)
