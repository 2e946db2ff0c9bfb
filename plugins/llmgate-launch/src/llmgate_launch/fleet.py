"""All of a gateway's replicas. It outlives a reload, and so do the servers that did not change."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from time import monotonic

from llmgate import Backend, ConfigError, Gateway, State
from llmgate_launch.board import TICK, Board
from llmgate_launch.recipe import Recipe
from llmgate_launch.replica import Replica
from llmgate_launch.supervisor import Supervisor

logger = logging.getLogger("llmgate.launch")

_FRESHEN_SECONDS = 3600
_TROUBLE_SECONDS = 1


class Fleet:
    def __init__(self, gateway: Gateway) -> None:
        self.replicas: dict[Backend, Replica] = {}
        self._gateway = gateway
        self._board = Board(gateway.source.resolve() if gateway.source else gateway.directory)
        self._recipes: dict[int, Sequence[Recipe]] = {}
        """By the id of each plugin. During a reload there are more plugins here than in the gateway's chain."""
        self._chain: object = None
        self._tending: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()

    async def join(self, plugin: object, recipes: Sequence[Recipe]) -> None:
        async with self._turn:
            for recipe in recipes:
                recipe.invocation(self._gateway.directory, port=0)
                if (other := self._gateway.pool.get(recipe.name)) and other not in self.replicas:
                    raise ConfigError(f"a backend is already named {recipe.name!r}. Give the server another `name`.")
            if not self._recipes:
                await self._board.join()
                self._keeping = asyncio.create_task(self._keep())
            self._recipes[id(plugin)], self._chain = recipes, None

    async def leave(self, plugin: object) -> None:
        async with self._turn:
            del self._recipes[id(plugin)]
            if self._recipes:
                return
            for backend in self.replicas:
                if backend in self._gateway.pool:
                    self._gateway.pool.remove(backend)
            for task in (tasks := [self._keeping, *self._tending]):
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
            self.replicas.clear()
            self._board.leave()

    def settle(self) -> None:
        """Follows the gateway's chain, so that a reload changes nothing until it has succeeded."""
        if self._chain is self._gateway.plugins:
            return
        self._chain, pool = self._gateway.plugins, self._gateway.pool
        listed = (self._recipes.get(id(plugin.instance), ()) for plugin in self._gateway.plugins)
        wanted = {recipe.identity: recipe for recipes in listed for recipe in recipes}
        for backend, replica in self.replicas.items():
            if backend in pool and replica.identity in wanted:
                replica.revise(wanted.pop(replica.identity))
            elif backend in pool:
                pool.remove(backend)
        for recipe in wanted.values():
            if self._gateway.running and pool.get(recipe.name):  # The reload is past refusing.
                logger.error("Server %r is left out, since another backend has its name.", recipe.name)
                continue
            replica = Replica(recipe, self._gateway, self._board)
            self.replicas[pool.add(replica.backend, State.COLD)] = replica
            self._tending.add(task := asyncio.create_task(self._tend(replica)))
            task.add_done_callback(self._tending.discard)

    async def _keep(self) -> None:
        def changed(backend: Backend) -> None:
            if backend in self.replicas:
                self.replicas[backend].refresh()

        unwatch, freshened = self._gateway.pool.watch(changed), monotonic()
        try:
            while True:
                await asyncio.sleep(TICK)
                self.settle()
                if self._board.lost:
                    await self._replace_the_board()
                elif monotonic() - freshened > _FRESHEN_SECONDS:
                    freshened = monotonic()
                    self._board.keep_fresh()
        finally:
            unwatch()

    async def _replace_the_board(self) -> None:
        logger.error("%s was removed. Making it anew, and restarting the servers.", self._board.folder)
        try:
            await self._board.join()
        except (ConfigError, OSError) as error:
            logger.error("It could not be made: %s", error)
            await asyncio.sleep(_TROUBLE_SECONDS)

    async def _tend(self, replica: Replica) -> None:
        try:
            while not replica.finished:
                try:
                    await self._follow(replica)
                except Exception:  # Such as a full disk, or no more file descriptors. It may pass.
                    logger.exception("Server %r could not be looked after.", replica.name)
                    await asyncio.sleep(_TROUBLE_SECONDS)
        finally:
            del self.replicas[replica.backend]

    async def _follow(self, replica: Replica) -> None:
        """Keeps up with the replica's status, and supervises it whenever no other worker does."""
        owner, generation = self._board.lock(f"{replica.identity}.owner"), self._board.generation
        supervising: asyncio.Task[None] | None = None
        try:
            while not replica.finished and generation == self._board.generation:
                if supervising is None and owner.take():
                    supervising = asyncio.create_task(Supervisor(replica).run())
                elif supervising is not None and supervising.done():
                    return supervising.result()
                replica.tick()
                await asyncio.sleep(TICK)
        finally:
            replica.let_go()
            try:
                if supervising is not None:
                    await _end(supervising)
            finally:
                owner.release()


async def _end(task: asyncio.Task[None]) -> None:
    """Cancels it once, and waits for its server to stop even if the gateway is stopped meanwhile."""
    if not task.cancelling():
        task.cancel()
    try:
        await asyncio.wait([task])
    finally:
        await asyncio.wait([task])
