"""What release 0.1.0 stored opens whole. That release wrote `fixtures`, where each database is kept as its SQL dump.

The dumps show a worker at the moment of a crash. Ann has paid in 100, and she and bob have each spent 5. The spool
holds a call of hers that cost 3, and one of ops's that cost 5. Another call of hers is running, with 60 reserved.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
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
