"""Starts programs on loopback, and stops them again."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SCHEDULER_CLOCK = 2  # As Linux's clock_getcpuclockid makes an id.
_given_out: set[int] = set()


def free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port: int = listener.getsockname()[1]
        if port not in _given_out:
            _given_out.add(port)
            return port


def fetch(url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> bytes | None:
    """The body of a 200, or None."""
    request = urllib.request.Request(url, body, {"content-type": "application/json", **(headers or {})})
    try:
        with _NO_PROXY.open(request, timeout=30) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return None


class Process:
    def __init__(
        self, command: Sequence[str | Path], port: int, *, core: int | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        self.command = [*(["taskset", "-c", str(core)] if core is not None else []), *map(str, command)]
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._env = {**os.environ, **(env or {})}
        self.start()

    def start(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        self.started = time.monotonic()
        self._popen = subprocess.Popen(
            self.command, stdout=self._output, stderr=subprocess.STDOUT, env=self._env, cwd=ROOT
        )

    def wait_for(self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> float:
        """Seconds from the start to the first 200."""
        while fetch(self.url + path, body, headers) is None:
            if self._popen.poll() is not None or time.monotonic() > self.started + 180:
                self._output.seek(0)
                raise RuntimeError(
                    f"{self.command} did not answer:\n{self._output.read()[-3000:].decode(errors='replace')}"
                )
            time.sleep(0.005)
        self.seconds_to_answer = time.monotonic() - self.started
        return self.seconds_to_answer

    @property
    def family(self) -> list[psutil.Process]:
        own = psutil.Process(self._popen.pid)
        return [own, *own.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """From each process's CPU clock, since `cpu_times` counts in ticks of 10 ms."""
        return sum(time.clock_gettime(~member.pid << 3 | _SCHEDULER_CLOCK) for member in self.family)

    def memory(self) -> int:
        return sum(member.memory_info().rss for member in self.family)

    def kill(self) -> None:
        if self._popen.poll() is None:
            for member in self.family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        self._popen.wait()
        self._output.close()


@contextlib.contextmanager
def running(process: Process) -> Iterator[Process]:
    try:
        yield process
    finally:
        process.kill()
