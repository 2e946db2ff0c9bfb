"""All of a gateway's replicas. It outlives a reload, and so do the servers that did not change."""

import asyncio
import logging
from collections.abc import Sequence
from time import monotonic

from llmgate import Backend, ConfigError, Gateway, State
from llmgate_launch.replica import Replica
from llmgate_launch.shared_state import POLL_SECONDS, SharedState
from llmgate_launch.spec import Spec
from llmgate_launch.supervisor import Supervisor

logger = logging.getLogger("llmgate.launch")

_TOUCH_SECONDS = 3600
_RETRY_SECONDS = 1


class ReplicaManager:
    def __init__(self, gateway: Gateway) -> None:
        self.replicas: dict[Backend, Replica] = {}
        self._gateway = gateway
        self._shared = SharedState(gateway.source.resolve() if gateway.source else gateway.directory)
        self._specs: dict[int, Sequence[Spec]] = {}
        """By the id of each plugin. During a reload there are more plugins here than in the gateway's chain."""
        self._chain: object = None
        self._replica_tasks: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()

    async def add(self, plugin: object, specs: Sequence[Spec]) -> None:
        async with self._lock:
            for spec in specs:
                spec.invocation(self._gateway.directory, port=0)
                self._gateway.pool.check(spec.backend("not-running"))
                if (other := self._gateway.pool.get(spec.name)) and other not in self.replicas:
                    raise ConfigError(f"a backend is already named {spec.name!r}. Give the server another `name`.")
            if not self._specs:
                await self._shared.join()
                self._maintenance = asyncio.create_task(self._maintain())
            self._specs[id(plugin)], self._chain = specs, None

    async def remove(self, plugin: object) -> None:
        async with self._lock:
            del self._specs[id(plugin)]
            if self._specs:
                return
            self._gateway.pool.sync(self, [])
            for task in (tasks := [self._maintenance, *self._replica_tasks]):
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
            self.replicas.clear()
            self._shared.leave()

    def sync(self) -> None:
        """Matches the replicas to the gateway's chain, so that a reload changes nothing until it has succeeded."""
        if self._chain is self._gateway.plugins:
            return
        self._chain, pool = self._gateway.plugins, self._gateway.pool
        listed = (self._specs.get(id(plugin.instance), ()) for plugin in self._gateway.plugins)
        wanted = {spec.identity: spec for specs in listed for spec in specs}
        ours = [self.replicas[backend] for backend in pool.owned(self)]
        kept = [replica for replica in ours if replica.identity in wanted]
        for replica in kept:
            replica.update(wanted.pop(replica.identity))
        added = [Replica(spec, self._gateway, self._shared) for spec in wanted.values()]
        # Once the gateway runs, it is too late to refuse the reload.
        pool.sync(self, [replica.backend for replica in kept + added], State.COLD, strict=not self._gateway.running)
        for replica in [replica for replica in added if replica.backend in pool]:
            self.replicas[replica.backend] = replica
            self._replica_tasks.add(task := asyncio.create_task(self._manage(replica)))
            task.add_done_callback(self._replica_tasks.discard)

    async def _maintain(self) -> None:
        def changed(backend: Backend) -> None:
            if backend in self.replicas:
                self.replicas[backend].refresh()

        unwatch, touched_at = self._gateway.pool.watch(changed), monotonic()
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                self.sync()
                if self._shared.lost:
                    await self._recreate_shared_state()
                elif monotonic() - touched_at > _TOUCH_SECONDS:
                    touched_at = monotonic()
                    self._shared.touch()
        finally:
            unwatch()

    async def _recreate_shared_state(self) -> None:
        logger.error("%s was removed. Making it anew, and restarting the servers.", self._shared.folder)
        try:
            await self._shared.join()
        except (ConfigError, OSError) as error:
            logger.error("It could not be made: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _manage(self, replica: Replica) -> None:
        try:
            while not replica.finished:
                try:
                    await self._follow(replica)
                except Exception:  # Such as a full disk, or no more file descriptors. It may pass.
                    logger.exception("Server %r could not be managed.", replica.name)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self.replicas[replica.backend]

    async def _follow(self, replica: Replica) -> None:
        """Polls the replica's status, and supervises it whenever no other worker does."""
        owner, generation = self._shared.lock(f"{replica.identity}.owner"), self._shared.generation
        supervising: asyncio.Task[None] | None = None
        try:
            while not replica.finished and generation == self._shared.generation:
                if supervising is None and owner.take():
                    supervising = asyncio.create_task(Supervisor(replica).run())
                elif supervising is not None and supervising.done():
                    return supervising.result()
                replica.poll()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            replica.release_locks()
            try:
                if supervising is not None:
                    await _cancel_and_wait(supervising)
            finally:
                owner.release()


async def _cancel_and_wait(task: asyncio.Task[None]) -> None:
    """Cancels the task once, and waits for its server to stop even if the gateway is stopped meanwhile."""
    if not task.cancelling():
        task.cancel()
    try:
        await asyncio.wait([task])
    finally:
        await asyncio.wait([task])
