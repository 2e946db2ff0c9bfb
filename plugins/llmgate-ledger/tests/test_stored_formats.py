"""What release 0.1.0 stored opens whole. That release wrote `fixtures`, where each database is kept as its SQL dump.

The dumps show a worker at the moment of a crash. Ann has paid in 100, and she and bob have each spent 5. The spool
holds a call of hers that cost 3, and one of ops's that cost 5. Another call of hers is running, with 60 reserved.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import inspect
from sqlalchemy.exc import DBAPIError

from llmgate.testing import SimulatedServer, until

FIXTURES = Path(__file__).parent / "fixtures"
OPTIONS = {"currency": "EUR", "callers": {"ann": {"prepaid": True}, "bob": {"monthly_budget": 50}}, "lease": 2}


def restore(dump, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((FIXTURES / dump).read_text())


@pytest.fixture
def options(database):
    if database.is_sqlite:
        restore("sqlite.sql", database.folder / "ledger.db")
        restore("sqlite-spool.sql", database.folder / "ledger-spool-c23392cc.db")  # The default name for this URL.
        return OPTIONS | {"url": "sqlite:///ledger.db"}
    with database.engine.connect() as connection:
        connection.exec_driver_sql((FIXTURES / "postgresql.sql").read_text())
    restore("postgresql-spool.sql", database.folder / "spool.db")
    return OPTIONS | {"spool": "spool.db"}


async def test_a_ledger_and_its_spool_open_whole(database, options):
    async with database.gateway(SimulatedServer(answer="one two"), **options) as test:
        await test.status_reaches(entries_waiting=0, entries_posted=2)
        assert await test.usage("caller", "calls", "output_tokens", "cost") == [
            ("ann", 2, 8, "8.00"),
            ("bob", 1, 5, "5.00"),
            ("ops", 1, 5, "5.00"),
        ]
        assert await test.usage("owner", "cost") == [("physics", "18.00")]
        await until(lambda: not database.sql("SELECT * FROM ledger_reservations"), 30)
        assert await test.wallet() == (92, 8, 0)

        [pending] = (await test.get("/admin/top_ups", "ops"))["data"]
        await test.ask("POST", f"/admin/top_ups/{pending['reference']}/confirm", "ops")
        await test.chat(max_tokens=10)
        assert await test.wallet() == (115, 10, 0)
    assert database.discrepancies() == []
    with pytest.raises(DBAPIError, match="append-only"):
        database.sql("DELETE FROM ledger_entries")


def test_migrating_keeps_every_value(database, options):
    names = ("entries", "shares", "accounts", "months", "reservations", "top_ups", "settings", "workers")
    with database.engine.connect() as connection:
        queries = [
            f"SELECT {', '.join(column['name'] for column in inspect(connection).get_columns(table))} FROM {table}"
            for table in (f"ledger_{name}" for name in names)
        ]
    before = [sorted(database.sql(query)) for query in queries]
    assert all(before) and database.sql("SELECT * FROM ledger_version") == [("1",)]
    with database.store(currency="EUR") as store:
        store.database.check()
    assert database.sql("SELECT * FROM ledger_version") == [("2",)]
    assert [sorted(database.sql(query)) for query in queries] == before


async def test_a_migrated_ledger_takes_teams_and_refunds_of_its_old_calls(database, options):
    keys = [
        {"name": "bob", "key": "bob", "team": "ml", "tags": {"a": "b"}},
        {"name": "ops", "key": "ops", "admin": True},
    ]
    [(call,)] = database.sql("SELECT id FROM ledger_entries WHERE caller = 'bob'")
    teams = {"ml": {"monthly_budget": 2}}
    async with database.gateway(SimulatedServer(answer="one two"), keys=keys, teams=teams, **options) as test:
        refund = await test.ask("POST", "/admin/refunds", "ops", json={"call": call, "amount": 4, "reason": "Wrong"})
        assert refund.status_code == 201
        assert [(await test.chat(headers={"x-api-key": "bob"})).status_code for _ in range(2)] == [200, 402]
        assert await test.usage("team", "cost", "unpriced_calls", caller="bob") == [("", "1.00", 0), ("ml", "2.00", 0)]
    assert database.discrepancies() == []
    with pytest.raises(DBAPIError, match="append-only"):
        database.sql("DELETE FROM ledger_tags")
