"""Keeps the values of labels few, and keeps clients from choosing them."""

from collections import defaultdict

from llmgate import Gateway
from llmgate.builtin.metrics.families import OTHER

_LONGEST = 200


class LabelValues:
    def __init__(self, most: int) -> None:
        self._most = most
        self._known: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.models: dict[str, str] = {}
        """The label for each of the pool's names that a call has used."""

    def of(self, label: str, value: str) -> str:
        if value not in (known := self._known[label]):
            if len(known) >= self._most:
                return OTHER
            known[value] = writable(value)
        return known[value]

    def of_model(self, model: str, gateway: Gateway) -> str:
        """A name that no backend has may be anything that a client made up."""
        if model not in self.models:
            if not any(backend.serves(model) for backend in gateway.pool):
                return OTHER
            self.models[model] = self.of("model", gateway.pool.names(model)[0])  # Ollama's `x` is `x:latest`.
        return self.models[model]


def writable(value: str) -> str:
    """Half a surrogate pair has no UTF-8, and would fail every scrape."""
    return value[:_LONGEST].encode(errors="replace").decode()
