from __future__ import annotations

from collections.abc import Collection

from llmgate import Backend


class Residency:
    """Which models a server that loads on demand holds, and when loading another is safe."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reported: frozenset[str] | None = None
        self._began: dict[str, float] = {}
        self._ended: dict[str, float] = {}
        """Has a key for each model that is loaded."""

    @property
    def loaded(self) -> frozenset[str]:
        return frozenset(self._ended)

    def must_swap(self, model: str, busy: Collection[str]) -> bool:
        if self._backend.loaded is not self._reported:
            self._reported = self._backend.loaded
            self._ended = {name: self._ended.get(name, 0.0) for name in (*self._reported, *busy)}
            self._make_room(0, busy)  # The report may be older than our last swap.
        return model not in self._ended and len(self._ended) >= self._most

    def may_swap(self, busy: Collection[str]) -> bool:
        """llama.cpp unloads the least recently used model, busy or not.

        That one is surely idle if some idle model's last call ended before every busy model's latest began.
        """
        idle = [ended for name, ended in self._ended.items() if name not in busy]
        return bool(idle) and all(min(idle) <= self._began[name] for name in busy)

    def begin(self, model: str, now: float, busy: Collection[str]) -> None:
        if self.must_swap(model, busy):
            self._make_room(1, busy)
        self._began[model] = now
        self._ended.setdefault(model, now)

    def end(self, model: str, now: float) -> None:
        self._ended[model] = now

    @property
    def _most(self) -> int:
        return self._backend.max_models or 1

    def _make_room(self, wanted: int, busy: Collection[str]) -> None:
        idle = sorted((name for name in self._ended if name not in busy), key=self._ended.__getitem__)
        for name in idle[: max(len(self._ended) + wanted - self._most, 0)]:
            del self._ended[name]
