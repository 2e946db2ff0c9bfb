import asyncio
import contextlib
import logging
import sqlite3
import sys
from urllib.parse import urlsplit

import pytest

from llmgate import Caller, cli
from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, until
from tests.support import listening

FIVE = "one two three four five"
BOB = {"x-api-key": "bob"}
ONLY_ANN = {"ann": {"prepaid": True}}


async def ride_out(test, outage):
    """Ann's stream began before the outage, and bob needs no database."""
    await test.fund(100)
    test.servers[0].script(Answer(FIVE, after=2, hold=(hold := asyncio.Event())))
    async with test.stream(max_tokens=10) as running, outage:
        hold.set()
        assert (await running.aread()).endswith(b"[DONE]\n\n")
        assert [(await test.chat(headers=BOB, stream=True)).status_code for _ in range(3)] == [200] * 3
        for refused in await asyncio.gather(test.chat(), test.client.get("/v1/wallet/balance")):
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "ledger_unavailable")
            assert "retry-after" in refused.headers and "127.0.0.1" not in refused.text
        await test.status_reaches(available=False, entries_waiting=5)
    await test.status_reaches(available=True, entries_waiting=0)
    assert [await test.wallet(key) for key in ("ann", "bob")] == [(95, 5, 0), (-15, 15, 0)]
    assert (await test.chat()).status_code == 200


async def test_a_locked_database_stalls_no_stream_and_loses_no_entry(database):
    @contextlib.asynccontextmanager
    async def outage():
        with database.stalled():
            yield

    async with database.gateway(SimulatedServer(answer=FIVE), callers=ONLY_ANN, timeout=2) as test:
        await ride_out(test, outage())
    assert database.discrepancies() == []


async def test_a_server_that_crashes_and_returns_loses_no_entry_and_shows_no_password(postgresql, remote, caplog):
    @contextlib.asynccontextmanager
    async def outage():
        await asyncio.to_thread(postgresql.crash)
        try:
            yield
            seen.append((await test.ask("GET", "/admin/status", "ops")).text)
        finally:
            await asyncio.to_thread(postgresql.start)

    seen = []
    caplog.set_level(logging.DEBUG)
    async with remote.gateway(SimulatedServer(answer=FIVE), callers=ONLY_ANN) as test:
        await ride_out(test, outage())
    assert "cannot be used" in seen[0] and "database is back" in caplog.text
    assert urlsplit(remote.url).password not in seen[0] + caplog.text


@contextlib.asynccontextmanager
async def relay(port):
    """Yields its own port, and an event without which no byte passes."""
    flowing = asyncio.Event()

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                await flowing.wait()
                writer.write(data)

    async def connected(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(far_writer):
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    flowing.set()
    async with listening(connected) as own_port:
        yield own_port, flowing


@pytest.mark.slow
async def test_a_server_that_goes_silent_holds_up_neither_calls_nor_the_stop(postgresql, remote):
    @contextlib.asynccontextmanager
    async def outage():
        flowing.clear()
        yield
        flowing.set()

    options = {"callers": ONLY_ANN, "timeout": 2, "spool": "spool.db"}
    async with relay(postgresql.port) as (port, flowing):
        url = remote.url.replace(f":{postgresql.port}/", f":{port}/")
        async with remote.gateway(SimulatedServer(answer=FIVE), url=url, **options) as test:
            await ride_out(test, outage())
            flowing.clear()
            await test.chat(headers=BOB)
    async with remote.gateway(**options) as test:
        assert await test.wallet("bob") == (-20, 20, 0)


@pytest.mark.slow
async def test_a_process_exits_while_a_silent_server_holds_its_threads(postgresql, remote):
    async with relay(postgresql.port) as (port, flowing):
        remote.url = remote.url.replace(f":{postgresql.port}/", f":{port}/")
        config = remote.config("prepaid = true\ntimeout = 2")
        command = [sys.executable, "-m", "llmgate", "serve", "--config", config, "--port", "0"]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        try:
            url = (await process.stdout.readuntil(b"/v1")).split()[-1].decode()
            async with loopback_client(url, headers=BOB) as client:
                flowing.clear()
                assert (await client.get("/wallet/balance")).status_code == 503
            process.terminate()
            await asyncio.wait_for(process.wait(), 20)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def test_a_gateway_starts_without_its_database_and_a_later_one_posts_its_entries(remote, caplog, capsys):
    right, remote.url = remote.url, remote.url.replace(urlsplit(remote.url).password, "wr0ng%2Fs3cret")
    async with remote.gateway(SimulatedServer(answer=FIVE)) as test:
        assert (await test.chat()).status_code == 200
        status = await test.status_reaches(available=False, entries_waiting=1)
    assert await asyncio.to_thread(cli.main, ["ledger", "usage", "-c", str(remote.config())]) == 1
    for said in (status["problem"], caplog.text, capsys.readouterr().err):
        assert "password authentication failed" in said and "s3cret" not in said
    async with remote.gateway(url=right) as test:
        assert await test.wallet() == (-5, 5, 0)


async def test_an_entry_that_is_posted_again_is_not_charged_again(database):
    async with database.gateway(SimulatedServer(answer=FIVE), spool="spool.db") as test:
        with database.store(spool=database.folder / "spool.db") as store:
            with database.stalled():
                await test.chat()
                await until(lambda: store.spool.count())
                entries = list(store.spool.oldest(10).values())
            assert await test.wallet() == (-5, 5, 0)
            store.append(entries * 2)  # As after a crash between the database's commit and the spool's.
        assert await test.wallet() == (-5, 5, 0)
        await test.status_reaches(entries_waiting=0, entries_posted=1)


async def test_entries_reach_the_database_even_when_the_spool_takes_none(sqlite, caplog):
    async with sqlite.gateway(SimulatedServer(answer=FIVE), spool="spool.db") as test:
        with contextlib.closing(sqlite3.connect(sqlite.folder / "spool.db")) as spool:
            spool.execute("CREATE TRIGGER no_room BEFORE INSERT ON spool BEGIN SELECT RAISE(ABORT, 'disk full'); END")
        assert (await test.chat()).status_code == 200
        assert await test.wallet() == (-5, 5, 0)
    assert "Entries wait in memory" in caplog.text and "disk full" in caplog.text


async def test_a_call_that_ends_after_the_stop_still_gets_an_entry(sqlite):
    async with sqlite.gateway(SimulatedServer(answer=FIVE)) as test:
        async with test.gateway.submit("/v1/chat/completions", chat_body(), caller=Caller("ann")):
            await test.gateway.stop()
    async with sqlite.gateway() as test:
        assert await test.wallet() == (-5, 5, 0)
