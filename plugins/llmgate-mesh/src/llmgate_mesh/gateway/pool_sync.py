"""Keeps the pool in step with the backends that a plugin has found."""

import logging
from collections.abc import Sequence

from llmgate import Backend, ConfigError, Pool

logger = logging.getLogger("llmgate")


class PoolSync:
    """One backend that cannot join, as when its name is taken, must not keep the others out."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin
        self._refused: dict[str, ConfigError] = {}

    def __call__(self, pool: Pool, backends: Sequence[Backend]) -> None:
        by_name, before = {backend.name: backend for backend in backends}, pool.owned(self._plugin)
        logged, self._refused = self._refused, {}
        try:
            pool.sync(self._plugin, by_name.values())
        except ConfigError:
            for name, backend in by_name.items():
                try:
                    pool.check(backend, self._plugin)
                except ConfigError as error:
                    self._refused[name] = error
            pool.sync(self._plugin, [backend for name, backend in by_name.items() if name not in self._refused])
        for name in self._refused.keys() - logged.keys():
            logger.error("Backend %r cannot join: %s", name, self._refused[name])
        for backend in pool.owned(self._plugin):
            if backend not in before:
                logger.info("Backend %r has joined.", backend.name)
