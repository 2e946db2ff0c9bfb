"""The real `llmgate serve --workers 4`, and a backend with a limit of 2."""

import asyncio
import collections
import contextlib
import os
import random
import signal
import time

import pytest

from llmgate.testing import Answer, chat_body, loopback_client, until
from tests.support import LLMGATE, serving, text_of

LEASE_SECONDS = 5
CHAT = "/v1/chat/completions"


def answer(body):
    """A call that will hang up never ends by itself."""
    endless = body["messages"][0]["content"] == "Leaving"
    return Answer("one two three four", delay=0.002, after=1, hold=asyncio.Event() if endless else None)


@pytest.fixture
async def four(store, cluster, tmp_path):
    """The server, and the gateway's URL."""
    server = await cluster.server(answer=answer, decode_rate=2000)
    (tmp_path / "llmgate.toml").write_text(
        f"""
        backends = [{{ url = "{cluster.sockets[0].url}", slots = 2 }}]
        plugins = [
            {{ use = "redis", url = "{store.url}", lease_seconds = {LEASE_SECONDS}, timeout = 20 }},
            {{ use = "log", enabled = false }},
        ]
        """
    )
    async with serving(*LLMGATE, "serve", "--workers", "4", "--drain", "1", cwd=tmp_path) as gateway:
        await until(lambda: store.client.zcard("llmgate:1:workers") == 4, 60)
        yield server, gateway.url


@contextlib.asynccontextmanager
async def connection_to(url, wanted=lambda worker: True):
    """A client with one open connection, and the process id of the worker at its other end."""
    async with asyncio.timeout(60):
        while True:
            client = loopback_client(url)
            if wanted(worker := (await client.get("/admin/status")).json()["worker"]):
                break
            await client.aclose()
    async with contextlib.aclosing(client):
        yield client, worker


async def run_load(url, count):
    """Every fifth call hangs up: at its first event, or wherever it is a moment after it was sent."""
    numbers, chance, served = iter(range(count)), random.Random(0), collections.Counter()

    async def leave(timeout):
        body = chat_body("Leaving", stream=True)
        with contextlib.suppress(TimeoutError):
            async with loopback_client(url) as client, asyncio.timeout(timeout):
                async with client.stream("POST", CHAT, json=body) as reply:
                    assert reply.status_code == 200

    async def caller(worker):
        async with connection_to(url, lambda found: found == worker) as (client, _):
            await everyone_ready.wait()
            for number in numbers:
                if number % 5 == 0:
                    await leave(chance.random() / 10 if number % 10 else None)
                else:
                    reply = await client.post(CHAT, json=chat_body(f"Call {number}", stream=True))
                    assert text_of(reply.content) == "one two three four"
                    served[worker] += 1

    workers = set()
    while len(workers) < 4:
        async with connection_to(url, lambda found: found not in workers) as (_, worker):
            workers.add(worker)
    everyone_ready = asyncio.Barrier(12)
    await asyncio.gather(*(caller(worker) for worker in workers for _ in range(3)))
    return served


@pytest.mark.slow
async def test_500_calls_with_hang_ups_peak_at_2_and_again_after_redis_restarts(four, store):
    server, url = four
    served = await run_load(url, 500)
    assert (server.peak, served.total(), len(served)) == (2, 400, 4)
    assert server.hang_ups >= 40
    assert min(served.values()) > 50
    await until(lambda: store.held() == store.queued_workers() == 0)

    hold = asyncio.Event()
    server.script(Answer(hold=hold))
    async with loopback_client(url) as client:
        survivor = asyncio.create_task(client.post(CHAT, json=chat_body(stream=True)))
        await until(lambda: server.active)
        store.kill()
        store.start()
        await until(lambda: store.client.zcard("llmgate:1:workers") == 4)
        assert store.held() == 1
        server.peak = 0
        assert (await run_load(url, 100)).total() == 80
        hold.set()
        assert (await survivor).content.endswith(b"data: [DONE]\n\n")
    assert server.peak == 2


@pytest.mark.slow
async def test_a_killed_workers_slots_return_within_the_lease_time(four, store):
    server, url = four
    server.script(Answer(hold=asyncio.Event()))
    async with connection_to(url) as (victims_client, victim), connection_to(url, lambda w: w != victim) as (client, _):
        lost = asyncio.create_task(victims_client.post(CHAT, json=chat_body(n=2)))
        await until(lambda: server.active == 2)
        assert store.held() == 2
        os.kill(victim, signal.SIGKILL)
        killed = time.time()
        await asyncio.gather(lost, return_exceptions=True)
        [holder] = [key.rpartition(":")[2] for key in store.client.keys("llmgate:1:held:*")]
        # The next lease renewal of any other worker, at most a second later, frees the slots.
        assert store.client.zscore("llmgate:1:workers", holder) / 1000 + 1 <= killed + LEASE_SECONDS + 0.01
        assert (await client.post(CHAT, json=chat_body(n=2))).status_code == 200
        assert not store.client.exists(f"llmgate:1:held:{holder}")
