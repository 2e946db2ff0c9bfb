"""Locks that never wait, and that the system frees when their holder dies."""

import os
import sys
from pathlib import Path
from typing import ClassVar


class LocalLock:
    """For a system with no `flock`: it holds within this process only."""

    _holders: ClassVar[dict[Path, dict["LocalLock", bool]]] = {}

    def __init__(self, path: Path) -> None:
        self._path = path
        self.held = False
        self.descriptors: list[int] = []

    def take(self, *, shared: bool = False) -> bool:
        holders = self._holders.setdefault(self._path, {})
        if not holders or (shared and all(holders.values())):
            self._path.touch()
            holders[self], self.held = shared, True
        return self.held

    def release(self) -> None:
        if self.held:
            self.held = False
            del self._holders[self._path][self]
            if not self._holders[self._path]:
                del self._holders[self._path]


if sys.platform == "win32":
    SystemLock = LocalLock
else:
    import fcntl

    class SystemLock:
        def __init__(self, path: Path) -> None:
            self._path = path
            self.descriptors: list[int] = []
            """What a child must inherit to hold it too."""

        @property
        def held(self) -> bool:
            return bool(self.descriptors)

        def take(self, *, shared: bool = False) -> bool:
            """Whether it is now held. The file is made if need be."""
            if not self.held:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.close(descriptor)
                else:
                    self.descriptors.append(descriptor)
            return self.held

        def release(self) -> None:
            if self.held:
                fcntl.flock(self.descriptors[0], fcntl.LOCK_UN)  # Closing would leave it with any fork of ours.
                os.close(self.descriptors.pop())
