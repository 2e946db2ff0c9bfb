"""Starts a gateway, swaps its configuration while it serves, and stops it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from starlette.types import Receive, Send

from llmgate.backends.backend import Backend
from llmgate.backends.pool import check_kind
from llmgate.concurrency import BackgroundTasks
from llmgate.errors import ConfigError, GatewayError
from llmgate.hooks.loader import Plugin
from llmgate.lifespan.plugins import PluginLifespans, detached
from llmgate.lifespan.snapshot import Snapshot
from llmgate.lifespan.workers import sharing_slots
from llmgate.server.app import HttpApp
from llmgate.server.disconnect import DisconnectWatches
from llmgate.server.memory import Memory

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

logger = logging.getLogger("llmgate")
_CLEAN_UP_SECONDS = 5

Loader = Callable[[], tuple[Snapshot, Sequence[Backend]]]


class Runner:
    def __init__(self, gateway: Gateway, snapshot: Snapshot, backends: Sequence[Backend]) -> None:
        gateway.running = False
        self.drains = 0
        self.background = BackgroundTasks()
        self._gateway, self._pool = gateway, gateway.pool
        self._watches = DisconnectWatches()
        self._lifespans = PluginLifespans()
        self._retiring: set[Snapshot] = set()
        self._task: asyncio.Task[None] | None = None
        self._memory = Memory()
        self._use(snapshot)
        self._pool.sync(snapshot, backends)

    async def start(self) -> None:
        if self._task is None or self._task.done():
            self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._stopping, self._reloading = asyncio.Event(), asyncio.Lock()
            self._task = detached(self._run())
        await asyncio.shield(self._ready)

    async def reload(self, load: Loader) -> None:
        """Starts what is new, swaps, and stops the old once its calls have ended."""
        async with self._reloading:
            old, (new, backends) = self.snapshot, load()
            for backend in backends:
                check_kind(backend, new.kinds)
            starting = [plugin for plugin in new.plugins if plugin not in old.plugins]
            stopping = [plugin.instance for plugin in old.plugins if plugin not in new.plugins]
            try:
                self._pool.configure(old.settings.timeouts, old.kinds | new.kinds, old.translators)
                with self._pool.owners.replacing([old, *stopping], [new, *(plugin.instance for plugin in starting)]):
                    self._pool.sync(new, backends)
                    await self._lifespans.start(self._gateway, new)
            except BaseException:
                self._use(old)
                await self._stop(new, starting)
                raise
            self._use(new)
            self._retiring.add(old)
            self.background.spawn(self._retire(old), "Stopping the old configuration failed.")

    async def drain(self, timeout: float) -> None:
        self.drains += 1
        try:
            async with asyncio.timeout(timeout):
                while busy := [snapshot for snapshot in (self.snapshot, *self._retiring) if snapshot.calls.count]:
                    await busy[0].calls.idle()
        except TimeoutError:
            self._watches.cancel_all(shutting_down)
        finally:
            self.drains -= 1

    async def stop(self) -> None:
        if self._task is not None:
            self._stopping.set()
            await asyncio.wait([self._task])

    async def serve_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.start()
        except ConfigError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        try:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            await self.stop()
        await send({"type": "lifespan.shutdown.complete"})

    def _use(self, new: Snapshot) -> None:
        self.snapshot, gateway = new, self._gateway
        gateway.settings, gateway.limits, gateway.shares_state = new.settings, new.settings.limits, new.shares_state
        self.app = HttpApp(
            gateway, new.settings, new.router, new.chain, new.calls, self._watches, self.background, self._memory
        )
        self._pool.configure(new.settings.timeouts, new.kinds, new.translators)

    async def _retire(self, old: Snapshot) -> None:
        await old.calls.idle()
        self._retiring.discard(old)
        in_use = {plugin for snapshot in (self.snapshot, *self._retiring) for plugin in snapshot.plugins}
        await self._stop(old, [plugin for plugin in old.plugins if plugin not in in_use])

    async def _stop(self, snapshot: Snapshot, plugins: Sequence[Plugin]) -> None:
        await self._lifespans.stop(plugins)
        for owner in (snapshot, *(plugin.instance for plugin in plugins)):
            self._pool.owners.forget(owner)

    async def _run(self) -> None:
        """Lives as long as the gateway runs, so that even a loop that just closes leaves it ready to start again."""
        try:
            self._memory.parsing = asyncio.Lock()  # The last one may belong to another event loop.
            await self._lifespans.start(self._gateway, self.snapshot)
            with contextlib.nullcontext() if self.snapshot.shares_state else sharing_slots(self._pool):
                self._gateway.running = True
                self._ready.set_result(None)
                await self._stopping.wait()
        except ConfigError as error:
            bug = None if isinstance(error.__cause__, ConfigError) else error.__cause__
            logger.error("The gateway could not start: %s", error, exc_info=bug)
            self._ready.set_exception(error)
        finally:
            self._ready.cancel()
            await self.background.finish(_CLEAN_UP_SECONDS)
            await self._lifespans.stop()
            for plugin in self.snapshot.plugins:
                self._pool.owners.forget(plugin.instance)
            await self._pool.aclose()
            self._watches.close()
            self._gateway.running = False


def shutting_down() -> GatewayError:
    return GatewayError(503, "The gateway is shutting down.", code="shutting_down")
