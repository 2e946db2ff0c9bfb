"""Several gateway processes on one database."""

import asyncio
import contextlib
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import httpx
import pytest
from llmgate_ledger import money, reserving, top_ups

from benchmarks.processes import free_port
from llmgate import Caller, Gateway
from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, serve, until

FIVE = "one two three four five"
CHAT = "/v1/chat/completions"


@contextlib.asynccontextmanager
async def workers(config, count):
    """Each is a process and a client. They start at once, so they race to migrate."""

    async def address(process):
        while not (found := re.search(rb"serving at (\S+)/v1", line := await process.stdout.readline())):
            assert line, "the worker did not start"
        return found[1].decode()

    async def kill(process):
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

    command = [sys.executable, "-m", "llmgate", "serve", "--config", config, "--port", "0"]
    async with contextlib.AsyncExitStack() as stack:
        processes = []
        for _ in range(count):
            processes.append(await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE))
            stack.push_async_callback(kill, processes[-1])
        clients = [loopback_client(await address(process), headers={"x-api-key": "ann"}) for process in processes]
        yield processes, [await stack.enter_async_context(client) for client in clients]


def credit(database, amount):
    with database.store() as store, store.database.writing() as connection:
        top_ups.credit(connection, "ann", amount * money.ONE, "ops")


@pytest.mark.slow
async def test_after_calls_at_once_from_several_workers_and_a_crash_balances_equal_their_entries(database):
    chance, whole, statuses = random.Random(7), set(), Counter()

    async def call(client, key, stream, leaves):
        body = chat_body(max_tokens=8, stream=stream)
        with contextlib.suppress(httpx.TransportError):
            async with client.stream("POST", CHAT, json=body, headers={"x-api-key": key}) as reply:
                statuses[reply.status_code] += 1
                if reply.status_code == 200 and not leaves:
                    await reply.aread()
                    whole.add(reply.headers["x-request-id"])

    async def keep_calling(client, key):
        for _ in range(20):
            await call(client, key, stream=chance.random() < 0.5, leaves=chance.random() < 0.2)

    async with serve(SimulatedServer(answer=FIVE, slots=64, decode_rate=500), lifespan="off") as backend:
        config = database.config("callers.ann.prepaid = true\nlease = 2", f'"{backend.url}"')
        async with workers(config, 3) as (processes, clients):
            credit(database, 500)
            calls = asyncio.gather(
                *(keep_calling(c, key) for c in clients for key in ("ann", "ann", "ann", "ann", "bob"))
            )
            await until(lambda: len(whole) > 40, 60)
            processes[0].kill()
            await calls
            await until(lambda: not database.sql("SELECT * FROM ledger_reservations"), 60)
            wallet = (await clients[1].get("/v1/wallet/balance")).json()

    charged = dict(database.sql("SELECT id, -amount FROM ledger_entries WHERE kind = 'call'"))
    assert set(statuses) == {200, 402}
    assert {charged[call_id] for call_id in whole} == {5 * money.ONE}
    [(total,)] = database.sql("SELECT sum(amount) FROM ledger_entries WHERE caller = 'ann'")
    assert 0 <= total < 500 * money.ONE and wallet["balance"] == money.show(int(total))
    assert database.discrepancies() == []


@pytest.mark.slow
async def test_a_killed_workers_ended_calls_are_charged_and_its_running_ones_come_free(database):
    server = SimulatedServer(answer=FIVE)
    server.script(Answer(hold=asyncio.Event()), Answer(FIVE, hold=(hold := asyncio.Event())))
    async with serve(server, lifespan="off") as backend:
        async with workers(database.config("prepaid = true", f'"{backend.url}"'), 1) as ([process], [client]):
            credit(database, 100)
            running = asyncio.create_task(client.post(CHAT, json=chat_body(max_tokens=60)))
            await until(lambda: server.active == 1, 30)
            ending = asyncio.create_task(client.post(CHAT, json=chat_body(max_tokens=30)))
            await until(lambda: server.active == 2, 30)
            with database.stalled():
                hold.set()
                assert (await ending).status_code == 200
                process.kill()
                await process.wait()
            with pytest.raises(httpx.TransportError):
                await running
    assert database.sql("SELECT count(*) FROM ledger_reservations") == [(2,)]
    async with database.gateway(prepaid=True, lease=2) as test:
        await until(lambda: not database.sql("SELECT * FROM ledger_reservations"), 30)
        assert await test.wallet() == (95, 5, 0)


@pytest.fixture
async def redis(tmp_path):
    """A client of a server of its own, and that server's URL."""
    pytest.importorskip("llmgate_redis")
    from redis import ConnectionError, Redis

    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("needs redis-server or valkey-server on PATH: apt-get install redis-server")

    def answers():
        with contextlib.suppress(ConnectionError):
            return client.ping()

    port = free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server, Redis("127.0.0.1", port, protocol=2) as client:
        try:
            await until(answers, 30)
            yield client, f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.slow
async def test_members_calling_four_workers_at_once_cannot_pass_their_teams_budget(remote, redis):
    client, url = redis
    members = {f"{team}-{number}": team for team in ("ml", "web") for number in range(3)}
    keys = ", ".join(f'{{ name = "{name}", key = "{name}", team = "{team}" }}' for name, team in members.items())
    server = SimulatedServer(answer=Answer(FIVE, hold=(hold := asyncio.Event())), slots=64)
    statuses = Counter()

    async def call(worker, name, **fields):
        reply = await worker.post(CHAT, json=chat_body(**fields), headers={"x-api-key": name})
        statuses[members[name], reply.status_code] += 1
        return reply.status_code

    async def spend_the_rest(worker, name):
        while await call(worker, name) == 200:
            pass

    async with serve(server, lifespan="off") as backend:
        (config := remote.folder / "llmgate.toml").write_text(
            f"""
            backends = [{{ url = "{backend.url}", slots = 64 }}]
            plugins = [
                {{ use = "auth", keys = [{keys}] }},
                {{ use = "redis", url = "{url}", timeout = 20 }},
                {{ use = "log", enabled = false }},
            """
            f"""    {{ use = "ledger", url = "{remote.url}", timeout = 60, max_output = 5, """
            """teams."*".monthly_budget = 103, prices.sim = { input = 0, output = 1_000_000 } }]"""
        )
        async with workers(config, 4) as (_, clients):
            await until(lambda: client.zcard("llmgate:1:workers") == 4, 60)
            pairs = [(worker, name) for worker in clients for name in members]
            calls = asyncio.gather(*(call(*pair, max_tokens=8, stream=bool(n % 2)) for n in range(3) for pair in pairs))
            await until(lambda: server.active + statuses.total() == 72, 90)
            assert (server.active, statuses) == (24, {("ml", 402): 24, ("web", 402): 24})
            hold.set()
            await calls
            await until(lambda: not remote.sql("SELECT * FROM ledger_reservations"), 60)
            await asyncio.gather(*(spend_the_rest(*pair) for pair in pairs))
            await until(lambda: not remote.sql("SELECT * FROM ledger_reservations"), 60)

    assert {status for _, status in statuses} == {200, 402}
    assert sum(min(request.json["max_tokens"], 5) for request in server.requests) == 2 * 103
    spending = remote.sql("SELECT team, -sum(amount), sum(waived) FROM ledger_entries GROUP BY team ORDER BY team")
    assert spending == [("ml", 103 * money.ONE, 0), ("web", 103 * money.ONE, 0)]
    assert remote.discrepancies() == []


def test_only_a_worker_that_stops_renewing_its_lease_is_taken_for_dead(database):
    watcher, other = reserving.Lease("watcher", max_missed=3), reserving.Lease("other", max_missed=3)
    with database.store() as store, store.database.writing() as connection:
        assert [(other.renew(connection), watcher.renew(connection)) for _ in range(10)] == [([], [])] * 10
        assert [watcher.renew(connection) for _ in range(3)] == [[], [], ["other"]]


async def test_a_running_call_keeps_its_price_and_reservation_across_a_reload(database):
    server = SimulatedServer(answer=FIVE)
    server.script(Answer(FIVE, hold=(hold := asyncio.Event())))

    async def call():
        async with gateway.submit(CHAT, chat_body(max_tokens=10), caller=Caller("ann")):
            pass

    async with serve(server, lifespan="off") as backend:
        config = database.config("prepaid = true", f'"{backend.url}"')
        async with (gateway := Gateway.from_toml(config)).lifespan():
            credit(database, 100)
            running = asyncio.create_task(call())
            await until(lambda: server.active)
            config.write_text(config.read_text().replace("1_000_000", "2_000_000"))
            await gateway.reload()
            assert database.sql("SELECT amount FROM ledger_reservations") == [(10 * money.ONE,)]
            await call()
            hold.set()
            await running
    assert database.sql("SELECT spent FROM ledger_accounts") == [(15 * money.ONE,)]
    assert database.sql("SELECT * FROM ledger_reservations") == []
