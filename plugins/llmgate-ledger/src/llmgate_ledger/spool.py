"""A queue of entries in a local SQLite file, which this machine's workers share. Everything here blocks."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from llmgate import ConfigError
from llmgate_ledger.database import UnavailableError, enable_wal
from llmgate_ledger.entries import Entry

FORMAT = 1

_BUSY_SECONDS = 10
# Without AUTOINCREMENT numbers are used again, and a worker could remove an entry that it has not posted.
_TABLE = "CREATE TABLE IF NOT EXISTS spool (number INTEGER PRIMARY KEY AUTOINCREMENT, entry BLOB NOT NULL)"


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._open_connection: sqlite3.Connection | None = None

    def open(self) -> None:
        try:
            self._open_connection = self._connect()
        except sqlite3.Error as error:
            raise ConfigError(f"{self._problem(error)} Set `spool` to a file on a local disk.") from None

    def close(self) -> None:
        """It can still be used afterwards, only more slowly."""
        with self._lock:
            if self._open_connection is not None:
                self._open_connection.close()
                self._open_connection = None

    def append(self, entries: Sequence[Entry]) -> None:
        rows = [(msgspec.json.encode(entry),) for entry in entries]
        with self._connection() as connection:
            connection.executemany("INSERT INTO spool (entry) VALUES (?)", rows)

    def oldest(self, most: int) -> dict[int, Entry]:
        """By their numbers."""
        with self._connection() as connection:
            rows = connection.execute("SELECT number, entry FROM spool ORDER BY number LIMIT ?", [most]).fetchall()
        return {number: msgspec.json.decode(entry, type=Entry) for number, entry in rows}

    def remove_up_to(self, number: int) -> None:
        with self._connection() as connection:
            connection.execute("DELETE FROM spool WHERE number <= ?", [number])

    def count(self) -> int:
        """Numbers have no gaps, so this need not read a long queue."""
        span = "SELECT (SELECT max(number) FROM spool) - (SELECT min(number) FROM spool) + 1"
        with self._connection() as connection:
            return int(connection.execute(span).fetchone()[0] or 0)

    def sync(self) -> None:
        """What is appended outlives the process. After this it outlives a power cut too."""
        with self._connection() as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                connection = self._open_connection or self._connect()
                try:
                    with connection:
                        yield connection
                finally:
                    if connection is not self._open_connection:
                        connection.close()
        except sqlite3.Error as error:
            raise UnavailableError(self._problem(error)) from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False)
        try:
            enable_wal(connection, _BUSY_SECONDS)
            connection.execute("PRAGMA synchronous = NORMAL")
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise ConfigError(
                    f"the ledger's spool ({self.path}) has format {found}, and this release knows only up to {FORMAT}. "
                    "Install a newer llmgate-ledger."
                )
            if not found:
                connection.executescript(f"BEGIN IMMEDIATE; {_TABLE}; PRAGMA user_version = {FORMAT}; COMMIT")
        except BaseException:
            connection.close()
            raise
        return connection

    def _problem(self, error: sqlite3.Error) -> str:
        return f"the ledger's spool ({self.path}) cannot be used: {error}."
