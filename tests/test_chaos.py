"""Every feature at once, while servers die, freeze and garble, clients leave and stall, and the pool changes."""

import asyncio
import contextlib
import itertools
import json
import logging
import random
import re
import shutil
from collections import Counter
from decimal import Decimal

import psutil
import pytest

from benchmarks.processes import Process, free_port, running
from llmgate import Gateway
from llmgate.testing import Answer, Recorder, Refusal, Rig, SimulatedServer, chat_body, loopback_client, serve, until
from tests.support import chunks_of

CLIENTS, CALLS = 10, 40
CALLERS = ("ann", "bob", "cy")
OPS = {"x-api-key": "ops"}
CONFIG = """
plugins = [
    {{ use = "auth", keys = [{keys}, {{ name = "ops", key = "ops", admin = true }}] }},
    {{ use = "prefix", rules = [{{ match = "local/", all_backends = true }}] }},
    {{ use = "limits", calls_at_once = {changing}, tokens_per_minute = 100_000_000 }},
    {{ use = "ledger", prepaid = true, prices.sim = {{ input = 1, output = 1 }} }},
    {{ use = "health", interval = 0.05, retry_interval = 0.05, silent_after = 0.1 }},
    {{ use = "failover", grace = 0.05, pause = 0.01, retries = {changing} }},
    {{ use = "heartbeat", interval = 0.05 }},
    "vote", "resume", "compat", "batches", {more}
]
backends = [{backends}]
"""


def answer_to(question):
    return " ".join(f"{question}-{word}" for word in range(6))


class Unreliable:
    def __init__(self, kind, rng):
        self.server = SimulatedServer(kind=kind, slots=3, decode_rate=500, answer=self.answer)
        self.rng, self.awake = rng, asyncio.Event()
        self.awake.set()

    def answer(self, fields):
        text, roll = answer_to(re.search(r"q\d+", json.dumps(fields))[0]), self.rng.random()
        faults = ["die", "stop", "error"] + ["abort"] * ("messages" in fields)
        if roll < 0.03:
            return Refusal(self.rng.choice([500, 503]), headers={"retry-after": "0.05"})
        return Answer(text, after=self.rng.randrange(4), fault=self.rng.choice(faults) if roll < 0.1 else None)

    async def __call__(self, scope, receive, send):
        garbles = self.rng.random() < 0.03

        async def sending(message):
            await self.awake.wait()
            if garbles and (body := message.get("body")):
                message = message | {"body": body[: len(body) // 2].ljust(len(body), b"\xff")}
            await send(message)

        await self.server(scope, receive, sending)


def texts_in(reply, streamed):
    """Each choice's text, and whether the reply says that it failed."""
    texts, parts = {}, chunks_of(reply.content) if streamed and reply.is_success else [reply.json()]
    for part in parts:
        for choice in part.get("choices") or ():
            said = (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + said
        blocks = [
            part.get("delta"),
            *part.get("content", ()),
            *(b for o in part.get("output", ()) for b in o["content"]),
        ]
        for block in filter(None, blocks):
            texts[0] = texts.get(0, "") + (block if isinstance(block, str) else block.get("text", ""))
    return list(texts.values()), any(part.get("error") for part in parts)


async def call(client, rng, question):
    path, fields = rng.choice(
        [("/v1/chat/completions", more) for more in ({}, {}, {"n": 3}, {"redundancy": 3}, {"model": "local/sim"})]
        + [("/v1/messages", {"max_tokens": 99}), ("/v1/responses", {"messages": None, "input": question})]
    )
    body = {key: value for key, value in chat_body(question, stream=rng.random() < 0.5, **fields).items() if value}
    request = client.build_request("POST", path, json=body, headers={"x-api-key": rng.choice(CALLERS)})
    conduct, patience = rng.choices(["reads", "leaves", "stalls"], [8, 1, 1])[0], rng.random() / 20
    if conduct == "leaves":
        # Not through httpx, which leaks a socket if it is cancelled as it connects.
        _, writer = await asyncio.open_connection("127.0.0.1", request.url.port)
        head = b"".join(b"%b: %b\r\n" % pair for pair in request.headers.raw)
        writer.write(b"POST %b HTTP/1.1\r\n%b\r\n%b" % (path.encode(), head, request.content))
        await asyncio.sleep(patience)
        writer.close()
        return "left"
    async with contextlib.aclosing(await client.send(request, stream=True)) as reply:
        await asyncio.sleep(patience * (conduct == "stalls"))
        await reply.aread()
    texts, failed = texts_in(reply, body.get("stream"))
    assert "internal_error" not in reply.text
    if failed:
        assert all(answer_to(question).startswith(text) for text in texts), reply.text
    else:
        assert texts == [answer_to(question)] * body.get("n", 1), reply.text
    return "failed" if failed else "ok"


async def disturb(test, servers, rng, write_config, done):
    while not done.is_set():
        number, event, seconds = rng.randrange(len(servers)), rng.choice("kfdr"), rng.random() / 3
        if event == "k":
            await test.sockets[number].kill()
            await asyncio.sleep(seconds)
            await test.sockets[number].start()
        elif event == "f":
            servers[number].awake.clear()
            await asyncio.sleep(seconds)
            servers[number].awake.set()
        elif event == "d":
            for method in ("POST", "DELETE"):
                assert (await test.client.request(method, f"/admin/backends/s{number}/drain", headers=OPS)).is_success
                await asyncio.sleep(seconds / 2)
        else:
            write_config(rng.randint(4, 9))
            assert (await test.client.post("/admin/reload", headers=OPS)).is_success


@pytest.fixture(params=["alone", "redis"])
def redis_plugin(request, tmp_path):
    for module in ("llmgate_ledger", "llmgate_batch", "llmgate_redis"):
        pytest.importorskip(module, reason="needs the distributions in plugins/")
    if request.param == "alone":
        yield ""
        return
    if shutil.which("redis-server") is None:
        pytest.skip("needs redis-server on PATH: apt-get install redis-server")
    options = ["--bind", "127.0.0.1", "--port", port := free_port(), "--save", "", "--dir", tmp_path]
    with running(Process(["redis-server", *options], port)) as redis:
        while not redis.family[0].net_connections():
            assert redis.family[0].status() != psutil.STATUS_ZOMBIE
        yield f'{{ use = "redis", url = "redis://127.0.0.1:{port}", timeout = 20 }}'


@pytest.mark.parametrize("seed", range(2))
async def test_every_answer_is_its_own_and_nothing_is_left_held(seed, redis_plugin, tmp_path, caplog):
    rngs = (random.Random(f"{seed} {number}") for number in itertools.count())
    servers = [Unreliable(kind, next(rngs)) for kind in ("llama.cpp", "vllm", "sglang", "ollama")]
    recorder, done, tasks_before = Recorder(), asyncio.Event(), asyncio.all_tasks()

    def write_config(changing):
        keys = ", ".join(f'{{ name = "{name}", key = "{name}" }}' for name in CALLERS)
        backends = ", ".join(f'{{ name = "s{n}", url = "{each.url}", slots = 3 }}' for n, each in enumerate(sockets))
        text = CONFIG.format(keys=keys, backends=backends, changing=changing, more=redis_plugin)
        (tmp_path / "llmgate.toml").write_text(text)

    async def one_client(number, rng):
        return [await call(client, rng, f"q{number * 1000 + count}") for count in range(CALLS)]

    async def ask(path, key="ann", **options):
        reply = await client.request("POST" if options else "GET", path, headers={"x-api-key": key}, **options)
        return reply.raise_for_status().json()

    async with contextlib.AsyncExitStack() as stack:
        sockets = [await stack.enter_async_context(serve(server, lifespan="off")) for server in servers]
        write_config(4)
        async with serve(gateway := Gateway.from_toml(tmp_path / "llmgate.toml", plugins=[recorder])) as front:
            async with loopback_client(front.url) as client:
                test = Rig(gateway, front.url, client, [each.server for each in servers], sockets, recorder.records)
                for name in CALLERS:
                    reference = (await ask("/v1/wallet/top_up", name, json={"amount": 100}))["reference"]
                    await ask(f"/admin/top_ups/{reference}/confirm", "ops", json={})
                line = {"method": "POST", "url": "/v1/chat/completions"}
                lines = [json.dumps(line | {"custom_id": f"q{n}", "body": chat_body(f"q{n}")}) for n in range(900, 920)]
                upload = await ask("/v1/files", files={"file": "\n".join(lines).encode()}, data={"purpose": "batch"})
                job = {"input_file_id": upload["id"], "endpoint": line["url"], "completion_window": "24h"}
                job = await ask("/v1/batches", json=job)

                operator = asyncio.create_task(disturb(test, servers, next(rngs), write_config, done))
                outcomes = await asyncio.gather(*map(one_client, range(CLIENTS), rngs))
                done.set()
                await operator
                while (job := await ask(f"/v1/batches/{job['id']}"))["status"] != "completed":
                    await asyncio.sleep(0.05)
                results = await client.get(f"/v1/files/{job['output_file_id']}/content", headers={"x-api-key": "ann"})
                for result in map(json.loads, results.text.splitlines()):
                    assert answer_to(result["custom_id"]) in json.dumps(result["response"]["body"])

                await until(lambda: not gateway.waiting)
                await test.idle()
                assert [Decimal((await ask("/v1/wallet/balance", name))["reserved"]) for name in CALLERS] == [0] * 3
            await until(lambda: not front.connections)
        await until(lambda: not any(each.connections for each in sockets))
    await until(lambda: asyncio.all_tasks() == tasks_before)
    counts = Counter(itertools.chain(*outcomes))
    assert counts["ok"] > CLIENTS * CALLS / 2, counts
    assert any(len(record.attempts) > 1 and record.outcome == "ok" for record in recorder.records)
    assert [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.ERROR] == []
