"""Brings a database to the format of this release. Each format is a numbered Alembic revision in `versions`."""

import threading

from sqlalchemy import Connection, inspect, text

from llmgate import ConfigError

FORMAT = "2"
VERSION_TABLE = "ledger_version"

_ADVISORY_LOCK = int.from_bytes(b"llmgate")
_VERSION = text(f"SELECT version_num FROM {VERSION_TABLE}")
# Alembic keeps the migration that it runs in module state.
_alembic_lock = threading.Lock()


def upgrade(connection: Connection) -> None:
    """Needs a writing transaction. Of several workers that start at once, one migrates while the others wait."""
    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _ADVISORY_LOCK})
    found = connection.scalar(_VERSION) if inspect(connection).has_table(VERSION_TABLE) else None
    if found is None or (found.isdecimal() and int(found) < int(FORMAT)):
        # Slow to import, and seldom needed.
        from alembic import command, config

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "llmgate_ledger:migrations")
        with _alembic_lock:
            command.upgrade(settings, FORMAT)
    require_current(connection)


def require_current(connection: Connection) -> None:
    if (found := connection.scalar(_VERSION)) != FORMAT:
        raise ConfigError(
            f"the ledger's database has format {found}, and this release knows only up to {FORMAT}. "
            "Install a newer llmgate-ledger."
        )
