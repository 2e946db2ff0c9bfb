"""What both plugins keep their state with: a private folder, SQLite off the event loop, and locks."""

import asyncio
import errno
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import anyio
import filelock

from llmgate import ConfigError, GatewayError

T = TypeVar("T")

_BUSY_SECONDS = 30
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StoreError(GatewayError):
    """The store cannot be used for now. The message names no path, since callers read it."""

    @classmethod
    def full(cls) -> Self:
        return cls(507, "The disk of the gateway's batch store is full.", code="disk_full")


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if getattr(error, "errno", None) in _NO_SPACE or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
            raise StoreError.full() from error
        cause = error.strerror if isinstance(error, OSError) else error
        message = f"The gateway's batch store cannot be used ({cause}). Its disk may be full."
        raise StoreError(507, message, code="store_failed") from error


def write_file(path: Path, chunks: Iterable[bytes]) -> int:
    """Returns the size. The file is replaced whole or not at all, so `chunks` may read the old one."""
    part = path.with_suffix(".part")
    try:
        with part.open("wb") as file:
            file.writelines(chunks)
            sync(file)
        return part.replace(path).stat().st_size
    finally:
        part.unlink(missing_ok=True)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether it got the lock. The system frees it when its holder dies, however that happens."""
    lock = filelock.FileLock(path, thread_local=False)
    with store_errors(), suppress(filelock.Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


class Database:
    """One connection, in a thread of its own. Work that has been asked for is finished even if its task is not."""

    schema: Sequence[str]
    migrations: Sequence[Callable[[sqlite3.Connection], None]] = ()
    """The first takes format 1 to format 2, and so on. `schema` makes the newest format."""
    durable = True
    """If False, a power cut may undo the last changes. A killed process loses none either way."""

    def __init__(self, path: Path, *folders: Path) -> None:
        self._path = path
        self._folders = folders
        self._thread = ThreadPoolExecutor(1, "llmgate-batch")
        self._connection: sqlite3.Connection | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        try:
            try:
                await self._in_thread(self._connect)
            except sqlite3.DatabaseError as error:
                raise ConfigError(f"{self._path} cannot be read ({error}). Move it away, or set `store`.") from None
            yield self
        finally:
            if self._connection is not None:
                await self._in_thread(self._connection.close)
            self._thread.shutdown(wait=False)

    async def rows(self, query: str, *values: Any) -> list[Any]:
        """Runs one statement."""
        return await self.run(lambda connection: connection.execute(query, values).fetchall())

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        connection = self._connection
        assert connection is not None
        return await self._in_thread(lambda: work(connection))

    async def change(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self.run(lambda connection: _transaction(work, connection))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with anyio.CancelScope(shield=True), store_errors():
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        return result

    def _connect(self) -> None:
        for folder in self._folders:
            _make_folder(folder)
        # Workers start together. SQLite does not wait to change the journal mode, and a migration may take any time.
        with filelock.FileLock(self._path.with_suffix(".lock")):
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)  # The folder may be one that others can read.
            self._connection = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None)
            self._connection.execute("pragma journal_mode = wal")
            self._connection.execute(f"pragma synchronous = {'full' if self.durable else 'normal'}")
            _transaction(self._migrate, self._connection)

    def _migrate(self, connection: sqlite3.Connection) -> None:
        [found], newest = connection.execute("pragma user_version").fetchone(), len(self.migrations) + 1
        if not 0 <= found <= newest:
            raise ConfigError(f"{self._path} has format {found}, and this llmgate-batch reads {newest}. Upgrade it.")
        for statement in () if found else self.schema:
            connection.execute(statement)
        for migration in self.migrations[found - 1 :] if found else ():
            migration(connection)
        if found < newest:
            connection.execute(f"pragma user_version = {newest}")


def _transaction(work: Callable[[sqlite3.Connection], T], connection: sqlite3.Connection) -> T:
    with connection:
        connection.execute("begin immediate")  # So that no other worker's transaction overlaps it.
        return work(connection)


def _make_folder(folder: Path) -> None:
    """It will hold prompts and answers, so a new one is closed to other users, and to git."""
    try:
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigError(f"the folder {folder} cannot be made ({error.strerror}). Set `store` to another.") from None
