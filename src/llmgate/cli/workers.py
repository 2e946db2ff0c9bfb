"""Runs several workers on one socket, and replaces one that dies."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from llmgate import ConfigError

logger = logging.getLogger("llmgate")
_BAD_CONFIGURATION = 2
_PAUSE_SECONDS = 1
_FIRST_START_SECONDS = 30

Work = Callable[[bool], None]
"""Serves until it is told to stop. It is given whether to announce the start."""


def supervise(count: int, work: Work) -> int:
    workers: list[BaseProcess] = []
    stopping, status, began = False, 0, time.monotonic()

    def start(announce: bool = False) -> None:
        worker = multiprocessing.get_context("spawn").Process(target=_be_a_worker, args=(work, announce))
        worker.start()
        workers.append(worker)

    def pass_on(number: int, frame: object = None) -> None:
        nonlocal stopping
        stopping |= number in (signal.SIGTERM, signal.SIGINT)
        for worker in workers:
            if worker.pid is not None and worker.is_alive():
                os.kill(worker.pid, number)

    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)
    for number in range(count):
        if not stopping:
            start(announce=number == 0)
    while workers:
        ended = wait([worker.sentinel for worker in workers])
        for worker in [worker for worker in workers if worker.sentinel in ended]:
            worker.join()
            workers.remove(worker)
            if stopping:
                continue
            # Later on, a file that has gone bad must not stop the workers that still have the old one.
            if worker.exitcode == _BAD_CONFIGURATION and time.monotonic() < began + _FIRST_START_SECONDS:
                status = _BAD_CONFIGURATION
                pass_on(signal.SIGTERM)
                continue
            logger.warning("Worker %s ended with status %s. Starting another.", worker.pid, worker.exitcode)
            time.sleep(_PAUSE_SECONDS)
            if not stopping:
                start()
    return status


def _be_a_worker(work: Work, announce: bool) -> None:
    if sys.platform != "win32":
        os.setpgrp()  # Or Ctrl-C would come twice, from the terminal and from the parent, and skip the drain.
        signal.signal(signal.SIGHUP, lambda number, frame: None)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        work(announce)
    except ConfigError as error:
        print(f"llmgate: {error}", file=sys.stderr)
        sys.exit(_BAD_CONFIGURATION)
    except KeyboardInterrupt:
        pass


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
