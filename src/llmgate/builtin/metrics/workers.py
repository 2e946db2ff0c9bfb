"""Adds up the metrics of the workers behind one port, since each scrape reaches only one of them.

Each worker locks a numbered file in a folder that they share, and writes its metrics beside it. A scrape reads only
what has been written, so no counter falls when the next scrape reaches another worker. A dead worker's counts stay, and
the next worker to lock that number goes on from them.
"""

import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from operator import add
from pathlib import Path
from time import monotonic

from msgspec import DecodeError, Struct, msgpack

from llmgate.builtin.metrics.families import FAMILIES, GAUGES, Rows

if sys.platform != "win32":
    import fcntl

_GAUGES_LAST_SECONDS = 10


class Report(Struct):
    """One worker's metrics."""

    metrics: dict[str, Rows]
    written: float
    ports: set[int | None]
    """Where it has been scraped. A worker with a port of its own is left out of the others' sums."""


def is_a_worker() -> bool:
    """llmgate, uvicorn and Hypercorn start their workers with `multiprocessing`."""
    forked = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    return sys.platform != "win32" and (forked or multiprocessing.parent_process() is not None)


class ReportFile:
    """This worker's file, among the others'."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ports: set[int | None] = set()

    def last_written(self) -> dict[str, Rows]:
        return next((report.metrics for report in _read([self._path])), {})

    def write(self, metrics: dict[str, Rows]) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_bytes(msgpack.encode(Report(metrics, monotonic(), self._ports)))
        draft.replace(self._path)

    def scraped_at(self, port: int | None) -> None:
        self._ports.add(port)

    def total(self, port: int | None, *, shares_state: bool) -> dict[str, Rows]:
        totals: dict[str, Rows] = {name: {} for name in FAMILIES}
        # In one order, so that every worker rounds a sum in the same way.
        for report in _read(sorted(self._path.parent.glob("*.report"))):
            if report.ports and port not in report.ports:
                continue
            alive = abs(monotonic() - report.written) < _GAUGES_LAST_SECONDS  # A reboot restarts the clock.
            for name, rows in report.metrics.items():
                if alive or name not in GAUGES:
                    way, total = FAMILIES[name].across_workers, totals[name]
                    combine = max if way == "max" or (way == "limit" and shares_state) else add
                    for labels, row in rows.items():
                        total[labels] = list(map(combine, total[labels], row)) if labels in total else row
        return totals


@contextmanager
def report_file(gateway_number: int) -> Iterator[ReportFile]:
    """The last worker to leave removes the folder."""
    folder = Path(tempfile.gettempdir(), f"llmgate-metrics-{socket.gethostname()}-{os.getppid()}-{gateway_number}")
    with ExitStack() as stack:
        held = _enter(folder)
        stack.callback(_leave, folder, held)
        for number in count():
            lock = stack.enter_context((folder / f"{number}.lock").open("w"))
            if _lock_alone(lock.fileno()):
                break
        yield ReportFile(folder / f"{number}.report")


def _enter(folder: Path) -> int:
    """Returns the folder's descriptor, with a shared lock on it."""
    while True:
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError), ExitStack() as stack:  # The last worker has just removed it.
            stack.callback(os.close, held := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            if (found := os.fstat(held)).st_uid != os.geteuid() or found.st_mode & 0o077:
                raise PermissionError(f"other users have access to {folder}")
            fcntl.flock(held, fcntl.LOCK_SH)
            if os.path.samestat(found, folder.stat()):
                stack.pop_all()
                return held


def _leave(folder: Path, held: int) -> None:
    fcntl.flock(held, fcntl.LOCK_UN)
    if _lock_alone(held):
        shutil.rmtree(folder, ignore_errors=True)
    os.close(held)


def _lock_alone(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _read(paths: Iterable[Path]) -> Iterator[Report]:
    for path in paths:
        with suppress(FileNotFoundError, DecodeError):
            report = msgpack.decode(path.read_bytes(), type=Report)
            # During an upgrade, another version may have written it.
            report.metrics = {name: rows for name, rows in report.metrics.items() if name in FAMILIES}
            yield report
