"""Keeps the pool in step with the backends that a plugin has found."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmgate import Backend, ConfigError, Gateway

logger = logging.getLogger("llmgate")


@dataclass
class _Wish:
    backends: dict[str, Backend] = field(default_factory=dict)
    was_in_chain: bool = False


class Roster:
    """One for each gateway, since in a reload a plugin and its successor run side by side and want the same names."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._wishes: dict[object, _Wish] = {}
        self._added: dict[str, Backend] = {}
        self._refused: set[str] = set()

    @classmethod
    def of(cls, gateway: Gateway) -> Roster:
        roster: Roster = gateway.stores.kept.setdefault("mesh.roster", cls(gateway))
        return roster

    def want(self, plugin: object, backends: Iterable[Backend]) -> None:
        """Those that are no longer wanted are drained: they get no new calls, and keep the ones that they have."""
        self._wishes.setdefault(plugin, _Wish()).backends = {backend.name: backend for backend in backends}
        self._apply()

    def withdraw(self, plugin: object) -> None:
        self._wishes.pop(plugin, None)
        self._apply()

    def _wanted(self) -> dict[str, Backend]:
        """The newest plugin has the last word, and one that a reload has replaced has none."""
        chain = [plugin.instance for plugin in self._gateway.plugins]
        wanted: dict[str, Backend] = {}
        for plugin, wish in self._wishes.items():
            wish.was_in_chain |= plugin in chain
            if plugin in chain or not wish.was_in_chain:
                wanted |= wish.backends
        return wanted

    def _apply(self) -> None:
        pool, wanted, refused = self._gateway.pool, self._wanted(), set()
        for name, fresh in wanted.items():
            # One that returns while it still has calls is the same `Backend`, so that no slot counts twice.
            backend = self._added.get(name, fresh)
            try:
                if backend not in pool:
                    self._added[name] = pool.add(backend)
                    logger.info("Backend %r has joined.", name)
                if backend.options != fresh.options:
                    pool.reconfigure(backend, fresh)
            except ConfigError as error:
                refused.add(name)
                if name not in self._refused:
                    logger.error("Backend %r cannot join: %s", name, error)
        self._refused = refused
        for name in self._added.keys() - wanted.keys():
            if self._added[name] in pool:
                pool.remove(self._added[name])
            if not self._added[name].in_flight:
                del self._added[name]
