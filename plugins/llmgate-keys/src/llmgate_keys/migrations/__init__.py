"""Brings a database to the format of this release. Each format is a numbered Alembic revision in `versions`."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from llmgate import ConfigError

FORMAT = "1"
VERSION_TABLE = "keys_version"

_VERSION = text(f"SELECT version_num FROM {VERSION_TABLE}")


def is_behind(connection: Connection) -> bool:
    found = connection.scalar(_VERSION) if inspect(connection).has_table(VERSION_TABLE) else None
    return found is None or (found.isdecimal() and int(found) < int(FORMAT))


def upgrade(connection: Connection) -> None:
    """Needs the write lock. Of several workers that start at once, one migrates while the others wait."""
    if not is_behind(connection):
        return
    # Slow to import, and needed only once for each format.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    # Not by `alembic.op`, which is global: another plugin may be migrating in another thread.
    scripts = ScriptDirectory(Path(__file__).parent)
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    for script in reversed(list(scripts.iterate_revisions(FORMAT, context.get_current_revision()))):
        script.module.upgrade(Operations(context))
    context.stamp(scripts, FORMAT)


def require_current(connection: Connection) -> None:
    if (found := connection.scalar(_VERSION)) != FORMAT:
        raise ConfigError(
            f"the key database has format {found}, and this release knows only up to {FORMAT}. "
            "Install a newer llmgate-keys."
        )
