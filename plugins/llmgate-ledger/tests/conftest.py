"""Each test that takes `database` runs on SQLite, and on a PostgreSQL server that the session starts for itself."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from llmgate_ledger import Ledger, verifying
from sqlalchemy import text

from llmgate import cli
from llmgate.testing import SimulatedServer, rig
from tests.postgresql import engine_for, postgresql  # noqa: F401 (a fixture)

KEYS = [{"name": name, "key": name, "admin": name == "ops"} for name in ("ann", "bob", "ops")]
# A token of output costs 1, and input is free, unless a test says otherwise.
PRICES = {"sim": {"input": 0, "output": 1_000_000}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class EmptyDatabase:
    """One empty database, and a folder for the spool."""

    def __init__(self, url, folder):
        self.url, self.folder, self.is_sqlite = url, folder, url.startswith("sqlite")
        self.engine = engine_for(url)

    def sql(self, statement):
        with self.engine.connect() as connection:
            result = connection.execute(text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None

    def discrepancies(self):
        with self.engine.connect() as connection:
            return list(verifying.discrepancies(connection))

    def store(self, **options):
        return contextlib.closing(Ledger(url=self.url, **options).store(self.folder))

    @contextlib.contextmanager
    def stalled(self):
        """Nobody else can write."""
        with self.engine.connect() as connection:
            lock = "BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN; LOCK ledger_accounts, ledger_workers"
            connection.exec_driver_sql(lock)
            try:
                yield
            finally:
                connection.exec_driver_sql("ROLLBACK")

    def config(self, lines="", backend=""):
        keys = ", ".join(f'{{ name = "{k["name"]}", key = "{k["key"]}", admin = {k["admin"]:d} }}' for k in KEYS)
        path = self.folder / "llmgate.toml"
        path.write_text(
            f"backends = [{backend}]\n"
            f'[[plugins]]\nuse = "auth"\nkeys = [{keys}]\n'
            f"[[plugins]]\nuse = \"ledger\"\nurl = '{self.url}'\n"
            f"prices.sim = {{ input = 0, output = 1_000_000 }}\n{lines}"
        )
        return path

    @contextlib.asynccontextmanager
    async def gateway(self, *servers, plugins=(), keys=KEYS, **options):
        ledger = {"use": "ledger", "url": self.url, "prices": PRICES} | options
        listed = [{"use": "auth", "keys": keys}, ledger, *plugins]
        async with rig(*servers or [SimulatedServer()], plugins=listed, directory=self.folder) as test:
            test.client.headers["x-api-key"] = "ann"
            yield LedgerRig(test)


class LedgerRig:
    """A rig whose client is ann, with the ledger's routes at hand."""

    def __init__(self, test):
        self._test = test

    def __getattr__(self, name):
        return getattr(self._test, name)

    async def ask(self, method, path, key="ann", **options):
        return await self.client.request(method, path, headers={"x-api-key": key}, **options)

    async def get(self, path, key="ann", **params):
        reply = await self.ask("GET", path, key, params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def wallet(self, key="ann"):
        """The balance, what is spent, and what is reserved."""
        wallet = await self.get("/v1/wallet/balance", key)
        return tuple(Decimal(wallet[name]) for name in ("balance", "spent", "reserved"))

    async def usage(self, by, *columns, key="ops", **filters):
        rows = (await self.get("/v1/usage", key, by=by, **filters))["data"]
        return [tuple(row[name] for name in (*by.split(","), *columns)) for row in rows]

    async def open_top_up(self, amount, key="ann"):
        return (await self.ask("POST", "/v1/wallet/top_up", key, json={"amount": amount})).json()["reference"]

    async def fund(self, amount, key="ann"):
        reference = await self.open_top_up(amount, key)
        assert (await self.ask("POST", f"/admin/top_ups/{reference}/confirm", "ops")).status_code == 200

    async def status_reaches(self, **wanted):
        async with asyncio.timeout(30):
            while not wanted.items() <= (status := (await self.gateway.status())["ledger"]).items():
                await asyncio.sleep(0.02)
        return status


@pytest.fixture
def sqlite(tmp_path):
    return EmptyDatabase(f"sqlite:///{tmp_path / 'ledger.db'}", tmp_path)


@pytest.fixture
def remote(postgresql, tmp_path):  # noqa: F811
    return EmptyDatabase(postgresql.new_schema(), tmp_path)


@pytest.fixture(params=["sqlite", "remote"], ids=["sqlite", "postgresql"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run(database, capsys):
    """Runs `llmgate ledger` in a thread, since it has an event loop of its own. `lines` are more options."""

    def run(*arguments, lines=""):
        with ThreadPoolExecutor() as thread:
            status = thread.submit(cli.main, ["ledger", *arguments, "--config", str(database.config(lines))]).result()
        return status, "".join(capsys.readouterr())

    return run
