"""SmolLM2 over three node processes with a spare for each, a tracker process, and the `openai` SDK."""

import asyncio
import contextlib
import functools
import json
import sys
import time
from types import SimpleNamespace

import pytest

from benchmarks.processes import Process, fetch, free_port, running
from llmgate.testing import loopback_client, serve, until

from .support import KEY, MODEL, Relay, bearer, gateway_with, mesh, names, sdk, text_and_usage, unsplit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MESH = [sys.executable, "-m", "llmgate", "mesh"]
LAYERS = {"a": "0-9", "b": "10-19", "c": "20-29"}
IDS = [f"{shard}{copy}" for shard in LAYERS for copy in (1, 2)]
STORY = [{"role": "user", "content": "Write a story about a lighthouse keeper."}]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def expected():
    import torch

    torch.set_num_threads(1)
    return SimpleNamespace(story=unsplit(MODEL, STORY, 32), question=unsplit(MODEL, QUESTION, 32))


@pytest.fixture(scope="module")
def processes(expected, tmp_path_factory):
    config = tmp_path_factory.mktemp("mesh") / "tracker.toml"
    members = "".join(f'[[nodes]]\nid = "{id}"\ntoken = "token-{id}"\nwallet = "w-{id}"\n' for id in (*IDS, "cheat"))
    config.write_text(f'key = "{KEY}"\nexpiry = 600\nmodels = {{ smol = 30 }}\n{members}')
    with contextlib.ExitStack() as stack:

        def start(*arguments, **environment):
            port = free_port()
            return stack.enter_context(running(Process([*MESH, *arguments, "--port", port], port, env=environment)))

        tracker = start("tracker", "--config", config)
        flags = f"--name smol --threads 1 --chunk-tokens 16 --networks 127.0.0.1 --tracker {tracker.url}".split()
        nodes = {
            id: start(
                "node", MODEL, "--layers", LAYERS[id[0]], *flags, LLMGATE_MESH_KEY=KEY, LLMGATE_MESH_TOKEN=f"token-{id}"
            )
            for id in IDS
        }
        for node in nodes.values():
            node.wait_for("/health")
        deadline = time.monotonic() + 60
        while len(registered(tracker)) < len(IDS):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield SimpleNamespace(tracker=tracker, **nodes)


def registered(tracker):
    answer = fetch(f"{tracker.url}/v1/routes?model=smol&redundancy=2", headers=bearer(KEY))
    return {node["node_id"] for route in json.loads(answer)["routes"] for node in route["nodes"]} if answer else set()


@contextlib.asynccontextmanager
async def front(processes, *plugins, **options):
    plugin = mesh(tracker=processes.tracker.url, models=["smol"], interval=600, timeout=30, **options)
    async with gateway_with(plugin, *plugins) as test, sdk(test.url) as client:
        yield test, functools.partial(client.chat.completions.create, model="smol", temperature=0, max_tokens=32)


async def test_three_nodes_give_the_unsplit_models_greedy_tokens(processes, expected):
    async with front(processes) as (test, chat):
        story, answer = await asyncio.gather(chat(messages=STORY), chat(messages=QUESTION))
        assert (text_and_usage(story), story.choices[0].finish_reason) == (expected.story, "length")
        assert (text_and_usage(answer), answer.choices[0].finish_reason) == (expected.question, "stop")
        assert "Paris" in expected.question[0]
        stream = await chat(messages=QUESTION, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == expected.question[0]
        shares = test.records[0].attempts[0].shares
        for (name, owner, weight), shard in zip(shares, LAYERS, strict=True):
            assert (name[0], owner, weight) == (shard, f"w-{name}", 10)


async def test_a_node_that_corrupts_its_tensors_is_outvoted(processes, expected):
    async def rotate(headers, body):
        return headers, body[400:] + body[:400]  # Well-formed and finite, so that only a vote can tell.

    async with serve(Relay(processes.b2.url, rotate), lifespan="off") as cheat:
        async with loopback_client(processes.tracker.url, headers=bearer("token-cheat")) as tracker:
            shard = {"endpoint": cheat.url, "model": "smol", "shard_start": 10, "shard_end": 19}
            (await tracker.post("/v1/nodes", json=shard)).raise_for_status()
            try:
                async with front(processes, {"use": "vote", "wait": "all"}) as (test, chat):
                    answer = await chat(messages=QUESTION, max_tokens=12, extra_body={"redundancy": 3})
            finally:
                await tracker.delete("/v1/nodes")
    vote = test.records[0].notes["vote"]
    assert answer.choices[0].message.content == expected.question[0]
    assert vote["agreed"] == 2
    [dissenter] = vote["dissenters"]
    assert "+cheat+" in dissenter


async def test_a_call_fails_over_when_a_node_is_killed_under_it(processes, expected):
    """Last, since it kills a node of each shard."""

    async def sessions(id):
        async with loopback_client(getattr(processes, id).url, headers=bearer(KEY)) as client:
            return (await client.get("/v1/models")).json()["data"][0]["sessions"]

    async with front(processes) as (test, chat):
        running = asyncio.create_task(chat(messages=STORY))
        await until(lambda: any(backend.in_flight for backend in test.gateway.pool))
        [(first, middle, last)] = [list(backend.members) for backend in test.gateway.pool if backend.in_flight]
        while not await sessions(last):
            assert not running.done()
        getattr(processes, middle).kill()
        assert text_and_usage(await running) == expected.story
        assert [attempt.outcome for attempt in test.records[0].attempts] == ["failed", "ok"]
        assert [name for name in names(test) if middle in name] == []

        for id in (last, first):
            getattr(processes, id).kill()
        for _ in range(2):
            assert text_and_usage(await chat(messages=QUESTION)) == expected.question
