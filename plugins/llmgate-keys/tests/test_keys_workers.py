"""Four gateway processes, on Redis and PostgreSQL."""

import asyncio
import contextlib
import json
import re
import shutil
import sys
import time

import pytest

from benchmarks.processes import free_port
from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, serve, until

CHAT = "/v1/chat/completions"


async def start(stack, ready, *command):
    """Returns a function that waits for the line which says that the process is ready."""

    async def stop():
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

    async def wait():
        while not (found := re.search(ready, line := (await process.stdout.readline()).decode())):
            assert line, "the process did not start"
        return found

    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    stack.push_async_callback(stop)
    return wait


@pytest.fixture
async def workers(remote):
    """A client for each. They start at once, so they race to migrate a database that the ledger shares."""
    if (redis := shutil.which("redis-server") or shutil.which("valkey-server")) is None:
        pytest.skip("needs redis-server or valkey-server on PATH: apt-get install redis-server")
    async with contextlib.AsyncExitStack() as stack:
        server, port = SimulatedServer(slots=8), str(free_port())
        backend = await stack.enter_async_context(serve(server, lifespan="off"))
        options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", remote.folder]
        await (await start(stack, "Ready to accept", redis, *options))()
        others = f"""
            [[plugins]]
            use = "auth"
            keys = [{{ name = "ops", key = "ops", role = "admin" }}]
            [[plugins]]
            use = "redis"
            url = "redis://127.0.0.1:{port}"
            timeout = 20
            [[plugins]]
            use = "ledger"
            url = "{remote.url}"
            prices.sim = {{ input = 0, output = 1 }}
            [[plugins]]
            use = "batches"
            min_free_bytes = 0
            """
        config = remote.config(f'backends = ["{backend.url}"]', f"timeout = 30\n{others}")
        command = [sys.executable, "-m", "llmgate", "serve", "--config", config, "--port", "0"]
        waits = [await start(stack, r"serving at (\S+)/v1", *command) for _ in range(4)]
        clients = [loopback_client((await wait())[1], headers={"x-api-key": "ops"}) for wait in waits]
        yield server, [await stack.enter_async_context(client) for client in clients]


async def test_a_revocation_reaches_four_workers_within_two_seconds_and_stops_only_that_keys_jobs(workers, eventually):
    server, clients = workers

    async def ask(worker, method, path, key="ops", **options):
        reply = await clients[worker].request(method, path, headers={"x-api-key": key}, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def statuses(key):
        replies = await asyncio.gather(*(client.get("/v1/models", headers={"x-api-key": key}) for client in clients))
        return [reply.status_code for reply in replies]

    async def start_job(key):
        line = json.dumps({"custom_id": "a", "url": CHAT, "body": chat_body()})
        file = await ask(1, "POST", "/v1/files", key, files={"file": line.encode()}, data={"purpose": "batch"})
        body = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
        return (await ask(2, "POST", "/v1/batches", key, json=body))["id"]

    async def outcome(job):
        batch = await ask(3, "GET", f"/v1/batches/{job}", rotated["key"])
        return batch["status"], [error["code"] for error in (batch.get("errors") or {}).get("data", ())]

    doomed, kept = [await ask(0, "POST", "/admin/keys", json={"name": "ann", "team": "ml"}) for _ in range(2)]
    assert await statuses(doomed["key"]) == [200] * 4
    hold = asyncio.Event()
    server.script(Answer(hold=hold), Answer(hold=hold))
    stopped, continued = await start_job(doomed["key"]), await start_job(kept["key"])
    await until(lambda: server.active == 2, 30)
    rotated = await ask(1, "POST", f"/admin/keys/{kept['id']}/rotate")
    assert await statuses(rotated["key"]) == [200] * 4

    began = time.monotonic()
    await ask(0, "DELETE", f"/admin/keys/{doomed['id']}")
    await eventually(lambda: statuses(doomed["key"]), [401] * 4, seconds=2)
    print(f"Every worker refused the key after {time.monotonic() - began:.2f} s.")

    await eventually(lambda: outcome(stopped), ("failed", ["owner_revoked"]))
    hold.set()
    await eventually(lambda: outcome(continued), ("completed", []))
