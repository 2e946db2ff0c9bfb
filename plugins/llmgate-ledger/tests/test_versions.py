"""The stored formats and their versions."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from llmgate_ledger import migrations, tables

from llmgate import ConfigError, Gateway


async def start(database, **options):
    gateway = Gateway(plugins=[{"use": "ledger", "url": database.url, **options}], directory=database.folder, open=True)
    async with gateway.lifespan():
        return (await gateway.status())["ledger"]


async def test_workers_that_start_at_once_migrate_to_exactly_the_tables_that_the_code_uses(database):
    assert [status["problem"] for status in await asyncio.gather(*(start(database) for _ in range(4)))] == [None] * 4
    assert ScriptDirectory(str(Path(migrations.__file__).parent)).get_heads() == [migrations.FORMAT]
    with database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": migrations.VERSION_TABLE})
        assert context.get_current_heads() == (migrations.FORMAT,)
        assert compare_metadata(context, tables.metadata) == []


async def test_a_migration_that_fails_leaves_nothing_half_made(database):
    database.sql("CREATE TABLE ledger_top_ups (theirs INTEGER)")
    assert "already exists" in (await start(database))["problem"]
    database.sql("DROP TABLE ledger_top_ups")
    assert (await start(database))["available"]


async def test_a_newer_format_or_another_currency_stops_the_start(database):
    await start(database)
    with pytest.raises(ConfigError, match="is kept in USD, but `currency` is EUR"):
        await start(database, currency="EUR")
    database.sql("UPDATE ledger_version SET version_num = '3'")
    with pytest.raises(ConfigError, match=r"has format 3, and this release knows only up to 2\. Install a newer"):
        await start(database)


async def test_a_worker_stops_writing_when_a_newer_one_migrates_and_keeps_its_entries(database):
    async with database.gateway() as test:
        database.sql("UPDATE ledger_version SET version_num = '3'")
        assert (await test.chat()).status_code == 200
        assert "format 3" in (await test.status_reaches(available=False, entries_waiting=1))["problem"]
    assert database.sql("SELECT * FROM ledger_entries") == []


async def test_a_spool_of_the_first_format_is_posted_and_a_newer_one_is_refused(sqlite):
    await start(sqlite, spool="spool.db")
    first = b'["r","ann",[false,null],0,"/","m","ok",[["a","m","ok",[["a","",1]],3,0,2,false,7]]]'
    with closing(sqlite3.connect(sqlite.folder / "spool.db", isolation_level=None)) as spool:
        spool.execute("INSERT INTO spool (entry) VALUES (?)", [first])
        await start(sqlite, spool="spool.db")
        assert sqlite.sql("SELECT id, caller, day, amount FROM ledger_entries") == [("r", "ann", "1970-01-01", -7)]
        spool.execute("PRAGMA user_version = 2")
    with pytest.raises(ConfigError, match=r"spool .* has format 2"):
        await start(sqlite, spool="spool.db")


async def test_a_database_that_cannot_hold_every_name_is_refused(postgresql, remote):
    postgresql.execute("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(ConfigError, match="is in LATIN1"):
        await start(remote, url=postgresql.url("latin"))
