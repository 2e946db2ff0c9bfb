"""Keeps the pool in step with the backends that a plugin has found."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from llmgate import Backend, ConfigError, Pool

logger = logging.getLogger("llmgate")


class PoolSync:
    """One backend that cannot join, as when its name is taken, must not keep the others out."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin
        self._refused: dict[str, ConfigError] = {}
        self._joining: set[str] = set()
        """Wanted, and not in the pool yet. In a reload, they join only once it has succeeded."""

    def __call__(self, pool: Pool, backends: Sequence[Backend]) -> None:
        wanted = {backend.name: backend for backend in backends}
        self._joining |= wanted.keys() - {backend.name for backend in pool}
        self._joining &= wanted.keys()
        logged, self._refused = self._refused, {}
        try:
            pool.sync(self._plugin, wanted.values())
        except ConfigError:
            pool.sync(self._plugin, self._usable(pool, wanted.values()))
        for name in self._refused.keys() - logged.keys():
            logger.error("Backend %r cannot join: %s", name, self._refused[name])
        for backend in pool.owned(self._plugin):
            if backend.name in self._joining:
                self._joining.remove(backend.name)
                logger.info("Backend %r has joined.", backend.name)

    def _usable(self, pool: Pool, backends: Iterable[Backend]) -> Iterator[Backend]:
        ours = {backend.name: backend for backend in pool.owned(self._plugin)}
        for backend in backends:
            try:
                pool.check(backend, self._plugin)
            except ConfigError as error:
                if backend.name in ours:  # It still works, with the certificates that it has already read.
                    yield ours[backend.name]
                else:
                    self._refused[backend.name] = error
            else:
                yield backend
