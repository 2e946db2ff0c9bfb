"""The private folder through which the workers of one gateway agree."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from llmgate import ConfigError
from llmgate_launch import locks
from llmgate_launch.locks import Lock
from llmgate_launch.recipe import digest
from llmgate_launch.status import Status

VERSION = 1
TICK = 0.1
"""Seconds between looks at the board."""


class Board:
    def __init__(self, configuration: Path) -> None:
        if sys.platform == "win32":
            user = os.getpid()  # Its locks hold in one process only, so no other may share the folder.
        else:
            user = os.getuid()
        self.folder = Path(tempfile.gettempdir(), f"llmgate-launch-{VERSION}-{digest(user, str(configuration))}")
        self.generation = 0
        """Rises with each joining. Locks from an earlier one are on files that no longer exist."""
        self._membership = self.lock("members")

    async def join(self) -> None:
        self._membership.release()
        while not self._try_to_join():  # The last to leave is removing the folder.
            await asyncio.sleep(TICK)
        self._joined = (self.folder / "members").stat()
        self.generation += 1

    @property
    def lost(self) -> bool:
        """Whether something has removed the folder."""
        try:
            return not os.path.samestat(self._joined, (self.folder / "members").stat())
        except OSError:
            return True

    def leave(self) -> None:
        self._membership.release()
        with contextlib.suppress(FileNotFoundError):
            if self._membership.take():
                # A rename is atomic, so a worker that joins now gets all of the folder or a new one.
                shutil.rmtree(self.folder.rename(f"{self.folder}-{os.urandom(8).hex()}"))
        self._membership.release()

    def keep_fresh(self) -> None:
        """Systems clear out temporary files that look forgotten."""
        with contextlib.suppress(OSError):
            for path in (self.folder, *self.folder.iterdir()):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(path)

    def lock(self, name: str) -> Lock:
        return locks.SystemLock(self.folder / name)

    def is_held(self, name: str, *, exclusively: bool = False) -> bool:
        lock = self.lock(name)
        try:
            return not lock.take(shared=exclusively)
        finally:
            lock.release()

    def read(self, identity: str) -> Status:
        try:
            return msgspec.json.decode((self.folder / f"{identity}.status").read_bytes(), type=Status)
        except (FileNotFoundError, msgspec.DecodeError):
            return Status()

    def write(self, identity: str, status: Status) -> None:
        draft = self.folder / f"{identity}.draft"
        draft.write_bytes(msgspec.json.encode(status))
        draft.replace(self.folder / f"{identity}.status")

    @contextlib.contextmanager
    def queueing(self, identity: str, resources: Collection[str]) -> Iterator[int]:
        """Holds a place in the line for each resource, and yields it. Lower places go first."""
        place = time.monotonic_ns()
        with contextlib.ExitStack() as held:
            for resource in resources:
                name = f"{resource}.{place}.{identity}.queued"
                lock = self.lock(name)
                held.callback((self.folder / name).unlink, missing_ok=True)
                held.callback(lock.release)
                while not lock.take():  # Another worker is looking at it this very moment.
                    time.sleep(0.001)
            yield place

    def places(self, resources: Collection[str]) -> list[int]:
        """Of those who wait for any of these resources."""
        entries = [(name, *name.split(".")[:2]) for name in os.listdir(self.folder) if name.endswith(".queued")]
        return [
            int(place)
            for name, resource, place in entries
            if resource in resources and self.is_held(name, exclusively=True)  # Or its worker has died.
        ]

    def _try_to_join(self) -> bool:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            found = self.folder.lstat()
            if sys.platform != "win32" and not (
                stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
            ):
                raise ConfigError(f"{self.folder} is not this user's private folder. Remove it, or set TMPDIR.")
            if self._membership.take(shared=True) and not os.path.samestat(found, self.folder.lstat()):
                self._membership.release()
        except FileNotFoundError:
            self._membership.release()
        except OSError as error:
            raise ConfigError(f"cannot use {self.folder}: {error.strerror}. Set TMPDIR to another folder.") from None
        return self._membership.held
