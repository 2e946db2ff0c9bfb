"""How a worker learns of changes, what that costs, and what it does when it cannot."""

import asyncio
import contextlib
import json
import logging
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
from llmgate_keys import reading, secret, service, tables, writing
from llmgate_keys.records import Actor, Grant
from msgspec.structs import asdict, replace
from sqlalchemy import Engine, event

from llmgate import GatewayError
from llmgate.testing import Answer, chat_body, until


def wrong_key():
    return secret.new_secret(secret.new_id())


@contextlib.contextmanager
def statements():
    def note(connection, cursor, statement, parameters, context, many):
        seen.append((statement, parameters))

    seen = []
    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(Engine, "before_cursor_execute", note)


def fill(database, count):
    """Copies the latest key until there are that many."""
    with database.open() as opened, opened.writing() as connection:
        [key], change = reading.find_keys(connection, limit=1), reading.latest_change(connection)
        numbers = range(change.number + 1, count + 1)
        made = [replace(key, id=f"{n:016x}", name=f"n{n}", first_change=n, last_change=n) for n in numbers]
        connection.execute(tables.keys.insert(), [one.row() for one in made])
        connection.execute(tables.changes.insert(), [asdict(replace(change, number=n)) for n in numbers])
    database.sql("ANALYZE keys_keys")
    database.sql("ANALYZE keys_changes")


async def test_a_key_from_one_worker_works_at_once_on_another(database):
    async with database.gateway() as one, database.gateway() as two:
        for _ in range(3):
            key, text = await asyncio.to_thread(database.create, "ann")
            assert await two.status_of(text) == 200
        assert await two.status_of((await one.ok("POST", f"/admin/keys/{key.id}/rotate"))["key"]) == 200


async def test_known_keys_and_other_kinds_of_key_make_no_query(sqlite, monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 3600)
    _, text = sqlite.create("ann")
    async with sqlite.gateway() as test:
        with statements() as seen:
            assert [await test.status_of(key) for key in (text, "ops", "sk-wrong") * 10] == [200, 200, 401] * 10
            assert len(await test.gateway.callers("ann")) == 1
        assert seen == []


async def test_wrong_keys_share_polls_that_are_limited_in_rate(sqlite):
    async with sqlite.gateway() as test:
        began = time.monotonic()
        with statements() as seen:
            assert set(await asyncio.gather(*(test.status_of(wrong_key()) for _ in range(200)))) == {401}
            assert [await test.status_of(wrong_key()) for _ in range(5)] == [401] * 5
        polls = sum("keys_changes" in statement for statement, _ in seen)
        assert 0 < polls <= (time.monotonic() - began) / service.SHORTEST_PAUSE + 1


async def test_a_call_runs_the_same_lines_with_ten_thousand_keys_as_with_ten(sqlite):
    def trace(frame, kind, argument):
        lines[-1] += 1
        return trace

    (_, text), lines = sqlite.create("ann"), []
    call = SimpleNamespace(offered_keys=lambda: [text.encode()])
    for count in (10, 10_000):
        fill(sqlite, count)
        async with sqlite.gateway() as test:
            assert (await test.health())["cached_keys"] == count
            plugin = next(plugin.instance for plugin in test.gateway.plugins if plugin.name == "keys")
            lines.append(0)
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                callers = [plugin.authenticate(call), *await plugin.callers("ann", test.gateway)]
            finally:
                sys.settrace(before)
            assert [caller.name for caller in callers] == ["ann", "ann"]
    assert lines[0] == lines[1] > 0


def rows_read(plan):
    own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0) if "Relation Name" in plan else 0
    return own + sum(map(rows_read, plan.get("Plans", ())))


def work_of(database, queries):
    """The steps of SQLite's virtual machine, or the rows that PostgreSQL reads."""
    with database.engine.connect() as connection:
        if not database.is_sqlite:
            plans = [connection.exec_driver_sql(f"EXPLAIN (ANALYZE, FORMAT JSON) {q}", p).scalar() for q, p in queries]
            return sum(rows_read(plan[0]["Plan"]) for plan in plans)
        steps = []
        connection.connection.driver_connection.set_progress_handler(lambda: steps.append(1), 1)
        for query in queries:
            connection.exec_driver_sql(*query).all()
        return len(steps)


def test_a_poll_costs_no_more_with_ten_thousand_keys_than_with_ten(database):
    database.create("ann")
    costs = []
    for count in (10, 10_000):
        fill(database, count)
        with database.open() as opened, opened.writing() as connection:
            seen = reading.latest_change(connection)
            with statements() as idle:
                assert reading.since(connection, seen).keys == []
            key, _ = writing.create(connection, Actor("test"), Grant(name="bob"))
            with statements() as busy:
                assert reading.since(connection, seen).keys == [key]
        costs.append((len(idle), len(busy), work_of(database, idle), work_of(database, busy)))
    print(costs)
    assert all(0 < many <= few for few, many in zip(*costs, strict=True)), costs


async def test_a_change_that_commits_late_or_rolls_back_hides_no_other(remote, eventually):
    def revoke(connection, key):
        writing.revoke(connection, Actor("test"), key)

    def revoke_alone(key):
        with opened.writing() as connection:
            revoke(connection, key)

    (slow, _), (quick, _), (kept, _) = [remote.create("ann") for _ in range(3)]
    async with remote.gateway() as test:
        with remote.open() as opened:
            with pytest.raises(KeyError), opened.writing() as connection:
                revoke(connection, kept)
                raise KeyError
            with opened.writing() as connection:
                revoke(connection, slow)
                second = asyncio.create_task(asyncio.to_thread(revoke_alone, quick))
                await until(lambda: remote.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
                assert await test.status_of(wrong_key()) == 401  # So a poll has come between the two.
            await second
        await eventually(lambda: test.gateway.callers("ann"), [kept.caller(kept.id)])


async def test_a_database_that_is_restored_from_a_backup_is_read_again(sqlite, eventually):
    _, old = sqlite.create("ann")
    shutil.copy(file := sqlite.folder / "keys.db", backup := sqlite.folder / "backup.db")
    _, lost = sqlite.create("bob")
    _, new = type(sqlite)(f"sqlite:///{backup}", sqlite.folder).create("cat")  # It has the same number as bob's.
    async with sqlite.gateway() as test:
        assert await test.status_of(lost) == 200
        backup.replace(file)
        await eventually(lambda: test.status_of(lost), 401)
        assert [await test.status_of(key) for key in (old, new)] == [200, 200]


@contextlib.asynccontextmanager
async def outage(postgresql):
    await asyncio.to_thread(postgresql.crash)
    try:
        yield
    finally:
        await asyncio.to_thread(postgresql.start)


async def test_in_an_outage_known_keys_work_until_max_stale_and_no_key_is_called_wrong(
    postgresql, remote, eventually, caplog
):
    caplog.set_level(logging.DEBUG)
    _, text = remote.create("ann")
    async with remote.gateway() as test, remote.gateway(max_stale=2) as strict:
        async with outage(postgresql):
            assert await test.refusal("GET", "/v1/models", wrong_key()) == (503, "keys_unavailable")
            refused = await test.ask("POST", "/admin/keys", json={"name": "bob"})
            assert refused.status_code == 503 and "retry-after" in refused.headers and "127.0.0.1" not in refused.text
            await eventually(lambda: strict.status_of(text), 503)
            assert [await test.status_of(key) for key in (text, "ops", "sk-wrong")] == [200, 200, 401]
            health = await test.health()
        await eventually(lambda: strict.status_of(text), 200)
        await eventually(lambda: test.status_of(wrong_key()), 401)
    assert not health["available"] and "cannot be used" in health["error"] and "database is back" in caplog.text
    assert "pa55" not in caplog.text + health["error"]


async def test_a_start_without_the_database_refuses_with_503_and_calls_no_key_revoked(postgresql, remote, eventually):
    _, text = remote.create("ann")
    async with contextlib.AsyncExitStack() as stack:
        async with outage(postgresql):
            test = await stack.enter_async_context(remote.gateway())
            assert [await test.status_of(key) for key in (text, "ops")] == [503, 200]
            with pytest.raises(GatewayError, match="cannot check keys"):
                await test.gateway.callers("ann")
            assert "cannot be used" in "".join(await test.gateway.check())
        await eventually(lambda: test.status_of(text), 200)


async def test_a_locked_database_delays_no_known_key(database, eventually):
    _, text = database.create("ann")
    async with database.gateway(timeout=1) as test:
        with database.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN EXCLUSIVE" if database.is_sqlite else "BEGIN; LOCK keys_changes")
            unknown = asyncio.create_task(test.status_of(wrong_key()))
            assert (await test.status_of(text), await unknown, await test.status_of(text)) == (200, 503, 200)
            connection.exec_driver_sql("ROLLBACK")
        await eventually(lambda: test.status_of(wrong_key()), 401)


async def test_a_batch_job_waits_out_an_outage(sqlite, eventually, caplog):
    async def status():
        return (await test.ok("GET", f"/v1/batches/{job['id']}", text))["status"]

    (_, text), chat = sqlite.create("ann"), "/v1/chat/completions"
    line = json.dumps({"custom_id": "a", "url": chat, "body": chat_body()}).encode()
    async with sqlite.gateway([{"use": "batches", "min_free_bytes": 0}], max_stale=2) as test:
        test.servers[0].script(Answer(hold=asyncio.Event()))
        file = await test.ok("POST", "/v1/files", text, files={"file": line}, data={"purpose": "batch"})
        body = {"input_file_id": file["id"], "endpoint": chat, "completion_window": "24h"}
        job = await test.ok("POST", "/v1/batches", text, json=body)
        await until(lambda: test.servers[0].active)
        sqlite.sql("UPDATE keys_version SET version_num = '2'")
        await until(lambda: "will be tried again" in caplog.text)
        sqlite.sql("UPDATE keys_version SET version_num = '1'")
        await eventually(lambda: test.status_of(text), 200)
        await eventually(status, "completed", 60)
