"""A PostgreSQL server that the tests start, for the distributions that have a database."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine, text

PASSWORD = "pa55-of-the-tests"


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
    pytest.importorskip("psycopg", reason="needs psycopg: pip install -r plugins/llmgate-ledger/requirements-dev.txt")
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
