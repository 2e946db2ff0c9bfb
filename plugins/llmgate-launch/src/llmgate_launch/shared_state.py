"""The state that a gateway's workers share: locks and status files in a private folder."""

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
from llmgate_launch.spec import digest
from llmgate_launch.status import Status

VERSION = 1
POLL_SECONDS = 0.1
"""Seconds between reads of the shared state."""


class SharedState:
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
            await asyncio.sleep(POLL_SECONDS)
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

    def touch(self) -> None:
        """Updates the files' times, because systems delete old temporary files."""
        with contextlib.suppress(OSError):
            for path in (self.folder, *self.folder.iterdir()):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(path)

    def lock(self, name: str) -> locks.SystemLock:
        return locks.SystemLock(self.folder / name)

    def is_held(self, name: str, *, exclusively: bool = False) -> bool:
        lock = self.lock(name)
        try:
            return not lock.take(shared=exclusively)
        finally:
            lock.release()

    def set_flag(self, name: str) -> None:
        (self.folder / name).touch()

    def has_flag(self, name: str) -> bool:
        return (self.folder / name).exists()

    def clear_flag(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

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
    def queued(self, identity: str, resources: Collection[str]) -> Iterator[int]:
        """Joins the queue for each resource, and yields the time of joining. Earlier times go first."""
        queued_at = time.monotonic_ns()
        with contextlib.ExitStack() as held:
            for resource in resources:
                name = f"{resource}.{queued_at}.{identity}.queued"
                lock = self.lock(name)
                held.callback((self.folder / name).unlink, missing_ok=True)
                held.callback(lock.release)
                while not lock.take():  # Another worker is looking at it this very moment.
                    time.sleep(0.001)
            yield queued_at

    def queued_times(self, resources: Collection[str]) -> list[int]:
        """When each replica that waits for one of these resources joined the queue."""
        entries = [(name, *name.split(".")[:2]) for name in os.listdir(self.folder) if name.endswith(".queued")]
        return [
            int(queued_at)
            for name, resource, queued_at in entries
            if resource in resources and self.is_held(name, exclusively=True)  # If not, its worker has died.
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
