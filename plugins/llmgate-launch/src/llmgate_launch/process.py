"""One run of a server, as its worker sees it: through the watchdog."""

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
from llmgate_launch.spec import Spec

logger = logging.getLogger("llmgate.launch.output")

_WATCHDOG = Path(__file__).with_name("watchdog.py")
_NO_WATCHDOG = "lost its watchdog process"
_KEPT_LINES = 30
_KEPT_COLUMNS = 500


class Process:
    def __init__(self, spec: Spec) -> None:
        self.pid: int | None = None
        self.output: deque[str] = deque(maxlen=_KEPT_LINES)
        self.ended = ""
        """How it ended, once it has."""
        self._spec = spec
        self._secrets = spec.secrets

    @contextlib.asynccontextmanager
    async def running(self, directory: Path, port: int, locks: Sequence[int]) -> AsyncIterator[None]:
        """Ends all of the server's processes on exit. The watchdog holds `locks` until the last has ended."""
        request = self._spec.invocation(directory, port) | {"stop_timeout": self._spec.server.stop_timeout}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        watchdog = await asyncio.create_subprocess_exec(
            sys.executable, "-P", _WATCHDOG, env=environment.inherited(), **pipes, **_detach_options(locks)
        )
        assert watchdog.stdin is not None
        reading = asyncio.create_task(self._read_reports(watchdog))
        try:
            watchdog.stdin.write(json.dumps(request).encode() + b"\n")
            yield
        finally:
            if not watchdog.stdin.is_closing():
                watchdog.stdin.write(b"stop\n")
                watchdog.stdin.close()
            await asyncio.wait([reading])
            if reading.cancelled():  # The event loop is closing, and has cancelled every task.
                await self._read_reports(watchdog)
            if self.ended == _NO_WATCHDOG:
                await self._run_stop_command(request)

    async def _run_stop_command(self, request: dict[str, Any]) -> None:
        """In place of a watchdog that was killed. The server's process died with it, so there is no `{pid}`."""
        words = request["stop_args"]
        if words and not any("{pid}" in word for word in words):
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            options = quiet | {"env": request["env"], "cwd": request["cwd"], "timeout": request["stop_timeout"]}
            try:
                await asyncio.to_thread(lambda: subprocess.run(words, check=True, **options))
            except (OSError, subprocess.SubprocessError) as error:
                self._stop_failed(f"failed ({type(error).__name__})")  # Its message quotes the command.

    def _stop_failed(self, how: str) -> None:
        logging.getLogger("llmgate.launch").warning("The stop_command of server %r %s.", self._spec.name, how)

    async def _read_reports(self, watchdog: asyncio.subprocess.Process) -> None:
        assert watchdog.stdout is not None
        ended = _NO_WATCHDOG
        async for line in watchdog.stdout:
            kind, _, text = line.decode(errors="replace").rstrip().partition(" ")
            if kind == "pid":
                self.pid = int(text)
            elif kind == "ended":
                ended = text
            elif kind == "stop":
                self._stop_failed(text)
            elif text:
                self.output.append(self._sanitize(text))
                logger.debug("%s: %s", self._spec.name, self.output[-1])
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(watchdog.pid, signal.SIGKILL)  # Its group has members left only if it could not do its job.
        await watchdog.wait()
        self.ended = ended

    def _sanitize(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return printable(text.expandtabs()[:_KEPT_COLUMNS])


def _detach_options(locks: Sequence[int]) -> dict[str, Any]:
    """Shields the watchdog from the terminal's Ctrl-C, which must not stop a server while the gateway drains."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True, "pass_fds": locks}
