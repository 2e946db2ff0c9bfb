"""Each test that takes `database` runs on SQLite, and on a PostgreSQL server that the tests start."""

import asyncio
import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from llmgate_keys import Keys, writing
from llmgate_keys.records import Actor, Grant
from sqlalchemy import NullPool, create_engine, text

from llmgate import hookimpl
from llmgate.testing import rig

PASSWORD = "pa55-of-the-keys"
FIXED_KEYS = [{"name": "ops", "key": "ops", "role": "admin"}, {"name": "prom", "key": "prom", "role": "viewer"}]


class PostgreSQL:
    def __init__(self, programs, home):
        self._programs, self._home, self._names = programs, home, itertools.count()
        self._user = {}
        if os.geteuid() == 0:  # It refuses to run as root.
            import pwd

            users = {user.pw_name: user for user in pwd.getpwall()}
            user = users.get("postgres") or users["nobody"]
            self._user = {"user": user.pw_uid, "group": user.pw_gid}
            os.chown(home, user.pw_uid, user.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (home / "password").write_text(PASSWORD)
        (home / "password").chmod(0o644)
        self._run("initdb", "-Ddata", "-Ullmgate", "--pwfile=password", "-Amd5", "-EUTF8", "--locale=C", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")

    def url(self, database):
        return f"postgresql://llmgate:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_schema(self):
        """As empty as a new database, and far quicker to make."""
        name = f"test_{next(self._names)}"
        self.execute(f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}?options=-csearch_path%3D{name}"

    def execute(self, statement):
        with engine_for(self.url("postgres")).connect() as connection:
            connection.execute(text(statement))

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments]
        done = subprocess.run(command, cwd=self._home, capture_output=True, text=True, **self._user)
        assert done.returncode == 0, done.stdout + done.stderr


def engine_for(url):
    url = url.replace("postgresql:", "postgresql+psycopg:")
    return create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")


@pytest.fixture(scope="session")
def postgresql():
    pytest.importorskip("psycopg", reason="needs psycopg: pip install -r plugins/llmgate-keys/requirements-dev.txt")
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None or os.name != "posix":
        pytest.skip("needs PostgreSQL's initdb, on PATH or in /usr/lib/postgresql: apt-get install postgresql")
    with tempfile.TemporaryDirectory() as home:  # Not pytest's folder, which another user cannot enter.
        server = PostgreSQL(Path(found).resolve().parent, Path(home))
        server.start()
        try:
            yield server
        finally:
            server.crash()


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
def remote(postgresql, tmp_path):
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
