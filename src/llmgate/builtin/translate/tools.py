"""The tools of one request, under the flat names that a chat backend is offered."""

import hashlib
import re
from typing import Literal

from msgspec import Struct

from llmgate.protocol import Json, loads

_UNUSABLE = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64
CUSTOM_FIELD = "input"
"""A custom tool takes free text, so it is offered as a function with this one argument."""


class Tool(Struct, frozen=True):
    """As the client knows it."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"


class Tools:
    def __init__(self) -> None:
        self.offered: dict[str, Json] = {}
        self._deferred: dict[str, Json] = {}
        self._names: dict[tuple[str | None, str], str] = {}
        self._tools: dict[str, Tool] = {}

    def add(self, tool: Tool, description: str | None, schema: Json | None, *, strict: bool, deferred: bool) -> str:
        self._tools[name := self.flat_name(tool.name, tool.namespace)] = tool
        function: Json = {"name": name, "description": description or ""}
        function["parameters"] = schema or {"type": "object", "properties": {}}
        definition = {"type": "function", "function": function | {"strict": True} if strict else function}
        (self._deferred if deferred and name not in self.offered else self.offered)[name] = definition
        return name

    def load(self, name: str) -> None:
        """Offers a deferred tool, after all the others."""
        if name in self._deferred:
            self.offered.setdefault(name, self._deferred.pop(name))

    def load_all(self) -> None:
        for name in list(self._deferred):
            self.load(name)

    def flat_name(self, name: str, namespace: str | None = None) -> str:
        if (flat := self._names.get(key := (namespace or None, name))) is None:
            flat = f"{namespace.rstrip('_')}__{name}" if namespace else name
            if len(flat) > _LONGEST_NAME or _UNUSABLE.search(flat) or flat in self._tools:
                digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:8]
                flat = f"{_UNUSABLE.sub('_', flat)[9 - _LONGEST_NAME :]}_{digest}"
            self._names[key], self._tools[flat] = flat, Tool(name, namespace or None)
        return flat

    def named(self, flat: str) -> Tool:
        """A prompt may speak of a tool without its namespace, and a model then calls it so."""
        if flat in self._tools:
            return self._tools[flat]
        alike = [tool for tool in self._tools.values() if flat in (tool.name, f"{tool.namespace}.{tool.name}")]
        return alike[0] if len(alike) == 1 else Tool(flat)


def parsed_arguments(text: str) -> Json | None:
    """None unless they are a whole JSON object."""
    try:
        value = loads(text.encode(errors="replace"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def invalid_arguments(text: object) -> Json:
    """Stands for those of an earlier call that was cut or garbled. Servers would refuse every later turn otherwise."""
    return {"invalid_arguments": text}
