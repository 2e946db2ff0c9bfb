"""Connections and transactions, alike on SQLite and PostgreSQL. Everything here blocks."""

import math
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, select, text
from sqlalchemy.exc import SQLAlchemyError

from llmgate import ConfigError
from llmgate_ledger import migrations, tables
from llmgate_ledger.location import Location

# A worker that freezes inside a transaction must not keep its callers' accounts locked for ever.
_SET_TIMEOUTS = text(
    "SELECT set_config('lock_timeout', :lock, true), set_config('idle_in_transaction_session_timeout', :idle, true)"
)
_DEAD_PEER_SECONDS = 20


class UnavailableError(Exception):
    """The database or the spool cannot be used just now. The message is fit for the log, and not for a client."""


class Database:
    def __init__(self, location: Location, directory: Path, currency: str, timeout: float) -> None:
        self.location = location
        self._currency = currency
        self._timeout = timeout
        self._engine = (_sqlite if location.is_sqlite else _postgresql)(location, directory, timeout)
        self._sqlite_writer = threading.Lock()
        self._prepared = self._closed = False

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._connection() as connection:
            migrations.require_current(connection)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction. It checks the format anew, since a newer worker may have migrated meanwhile."""
        with self._connection() as connection, self._transaction(connection):
            migrations.require_current(connection)
            yield connection

    def check(self) -> None:
        """Raises `UnavailableError`, or `ConfigError` if waiting cannot make this database usable."""
        with self.writing():
            pass

    def close(self) -> None:
        self._closed = True
        self._engine.pool.dispose()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                if not self._prepared:
                    self._prepare(connection)
                yield connection
        except SQLAlchemyError as error:
            self._prepared = False  # It may come back empty.
            raise self._translate_error(getattr(error, "orig", None) or error) from None
        finally:
            if self._closed:  # The connection went back to the pool after that was emptied.
                self.close()

    def _translate_error(self, error: BaseException) -> Exception:
        cause = self.location.redact(str(error)).partition("\n")[0].rstrip(".")
        message = f"the ledger's database ({self.location}) cannot be used: {cause}."
        wrong_file = getattr(error, "sqlite_errorname", "") in ("SQLITE_CANTOPEN", "SQLITE_NOTADB", "SQLITE_READONLY")
        return ConfigError(message) if wrong_file else UnavailableError(message)

    @contextmanager
    def _transaction(self, connection: Connection) -> Iterator[None]:
        if self.location.is_sqlite:
            # Threads queue here, since SQLite's own way to wait is to sleep and try again.
            if not self._sqlite_writer.acquire(timeout=self._timeout):
                raise self._translate_error(TimeoutError("database is locked"))
            try:
                with connection.begin():
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                    yield
            finally:
                self._sqlite_writer.release()
        else:
            with connection.begin():
                waits = {"lock": f"{math.ceil(self._timeout * 1000)}ms", "idle": f"{_DEAD_PEER_SECONDS}s"}
                connection.execute(_SET_TIMEOUTS, waits)
                yield

    def _prepare(self, connection: Connection) -> None:
        with self._transaction(connection):
            encoding = "UTF8" if self.location.is_sqlite else connection.scalar(text("SHOW server_encoding"))
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise ConfigError(f"the ledger's database is in {encoding}, and must be in UTF8 to hold every name.")
            migrations.upgrade(connection)
            stored = connection.scalar(select(tables.settings.c.value).filter_by(name="currency"))
            if stored is None:
                connection.execute(tables.settings.insert().values(name="currency", value=self._currency))
            elif stored != self._currency:
                raise ConfigError(f"the ledger's database is kept in {stored}, but `currency` is {self._currency}.")
        self._prepared = True


def enable_wal(connection: sqlite3.Connection, timeout: float) -> None:
    """Turns on the write-ahead log, for which SQLite does not wait when several processes ask at once."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _sqlite(location: Location, directory: Path, timeout: float) -> Engine:
    # With no isolation level the driver begins nothing itself, so migrations are in the transaction too.
    arguments = {"timeout": timeout, "isolation_level": None}
    engine = create_engine(location.url(directory), connect_args=arguments, pool_timeout=timeout)

    @event.listens_for(engine, "connect")
    def set_up(connection: sqlite3.Connection, record: object) -> None:
        enable_wal(connection, timeout)
        connection.execute("PRAGMA synchronous = FULL")  # An entry leaves the spool once it is committed here.

    return engine


def _postgresql(location: Location, directory: Path, timeout: float) -> Engine:
    url = location.url(directory)
    defaults: dict[str, Any] = {
        "application_name": "llmgate-ledger",
        "client_encoding": "utf8",
        "connect_timeout": math.ceil(timeout),
        "keepalives_idle": _DEAD_PEER_SECONDS // 2,
        "keepalives_interval": 2,
        "keepalives_count": 5,
        "tcp_user_timeout": _DEAD_PEER_SECONDS * 1000,
    }
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    try:
        return create_engine(
            url, connect_args=arguments, isolation_level="READ COMMITTED", pool_pre_ping=True, pool_timeout=timeout
        )
    except ImportError:
        raise ConfigError("PostgreSQL needs its driver. Install llmgate-ledger with the extra [postgresql].") from None
