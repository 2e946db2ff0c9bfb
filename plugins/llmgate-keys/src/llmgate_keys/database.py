"""Connections and transactions, alike on SQLite and PostgreSQL. Everything here blocks."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, inspect, text
from sqlalchemy.exc import SQLAlchemyError

from llmgate import ConfigError
from llmgate_keys import migrations
from llmgate_keys.location import Location

# A worker that freezes inside a transaction must not keep the write lock for ever.
_SET_TIMEOUTS = text(
    "SELECT set_config('statement_timeout', :wait, true), "
    "set_config('idle_in_transaction_session_timeout', :idle, true)"
)
_WRITE_LOCK = text(f"SELECT pg_advisory_xact_lock({int.from_bytes(b'llmgkeys')})")
_DEAD_PEER_SECONDS = 20


class UnavailableError(Exception):
    """The database cannot be used just now. The message is fit for the log, and not for a client."""


class Database:
    """Its methods raise `UnavailableError`, or `ConfigError` if waiting cannot make it usable."""

    def __init__(self, location: Location, directory: Path, timeout: float) -> None:
        self.location = location
        self.file = location.file(directory)
        self.timeout = timeout
        self.engine = _sqlite(self.file, timeout) if self.file else _postgresql(location.url, timeout)
        self._prepared = self._closed = False

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._connection() as connection, self._transaction(connection, locked=False):
            migrations.require_current(connection)  # A newer worker may have migrated meanwhile.
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """One writer at a time, so that changes are committed in the order of their numbers."""
        with self._connection() as connection, self._transaction(connection, locked=True):
            migrations.require_current(connection)
            yield connection

    def exists(self) -> bool:
        """Whether it has been set up. Asking does not set it up."""
        if self.file is not None and not os.path.exists(self.file):
            return False
        with self._connection(prepare=False) as connection:
            return inspect(connection).has_table(migrations.VERSION_TABLE)

    def close(self) -> None:
        self._closed = True
        self.engine.pool.dispose()

    @contextlib.contextmanager
    def _connection(self, *, prepare: bool = True) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                if prepare and not self._prepared:
                    self._prepare(connection)
                yield connection
        except (SQLAlchemyError, OSError) as error:
            self._prepared = False  # It may come back empty.
            raise self._translated(getattr(error, "orig", None) or error) from None
        finally:
            if self._closed:  # The connection went back to the pool after that was emptied.
                self.close()

    def _translated(self, error: BaseException) -> Exception:
        cause = self.location.redact(str(error)).partition("\n")[0].rstrip(".")
        message = f"the key database ({self.location}) cannot be used: {cause}."
        wrong_file = getattr(error, "sqlite_errorname", "") in ("SQLITE_CANTOPEN", "SQLITE_NOTADB", "SQLITE_READONLY")
        return ConfigError(message) if wrong_file or isinstance(error, OSError) else UnavailableError(message)

    @contextlib.contextmanager
    def _transaction(self, connection: Connection, *, locked: bool) -> Iterator[None]:
        with connection.begin():
            if self.file is None:
                waits = {"wait": f"{math.ceil(self.timeout * 1000)}ms", "idle": f"{_DEAD_PEER_SECONDS}s"}
                connection.execute(_SET_TIMEOUTS, waits)
            if locked:
                connection.execute(text("BEGIN IMMEDIATE") if self.file else _WRITE_LOCK)
            yield

    def _prepare(self, connection: Connection) -> None:
        with self._transaction(connection, locked=False):
            encoding = "UTF8" if self.file else connection.scalar(text("SHOW server_encoding"))
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise ConfigError(f"the key database is in {encoding}, and must be in UTF8 to hold every name.")
            behind = migrations.is_behind(connection)
        if behind:
            with self._transaction(connection, locked=True):
                migrations.upgrade(connection)
        self._prepared = True


def _sqlite(file: Path, timeout: float) -> Engine:
    def connect() -> sqlite3.Connection:
        with contextlib.suppress(FileExistsError):
            file.touch(0o600, exist_ok=False)  # SQLite gives its journal the same mode.
        # With no isolation level the driver begins nothing itself, so migrations are in the transaction too.
        return sqlite3.connect(file, timeout=timeout, isolation_level=None)

    # With no pool, a file that is replaced by a backup is noticed.
    return create_engine("sqlite://", creator=connect, poolclass=NullPool, hide_parameters=True)


def _postgresql(url: URL, timeout: float) -> Engine:
    defaults: dict[str, Any] = {
        "application_name": "llmgate-keys",
        "client_encoding": "utf8",
        "connect_timeout": math.ceil(timeout),
        "keepalives_idle": _DEAD_PEER_SECONDS // 2,
        "keepalives_interval": 2,
        "keepalives_count": 5,
        "tcp_user_timeout": _DEAD_PEER_SECONDS * 1000,
        "prepare_threshold": None,  # A plan that was made for ten keys would scan ten thousand.
    }
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    try:
        return create_engine(
            url,
            connect_args=arguments,
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_timeout=timeout,
            hide_parameters=True,
        )
    except ImportError:
        raise ConfigError("PostgreSQL needs its driver. Install llmgate-keys with the extra [postgresql].") from None
