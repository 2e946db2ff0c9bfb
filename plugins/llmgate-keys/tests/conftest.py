"""Each test that takes `database` runs on SQLite, and on a PostgreSQL server that the tests start."""

import asyncio
import contextlib

import pytest
from llmgate_keys import Keys, writing
from llmgate_keys.records import Actor, Grant
from sqlalchemy import text

from llmgate import hookimpl
from llmgate.testing import rig
from tests.postgresql import engine_for, postgresql  # noqa: F401 (a fixture)

FIXED_KEYS = [{"name": "ops", "key": "ops", "role": "admin"}, {"name": "prom", "key": "prom", "role": "viewer"}]


class Login:
    """A host's own login. It also shows what the gateway takes a caller to be."""

    def __init__(self):
        self.people, self.last = {}, None

    @hookimpl
    def authenticate(self, call):
        return self.people.get(call.headers.get("x-api-key"))

    @hookimpl
    def rewrite(self, call):
        self.last = call.caller
        return call


class EmptyDatabase:
    def __init__(self, url, folder):
        self.url, self.folder, self.is_sqlite = url, folder, url.startswith("sqlite")
        self.engine = engine_for(url)

    def sql(self, statement):
        with self.engine.connect() as connection:
            result = connection.execute(text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None

    def open(self):
        return contextlib.closing(Keys(self.url).database(self.folder))

    def create(self, name):
        with self.open() as database, database.writing() as connection:
            return writing.create(connection, Actor("test"), Grant(name=name))

    def config(self, before="", after=""):
        path = self.folder / "llmgate.toml"
        path.write_text(f"{before}\n[[plugins]]\nuse = 'keys'\nurl = '{self.url}'\n{after}")
        return path

    @contextlib.asynccontextmanager
    async def gateway(self, plugins=(), teams=None, **options):
        login, keys = Login(), {"use": "keys", "url": self.url, **options}
        listed = [keys, {"use": "auth", "keys": FIXED_KEYS}, login, *plugins]
        async with rig(plugins=listed, directory=self.folder, teams=teams or {}) as test:
            yield KeysRig(test, login)


class KeysRig:
    def __init__(self, test, login):
        self._test, self.login = test, login

    def __getattr__(self, name):
        return getattr(self._test, name)

    async def ask(self, method, path, key="ops", **options):
        return await self.client.request(method, path, headers={"x-api-key": key}, **options)

    async def ok(self, method, path, key="ops", **options):
        reply = await self.ask(method, path, key, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def refusal(self, method, path, key="ops", **options):
        reply = await self.ask(method, path, key, **options)
        return reply.status_code, reply.json()["error"]["code"]

    async def create(self, name="ann", **fields):
        return await self.ok("POST", "/admin/keys", json={"name": name, **fields})

    async def status_of(self, key):
        return (await self.chat(headers={"authorization": f"Bearer {key}"})).status_code

    async def health(self):
        return (await self.gateway.status())["keys"]


@pytest.fixture
def sqlite(tmp_path):
    return EmptyDatabase(f"sqlite:///{tmp_path / 'keys.db'}", tmp_path)


@pytest.fixture
def remote(postgresql, tmp_path):  # noqa: F811
    return EmptyDatabase(postgresql.new_schema(), tmp_path)


@pytest.fixture(params=["sqlite", "remote"], ids=["sqlite", "postgresql"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def eventually():
    """As `until`, for a condition that must be awaited."""

    async def wait(ask, wanted, seconds=20):
        async with asyncio.timeout(seconds):
            while await ask() != wanted:
                await asyncio.sleep(0.02)

    return wait
