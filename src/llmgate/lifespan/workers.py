"""Warns a gateway that is one of several workers, each of which would count slots alone."""

import contextlib
import errno
import hashlib
import logging
import os
import socket
import sys
from collections.abc import Iterable, Iterator

from llmgate.backends.backend import Backend

logger = logging.getLogger("llmgate")


@contextlib.contextmanager
def warn_of_other_workers(backends: Iterable[Backend]) -> Iterator[None]:
    servers = sorted(f"{b.address} {b.target.socket}" for b in backends if b.target.app is None)
    workers = os.environ.get("WEB_CONCURRENCY", "")
    with contextlib.ExitStack() as stack:
        if servers and ((workers.isdecimal() and int(workers) > 1) or _claimed_already(servers, stack)):
            logger.warning(
                "This gateway is one of several workers, and each counts slots and limits alone, so a backend can "
                "be overfilled. Run one worker, or list the `redis` plugin."
            )
        yield


def _claimed_already(servers: list[str], stack: contextlib.ExitStack) -> bool:
    """The first worker holds a name in Linux's abstract socket space, which leaves no file. Nothing listens on it."""
    if sys.platform != "linux":
        return False
    name = hashlib.sha256(repr((os.getppid(), servers)).encode()).hexdigest()
    try:
        stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0llmgate-{name}")
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
