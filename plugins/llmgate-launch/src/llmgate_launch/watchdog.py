"""A small process between a worker and one server. When the worker ends, however it does, so does the server.

It is run as a script. It reads one line of JSON that says what to run; a second line asks for a stop, and the end of
its input means that the worker has died. It writes lines of `pid N`, `said TEXT` and `ended HOW`, and
`stop HOW` if the stop command fails.
"""

import contextlib
import ctypes
import functools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any

import psutil

ORPHAN_SECONDS = 2
"""The most time that a server gets to stop once its worker is gone."""
UNKILLABLE_SECONDS = 30
MAX_LINE_BYTES = 16_384
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_writing = threading.Lock()


def main() -> None:
    worker, line = os.getppid(), _read_line()
    if not line:
        return
    request = json.loads(line)
    stop_timeout: float = request.pop("stop_timeout")
    stop_args: list[str] = request.pop("stop_args")
    orphan_timeout = min(stop_timeout, ORPHAN_SECONDS)
    stops: queue.SimpleQueue[float] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda number, frame: stops.put(stop_timeout))
    try:
        server = _start(request)
    except OSError as error:
        return _report("ended", f"could not be run: {error.strerror}".encode())
    _report("pid", b"%d" % server.pid)
    forwarder = threading.Thread(target=_forward_output, args=(server.stdout,), daemon=True)
    forwarder.start()
    threading.Thread(target=lambda: stops.put(stop_timeout if _read_line() else orphan_timeout), daemon=True).start()
    # A fork of the worker would keep our input open, so watch the worker itself too.
    while stops.empty() and server.poll() is None and os.getppid() == worker:
        _reap_orphans(server)
        time.sleep(0.05)
    if stop_args:
        _run_stop_command(stop_args, request, server, stop_timeout)
    _stop_descendants(server, orphan_timeout if stops.empty() else stops.get(), worker)
    forwarder.join(1)
    _report("ended", _describe(server.poll()).encode())


def _start(request: dict[str, Any]) -> subprocess.Popen[bytes]:
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children, and so can be found.
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # In case we are killed.
    return subprocess.Popen(**request, **options)


def _run_stop_command(
    words: list[str], request: dict[str, Any], server: subprocess.Popen[bytes], timeout: float
) -> None:
    """Run even if the server has exited, since what it started, such as a container, may not have."""
    if server.poll() is not None and any("{pid}" in word for word in words):
        return  # Another process may have that id by now.
    deadline = time.monotonic() + timeout
    try:
        command = _start(request | {"args": [word.replace("{pid}", str(server.pid)) for word in words]})
        threading.Thread(target=_forward_output, args=(command.stdout,), daemon=True).start()
        if status := command.wait(timeout):
            return _report("stop", _describe(status).encode())
    except OSError as error:
        return _report("stop", f"could not be run: {error.strerror}".encode())
    except subprocess.TimeoutExpired:
        return _report("stop", f"did not end within {timeout:g} s (stop_timeout)".encode())
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(max(0, deadline - time.monotonic()))


def _stop_descendants(server: subprocess.Popen[bytes], stop_timeout: float, worker: int) -> None:
    deadline, descendants, terminated = time.monotonic() + stop_timeout, set[psutil.Process](), False
    while descendants := _alive(descendants | set(psutil.Process().children(recursive=True))):
        if os.getppid() != worker:
            deadline = min(deadline, time.monotonic() + ORPHAN_SECONDS)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() >= deadline:
                    process.kill()
                elif not terminated:
                    process.terminate()
        if time.monotonic() > deadline + UNKILLABLE_SECONDS:
            break
        terminated = True
        time.sleep(0.02)
    server.poll()
    _reap_orphans(server)


def _reap_orphans(server: subprocess.Popen[bytes]) -> None:
    """Otherwise each would stay as a zombie. The server's own status is left for `Popen`."""
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid != server.pid:
                os.waitpid(ended.si_pid, 0)


def _alive(processes: set[psutil.Process]) -> set[psutil.Process]:
    alive = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            # Its first thread may end before the others, which still hold the device.
            if process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                alive.add(process)
    return alive


def _forward_output(output: IO[bytes]) -> None:
    for piece in iter(functools.partial(output.readline, MAX_LINE_BYTES), b""):
        _report("said", piece.rstrip(b"\r\n").rpartition(b"\r")[2])  # A progress bar redraws its line.


def _read_line() -> bytes:
    """Unbuffered, like `_report`: Python cannot exit cleanly while a thread is inside a buffered stream."""
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline()


def _report(kind: str, text: bytes) -> None:
    line = b"%b %b\n" % (kind.encode(), text)
    with _writing, contextlib.suppress(OSError):
        while line:
            line = line[os.write(1, line) :]


def _describe(status: int | None) -> str:
    if status is None:
        return "could not be killed"
    return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"


if __name__ == "__main__":
    main()
