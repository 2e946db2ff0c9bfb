from __future__ import annotations

from collections.abc import Sequence

from llmgate.backend import Backend
from llmgate.errors import ConfigError
from llmgate.pool import Pool


class Roster:
    """The backends that came from the configuration, as against those that plugins added."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._ours: list[Backend] = []
        self._leaving: list[Backend] = []

    def check(self, wanted: Sequence[Backend]) -> None:
        """Raises whatever `apply` would, before anything has changed."""
        spare = self._spare(wanted)
        others = {backend.name for backend in self._pool if backend not in spare}
        for index, backend in enumerate(wanted):
            try:
                if backend.name in others:
                    raise ConfigError(f"a backend named {backend.name!r} was added while running.")
                self._pool.check(backend)
            except ConfigError as error:
                raise ConfigError(f"backends[{index}]: {error}") from None

    def apply(self, wanted: Sequence[Backend]) -> None:
        """A server that stays keeps its `Backend`, even under a new name, so that none of its slots counts twice."""
        self.check(wanted)
        spare = self._spare(wanted)
        kept: dict[Backend, Backend] = {}
        for same_name_only in (True, False):
            for new in wanted:
                twins = (
                    old for old in spare if _same_server(old, new) and (old.name == new.name or not same_name_only)
                )
                if new not in kept and (old := next(twins, None)):
                    kept[new] = old
                    spare.remove(old)
        for backend in filter(self._pool.__contains__, spare):
            self._pool.remove(backend)
        self._leaving = spare
        for new, old in kept.items():
            if old not in self._pool:
                old.adopt(new)
            elif (old.name, old.options) != (new.name, new.options):
                self._pool.reconfigure(old, new)
        self._ours = [kept.get(backend, backend) for backend in wanted]
        for backend in self._ours:
            if backend not in self._pool:
                self._pool.add(backend)

    def _spare(self, wanted: Sequence[Backend]) -> list[Backend]:
        """Ours, those that have left but still hold calls, and any added while running that the file now lists."""
        ours = [backend for backend in (*self._ours, *self._leaving) if backend in self._pool or backend.in_flight]
        added = [
            b for b in self._pool if b not in ours and b.options["url"] and isinstance(b.options["transport"], str)
        ]
        return ours + [old for old in added if any(_same_server(old, new) for new in wanted)]


def _same_server(old: Backend, new: Backend) -> bool:
    return str(old.address) == str(new.address) and all(
        old.options[key] == new.options[key] for key in ("socket", "app")
    )
