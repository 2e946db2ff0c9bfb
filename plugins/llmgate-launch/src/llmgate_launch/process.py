"""One run of a server, as its worker sees it: through the warden."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from llmgate import printable
from llmgate_launch import environment
from llmgate_launch.recipe import Recipe

logger = logging.getLogger("llmgate.launch.output")

_WARDEN = Path(__file__).with_name("warden.py")
_KEPT_LINES = 30
_KEPT_COLUMNS = 500


class Process:
    def __init__(self, recipe: Recipe) -> None:
        self.pid: int | None = None
        self.output: deque[str] = deque(maxlen=_KEPT_LINES)
        self.ended = ""
        """How it ended, once it has."""
        self._recipe = recipe
        self._secrets = recipe.secrets

    @contextlib.asynccontextmanager
    async def running(self, directory: Path, port: int, locks: Sequence[int]) -> AsyncIterator[None]:
        """Leaves none of its processes behind. The warden shares `locks`, so they last as long as any of those."""
        order = self._recipe.invocation(directory, port) | {"stop_timeout": self._recipe.server.stop_timeout}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        warden = await asyncio.create_subprocess_exec(
            sys.executable, "-P", _WARDEN, env=environment.inherited(), **pipes, **_apart(locks)
        )
        assert warden.stdin is not None
        listening = asyncio.create_task(self._listen(warden))
        try:
            warden.stdin.write(json.dumps(order).encode() + b"\n")
            yield
        finally:
            if not warden.stdin.is_closing():
                warden.stdin.write(b"stop\n")
                warden.stdin.close()
            await asyncio.wait([listening])
            if listening.cancelled():  # The event loop is closing, and has cancelled every task.
                await self._listen(warden)

    async def _listen(self, warden: asyncio.subprocess.Process) -> None:
        assert warden.stdout is not None
        ended = "lost its warden process"
        async for line in warden.stdout:
            kind, _, text = line.decode(errors="replace").rstrip().partition(" ")
            if kind == "pid":
                self.pid = int(text)
            elif kind == "ended":
                ended = text
            elif text:
                self.output.append(self._fit_to_show(text))
                logger.debug("%s: %s", self._recipe.name, self.output[-1])
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(warden.pid, signal.SIGKILL)  # Its group has members left only if it could not do its job.
        await warden.wait()
        self.ended = ended

    def _fit_to_show(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return printable(text.expandtabs()[:_KEPT_COLUMNS])


def _apart(locks: Sequence[int]) -> dict[str, Any]:
    """Out of reach of the terminal's Ctrl-C, which must not stop a server while the gateway drains."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True, "pass_fds": locks}
