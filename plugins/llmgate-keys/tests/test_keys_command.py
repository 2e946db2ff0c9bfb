import asyncio
import json
import logging
import stat

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from llmgate_keys import Keys, tables

from llmgate import ConfigError, Gateway, cli
from llmgate.testing import until


@pytest.fixture
def keys(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert cli.main(["keys", *line.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in line else printed.out

    return run


async def test_the_first_admin_key_is_made_with_no_gateway_in_a_file_that_only_its_owner_reads(keys, tmp_path):
    (tmp_path / "llmgate.toml").write_text('plugins = ["keys"]')
    assert "llmgate keys create" in "".join(await Gateway.from_toml("llmgate.toml").check())
    assert "there is no key database" in keys("list", 1) and not (tmp_path / "keys.db").exists()
    secret = keys("create ops --role admin").strip()
    assert stat.S_IMODE((tmp_path / "keys.db").stat().st_mode) == 0o600
    async with (gateway := Gateway.from_toml("llmgate.toml")).lifespan():
        assert [(one.admin, one.key_id) for one in await gateway.callers("ops")] == [(True, secret.split("_")[1])]
        assert "keys:" not in "".join(await gateway.check())


async def test_each_action_reaches_a_running_gateway_and_its_log(database, keys, eventually, caplog):
    caplog.set_level(logging.INFO, "llmgate")
    database.config()
    async with database.gateway() as test:
        flags = "--team ml --model sim --tag a=b=c --limit calls_at_once=2 --weight 3 --priority 1 --expires-in 2d"
        made = keys(f"create ann {flags} --label laptop --json")
        assert await test.status_of(made["key"]) == 200
        last = test.login.last
        assert (last.team, last.tags, last.limits, last.weight) == ("ml", {"a": "b=c"}, {"calls_at_once": 2}, 3)
        rotated = keys(f"rotate {made['id']} --overlap 1h").strip()
        assert [await test.status_of(key) for key in (rotated, made["key"])] == [200, 200]
        assert keys(f"expire {made['id']} --never --json")[0]["expires_at"] is None
        assert keys("list --team ml").split()[8:] == [made["id"], "ann", "ml", "user", "active", "false", "-", "laptop"]
        keys("revoke --name ann")
        await eventually(lambda: test.status_of(rotated), 401)
        await until(lambda: f"revoke {made['id']}" in caplog.text)
    assert keys("list --json") == [] and "revoked" in keys("list --all") == keys(f"revoke {made['id']}")
    changes = keys("changes --name ann --json")
    assert [one["action"] for one in changes] == ["revoke", "expire", "rotate", "create"]
    assert changes[0]["actor"].endswith("(command line)") and rotated not in keys("changes")


def test_mistakes_name_their_cause(sqlite, keys):
    sqlite.config()
    assert "List `ledger`" in keys("create ann --monthly-budget 5", 2)
    assert "calls_per_minute" in keys("create ann --limit rpm=5", 2)
    assert "weight" in keys("create ann --weight nan", 2)
    assert "name must be printable" in keys("create a\udcff", 2)  # Bytes that are not UTF-8.
    secret = keys("create ann").strip()
    assert "No key has that id" in (error := keys(f"revoke {secret}", 2)) and secret not in error
    (sqlite.folder / "llmgate.toml").write_text("")
    assert 'use = "keys"' in keys("list", 2)


@pytest.mark.parametrize("url", ["mysql://u:secret@h/d", "sqlite://", "postgresql://u:secret@x@h/d", "secret"])
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="`url`") as error:
        Keys(url)
    assert "secret" not in str(error.value)


async def test_a_file_that_cannot_be_a_database_stops_the_start(tmp_path):
    (tmp_path / "text").write_text("not a database" * 20)
    for path in ("text", "missing/keys.db"):
        with pytest.raises(ConfigError, match="cannot be used"):
            await Gateway([], [Keys(f"sqlite:///{path}")], directory=tmp_path).start()


async def test_the_migrations_make_the_tables_once_however_many_start_at_once(database):
    await asyncio.gather(*(asyncio.to_thread(database.create, "ann") for _ in range(4)))
    assert database.sql("SELECT number FROM keys_changes ORDER BY number") == [(1,), (2,), (3,), (4,)]
    with database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "keys_version"})
        assert compare_metadata(context, tables.metadata) == []


async def test_a_newer_format_is_refused(database, keys):
    database.create("ann")
    database.sql("UPDATE keys_version SET version_num = '2'")
    with pytest.raises(ConfigError, match="has format 2"):
        await Gateway.from_toml(database.config()).start()
    assert "Install a newer llmgate-keys" in keys("create bob", 2)
    assert database.sql("SELECT name FROM keys_keys") == [("ann",)]


def test_other_commands_know_the_stored_keys(keys, tmp_path, capsys):
    (tmp_path / "llmgate.toml").write_text('plugins = ["keys"]\nbackends = [{ url = "127.0.0.1:9", models = ["m"] }]')
    keys("create ann --model other")
    cli.main(["explain", "--caller", "ann", "--model", "m"])
    assert "may not use the model" in "".join(capsys.readouterr())
    (tmp_path / "keys.db").write_text("not a database" * 100)
    assert cli.main(["explain", "--caller", "ann", "--model", "m"]) != 0
    assert "llmgate: " in capsys.readouterr().err
