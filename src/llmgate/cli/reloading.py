"""Reloads a served gateway on SIGHUP, or when its file changes."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from pathlib import Path

from llmgate import ConfigError, Gateway, fan_out

logger = logging.getLogger("llmgate")
_QUIET_SECONDS = 0.3


@contextlib.asynccontextmanager
async def reloading(gateway: Gateway, *, watch: bool) -> AsyncIterator[None]:
    asked = asyncio.Event()
    async with fan_out() as tasks:
        tasks.start_soon(_reload_when, asked, gateway)
        if watch and gateway.source is not None:
            tasks.start_soon(_watch, gateway.source, _contents(gateway.source), asked)
        if hasattr(signal, "SIGHUP"):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
        yield


async def _reload_when(asked: asyncio.Event, gateway: Gateway) -> None:
    while await asked.wait():
        asked.clear()
        try:
            await gateway.reload()
        except ConfigError as error:
            logger.error("%s The old configuration stays.", error)
        except Exception:
            logger.exception("The reload failed. The old configuration stays.")
        else:
            logger.info("Reloaded %s.", gateway.source)


async def _watch(path: Path, loaded: bytes, asked: asyncio.Event) -> None:
    from watchfiles import awatch

    # Its folder, since editors replace the file. Each timeout is a look too, for file systems that report nothing.
    folders = {path.parent, path.resolve().parent}
    try:
        async for _ in awatch(*folders, watch_filter=None, recursive=False, rust_timeout=2000, yield_on_timeout=True):
            if (found := _contents(path)) and found != loaded:
                # Only once it has stopped changing: half of a file that is being saved may lack its `auth`.
                await asyncio.sleep(_QUIET_SECONDS)
                if _contents(path) == found:
                    loaded = found
                    asked.set()
    except (OSError, RuntimeError) as error:  # As when the system has no watches left. Calls must go on.
        logger.error("%s cannot be watched, so only SIGHUP reloads it: %s", path, error)


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
