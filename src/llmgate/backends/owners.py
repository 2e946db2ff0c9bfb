"""Which backends belong to the configuration and to each plugin, and the changes that `pool.sync` makes."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmgate.backends.backend import Backend, State
from llmgate.errors import ConfigError

if TYPE_CHECKING:
    from llmgate.backends.pool import Pool

logger = logging.getLogger("llmgate")


@dataclass(eq=False)
class _Owner:
    identity: object
    backends: list[Backend] = field(default_factory=list)
    """The backends that it has in the pool."""
    wanted: Sequence[Backend] = ()
    state: State = State.READY
    """The state in which its new backends join."""
    strict: bool = True
    refused: set[str] = field(default_factory=set)
    """The names that the last sync left out. Each has been logged."""
    replaced: bool = False
    """By a reload, or by the failure of the reload that brought it. Its syncs no longer count."""


class Owners:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._owners: dict[int, _Owner] = {}
        """By id, since a plugin need not be hashable."""
        self._starting: list[_Owner] = []
        self._stopping: list[_Owner] = []

    def owned(self, identity: object) -> list[Backend]:
        return [backend for backend in self._owner(identity).backends if backend in self._pool]

    def sync(self, identity: object, wanted: Sequence[Backend], state: State, strict: bool) -> None:
        owner = self._owner(identity)
        if not owner.replaced:
            owner.state, owner.strict = state, strict
            owner.wanted = self._checked(owner, wanted)
            if owner not in self._starting:
                self._apply([owner], self._reusable([owner]))

    def forget(self, identity: object) -> None:
        self.sync(identity, (), State.READY, True)
        del self._owners[id(identity)]

    @contextlib.contextmanager
    def replacing(self, stopping: Sequence[object], starting: Sequence[object]) -> Iterator[None]:
        """For a reload. The backends of `starting` replace those of `stopping` in one step, if the block succeeds.

        The first of `starting` is the configuration, which also takes over any server that it now lists.
        """
        self._stopping, self._starting = list(map(self._owner, stopping)), list(map(self._owner, starting))
        try:
            yield
            for owner in self._starting:
                owner.wanted = self._checked(owner, owner.wanted)
            for owner in self._stopping:
                owner.wanted, owner.replaced = (), True
            self._apply(self._starting, self._replaceable(self._starting[0].wanted))
        except BaseException:
            for owner in self._starting:
                owner.replaced = True
            raise
        finally:
            self._stopping, self._starting = [], []

    def _names_in_use(self, owner: _Owner, wanted: Sequence[Backend]) -> set[str]:
        """The names that others have, or will have after a reload."""
        if owner not in self._starting:
            return {backend.name for backend in self._pool if backend not in owner.backends}
        config = self._starting[0]
        replaceable = self._replaceable(wanted if owner is config else config.wanted)
        coming = [backend for other in self._starting if other is not owner for backend in other.wanted]
        return {backend.name for backend in (*self._pool, *coming) if backend in coming or backend not in replaceable}

    def _owner(self, identity: object) -> _Owner:
        return self._owners.setdefault(id(identity), _Owner(identity))

    def _checked(self, owner: _Owner, wanted: Sequence[Backend]) -> list[Backend]:
        names, present = self._names_in_use(owner, wanted), {backend.name: backend for backend in self._pool}
        usable, logged, owner.refused = [], owner.refused, set()
        for index, backend in enumerate(wanted):
            try:
                if backend.name in names:
                    raise ConfigError(f"there are two backends named {backend.name!r}.")
                if not (backend.name in present and present[backend.name].same_options(backend)):
                    self._pool.check(backend)
            except ConfigError as error:
                if owner.strict:
                    raise ConfigError(f"backends[{index}]: {error}") from None
                if backend.name not in logged:
                    logger.error("Backend %r cannot join: %s", backend.name, error)
                owner.refused.add(backend.name)
            else:
                usable.append(backend)
                names |= {backend.name} - {""}
        return usable

    def _reusable(self, owners: Sequence[_Owner]) -> list[Backend]:
        """The backends that these owners have, and any that have left the pool but still hold calls."""
        return [backend for owner in owners for backend in self.owned(owner.identity)] + self._pool.leaving

    def _replaceable(self, listed: Sequence[Backend]) -> list[Backend]:
        reusable = self._reusable(self._stopping)
        others = [b for b in self._pool if b not in reusable and isinstance(b.target.transport, str)]
        return reusable + [backend for backend in others if any(map(backend.same_server, listed))]

    def _apply(self, owners: Sequence[_Owner], reusable: list[Backend]) -> None:
        """A server that stays keeps its `Backend`, even under a new name, so that none of its slots counts twice."""
        pool, wanted = self._pool, [backend for owner in owners for backend in owner.wanted]
        kept = {backend: backend for backend in wanted if backend in reusable}
        reusable = [backend for backend in reusable if backend not in kept]
        for any_name in (False, True):
            for new in wanted:
                same = (old for old in reusable if (any_name or old.name == new.name) and old.same_server(new))
                if new not in kept and (old := next(same, None)):
                    kept[new], new.name = old, new.name or old.name
                    reusable.remove(old)
        for backend in filter(pool.__contains__, reusable):
            pool.remove(backend)
        for new, old in kept.items():
            if not old.same_options(new):
                pool.reconfigure(old, new)
        reused = set(kept.values())
        for other in self._owners.values():
            other.backends = [backend for backend in other.backends if backend in pool and backend not in reused]
        for owner in owners:
            owner.backends = [kept.get(backend, backend) for backend in owner.wanted]
            for backend in owner.backends:
                if backend not in pool:
                    pool.add(backend, owner.state)
                    logger.info("Backend %r has joined.", backend.name)
