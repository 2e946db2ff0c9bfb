"""What both plugins keep their state with: a private folder, SQLite off the event loop, and locks."""

from __future__ import annotations

import asyncio
import errno
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio
import filelock

from llmgate import ConfigError, GatewayError

T = TypeVar("T")

FORMAT = 1
_BUSY_SECONDS = 30
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StoreError(GatewayError):
    """The store cannot be used for now. The message names no path, since callers read it."""

    @classmethod
    def full(cls) -> StoreError:
        return cls(507, "The disk of the gateway's batch store is full.", code="disk_full")

    @classmethod
    def failing(cls, cause: str | None) -> StoreError:
        message = f"The gateway's batch store cannot be used ({cause}). Its disk may be full."
        return cls(507, message, code="store_failed")


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise (StoreError.full() if error.errno in _NO_SPACE else StoreError.failing(error.strerror)) from error
    except sqlite3.OperationalError as error:
        full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise (StoreError.full() if full else StoreError.failing(str(error))) from error


def make_folder(folder: Path) -> None:
    """It will hold prompts and answers, so a new one is closed to other users, and to git."""
    try:
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigError(f"the folder {folder} cannot be made ({error.strerror}). Set `store` to another.") from None


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether it got the lock. The system frees it when its holder dies, however that happens."""
    lock = filelock.FileLock(path, thread_local=False)
    with store_errors():
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            held = False
        else:
            held = True
    try:
        yield held
    finally:
        lock.release()


class Database:
    """One connection, in a thread of its own. Work that has been asked for is finished even if its task is not.

    Unless it is `durable`, a power cut may undo its last changes. A killed process loses none.
    """

    def __init__(self, path: Path, schema: Sequence[str], *, durable: bool = True) -> None:
        self._path = path
        self._schema = schema
        self._durable = durable
        self._thread = ThreadPoolExecutor(1, "llmgate-batch")
        self._connection: sqlite3.Connection | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        try:
            try:
                await self._in_thread(self._connect)
                await self.change(self._check_format)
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
        """Runs `work` as one transaction, which no other worker's can overlap."""

        def transaction(connection: sqlite3.Connection) -> T:
            with connection:
                connection.execute("begin immediate")
                return work(connection)

        return await self.run(transaction)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with anyio.CancelScope(shield=True), store_errors():
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        return result

    def _connect(self) -> None:
        # SQLite does not wait its turn to change the journal mode, and workers start together.
        with filelock.FileLock(self._path.with_suffix(".lock"), _BUSY_SECONDS):
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)  # The folder may be one that others can read.
            self._connection = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None)
            self._connection.execute("pragma journal_mode = wal")
        self._connection.execute(f"pragma synchronous = {'full' if self._durable else 'normal'}")

    def _check_format(self, connection: sqlite3.Connection) -> None:
        [found] = connection.execute("pragma user_version").fetchone()
        if found == 0:
            for statement in (*self._schema, f"pragma user_version = {FORMAT}"):
                connection.execute(statement)
        elif found != FORMAT:
            raise ConfigError(f"{self._path} has format {found}, and this llmgate-batch reads {FORMAT}. Upgrade it.")
