import asyncio

import pytest

from benchmarks.processes import free_port
from llmgate import State
from llmgate.testing import Answer, SimulatedServer, rig, serve, until
from tests.support import fronting, http_reply, raw_server

QUICK = {"use": "health", "interval": 0.02, "retry_interval": 0.02, "discover_interval": 0.05, "timeout": 0.2}


@pytest.mark.parametrize(
    ("kind", "capacity", "context"),
    [("llama.cpp", 3, 999), ("vllm", None, 999), ("sglang", 3, 999), ("ollama", 1, None), ("openai", None, None)],
)
async def test_each_kind_is_told_apart(kind, capacity, context):
    async with rig(SimulatedServer(["x", "y"], kind=kind, slots=3, context=999)) as test:
        backend = test.gateway.pool.get("a")
        assert (backend.kind, list(backend.models)) == (kind, ["x", "y"])
        assert (backend.slots_for("x"), backend.context) == (capacity, context)
        assert not test.servers[0].engine.loads


async def test_what_the_operator_said_outranks_what_is_learned():
    async with rig((SimulatedServer(["x"], slots=8), {"slots": 2, "models": ["mine"]})) as test:
        backend = test.gateway.pool.get("a")
        assert (backend.kind, backend.slots, list(backend.models)) == ("llama.cpp", 2, ["mine"])


async def test_ollamas_models_answer_without_their_latest_tag():
    async with rig(SimulatedServer(["sim:latest"], kind="ollama")) as test:
        assert (await test.chat(model="sim")).status_code == 200


async def test_a_backend_that_is_down_at_start_is_found_later_and_watched():
    port, server = free_port(), SimulatedServer()
    async with fronting(f"127.0.0.1:{port}", plugins=[QUICK]) as test:
        (backend,) = test.gateway.pool
        assert (backend.state, (await test.chat()).status_code) == (State.DOWN, 503)
        server.loading = True
        async with serve(server, port=port, lifespan="off"):
            await until(lambda: backend.state is State.LOADING)
            server.loading = False
            await until(lambda: backend.state is State.READY)
            assert (await test.chat()).status_code == 200
            server.models.append("later")
            await until(lambda: "later" in backend.models)
        await until(lambda: backend.state is State.DOWN)


async def test_a_wrong_key_is_said_at_start():
    async with rig((SimulatedServer(api_key="right"), {"api_key": "wrong"})) as test:
        assert "check its api_key" in test.gateway.pool.get("a").note


async def test_a_probe_that_times_out_cuts_no_call_and_never_takes_the_last_backend():
    hold, server, probes = asyncio.Event(), SimulatedServer(), 0
    server.answer = Answer(hold=hold)

    async def deaf_to_probes(scope, receive, send):
        nonlocal probes
        if scope["method"] == "GET" and server.requests:
            probes += 1
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await server(scope, receive, send)

    async with serve(deaf_to_probes, lifespan="off") as served, fronting(served.url, plugins=[QUICK]) as test:
        (backend,) = test.gateway.pool
        call = asyncio.create_task(test.chat())
        await until(lambda: probes >= 3)
        assert backend.state is State.SILENT
        hold.set()
        assert (await call).status_code == 200
        await until(lambda: backend.state is State.SILENT)
        assert (await test.chat()).status_code == 200


@pytest.mark.parametrize(
    "said", [b"[]", b"null", b"<html>", b'{"data":[1,{"id":2},{"id":"x","aliases":5,"owned_by":"llamacpp"}]}']
)
async def test_nonsense_from_a_server_does_not_stop_the_start(said):
    async def handle(wire):
        while await wire.request():
            await wire.send(http_reply(said))

    async with raw_server(handle) as url, fronting(url) as test:
        assert (await test.client.get("/v1/models")).json()["data"] == []
