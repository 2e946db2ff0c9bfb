"""Starts and stops plugins. Each one's lifespan has its own task, so that a reload can end just that one."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from llmgate.errors import ConfigError
from llmgate.hooks.chain import Step
from llmgate.hooks.loader import Plugin
from llmgate.lifespan.snapshot import Snapshot

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

logger = logging.getLogger("llmgate")


class PluginLifespans:
    def __init__(self) -> None:
        self._running: dict[Plugin, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def start(self, gateway: Gateway, snapshot: Snapshot) -> None:
        """Listed plugins go first, so that the defaults find their backends and stores in place."""
        steps = {step.plugin: step for step in snapshot.chain.steps["lifespan"]}
        fresh = [plugin for plugin in snapshot.plugins if plugin.name in steps and plugin not in self._running]
        try:
            for plugin in sorted(fresh, key=lambda plugin: plugin.default):
                ready, stop = asyncio.get_running_loop().create_future(), asyncio.Event()
                self._running[plugin] = detached(_run_lifespan(steps[plugin.name], gateway, ready, stop)), stop
                await ready
        except BaseException:
            await self.stop(fresh)
            raise

    async def stop(self, plugins: Iterable[Plugin] | None = None) -> None:
        """Listed plugins go first here too: their last calls still need the defaults."""
        leaving = [plugin for plugin in (self._running if plugins is None else plugins) if plugin in self._running]
        leaving.sort(key=lambda plugin: not plugin.default)
        for plugin in reversed(leaving):
            if plugin in self._running:
                task, stop = self._running.pop(plugin)
                stop.set()
                await asyncio.wait([task])


def detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that carries nothing of the request that happened to start it."""
    return asyncio.create_task(work, context=contextvars.Context())


async def _run_lifespan(step: Step, gateway: Gateway, ready: asyncio.Future[None], stop: asyncio.Event) -> None:
    try:
        async with step.run(gateway):
            if not ready.done():
                ready.set_result(None)
            await stop.wait()
    except Exception as error:
        if ready.done():
            logger.exception("Plugin %r failed in its lifespan.", step.plugin)
        else:
            cause = error if isinstance(error, ConfigError) else repr(error)
            failure = ConfigError(f"plugin {step.plugin!r} could not start: {cause}")
            failure.__cause__ = error
            ready.set_exception(failure)
    finally:
        ready.cancel()
