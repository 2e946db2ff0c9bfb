"""Starting at once and on demand, replicas, and stopping when idle."""

import asyncio
import tempfile
from pathlib import Path

import pytest
from llmgate_launch import Launch

from llmgate import State
from llmgate.testing import check_plugin
from tests.support import hang_up, queue_reaches, read_until, text_of


async def test_each_device_gets_a_replica_with_its_own_settings(site, monkeypatch):
    for name in ("WEB_KEY", "DATABASE_URL", "HF_TOKEN", "LLAMA_API_KEY", "LLAMA_ARG_HOST", "HF_HOME", "MINE_A"):
        monkeypatch.setenv(name, "from the gateway")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:password@proxy.test")
    second = {"id": "1,2", "args": ["--slots", 3], "env": {"SIZE": 2}, "tags": {"card": "big"}, "weight": 2}
    odd = '{"a": {"b": 1}}; $(touch shell) *'
    env = {"ON": "gpu {device}", "SIZE": 1}
    server = site.server("sim", odd, "at={device}", devices=[0, second], env=env, inherit=["MINE_*"], tags={"a": "b"})
    async with site.gateway(server) as test:
        pids = [(await test.reaches("running", name))["pid"] for name in ("sim@0", "sim@1,2")]
        assert [(b.state, b.slots, b.weight, b.tags) for b in test.gateway.pool] == [
            (State.READY, 4, 1, {"a": "b"}),
            (State.READY, 3, 2, {"a": "b", "card": "big"}),
        ]
        assert {await test.answered_by(), await test.answered_by()} <= set(pids)
    first, second = sorted(site.starts(), key=lambda start: pids.index(start["pid"]))
    assert (first["argv"][4:], second["argv"][4:]) == ([odd, "at=0"], [odd, "at=1,2", "--slots", "3"])
    assert [(start["env"]["ON"], start["env"]["SIZE"]) for start in (first, second)] == [
        ("gpu 0", "1"),
        ("gpu 1,2", "2"),
    ]
    assert {name for name, value in first["env"].items() if value == "from the gateway"} == {"HF_HOME", "MINE_A"}
    assert "HTTPS_PROXY" not in first["env"]
    assert not list(Path(tempfile.gettempdir()).iterdir())


async def test_a_cold_server_is_listed_and_its_first_call_waits_under_heartbeats(site):
    server = site.server("sim", "--loads-until", "loaded", "--api-key", "server-key", on_demand=True)
    heartbeat = {"use": "heartbeat", "interval": 0.05}
    async with site.gateway(server | {"api_key": "server-key"}, plugins=[heartbeat]) as test:
        assert [model["id"] for model in (await test.client.get("/v1/models")).json()["data"]] == ["sim"]
        assert (test.gateway.pool.get("sim").state, (await test.status())["starts"]) == (State.COLD, 0)
        async with test.stream() as reply:
            lines = reply.aiter_lines()
            await read_until(lines, "keep-alive")
            await test.reaches("starting")
            (site.folder / "loaded").touch()
            rest = "".join([f"{line}\n" async for line in lines])
        assert text_of(rest.encode()) == f"sim from {(await test.status())['pid']}"
        await test.idle()
        assert test.records[-1].attempts[0].waited > 0.05


@pytest.mark.parametrize(
    ("kind", "slots"), [("llama.cpp", 2), pytest.param("sglang", 2, marks=pytest.mark.slow), ("vllm", None)]
)
async def test_calls_that_came_while_it_was_cold_get_just_the_slots_that_it_states(site, kind, slots):
    server = site.server("sim", "--slots", "2", "--kind", kind, "--loads-until", "loaded", on_demand=True)
    async with site.gateway(server) as test:
        calls = [asyncio.create_task(test.chat("hold")) for _ in range(8)]
        await queue_reaches(test.gateway, 7)
        (site.folder / "loaded").touch()
        await queue_reaches(test.gateway, 8 - (slots or 8))

        async def full():
            return (await test.ask_server("/counts"))["active"] >= (slots or 8)

        await site.until(full)
        await test.ask_server("/release")
        assert [reply.status_code for reply in await asyncio.gather(*calls)] == [200] * 8
        assert (await test.ask_server("/counts"))["peak"] == (slots or 8)
        assert len(site.starts()) == 1


@pytest.mark.slow
async def test_it_stops_when_idle_but_not_under_a_call_and_starts_again(site):
    busy, idle = site.server("sim", on_demand=True, idle_timeout=0.1), site.server("clock", idle_timeout=0.5)
    async with site.gateway(busy, idle | {"on_demand": True}) as test:
        async with test.stream("hold") as reply:
            first = (await test.status())["pid"]
            await test.answered_by("clock")
            await test.reaches("stopped", "clock")
            assert (await test.status())["phase"] == "running"
            await test.ask_server("/release")
            assert text_of(await reply.aread()) == f"sim from {first}"
        await test.reaches("stopped")
        assert (site.processes(), test.gateway.pool.get("sim").state) == ([], State.COLD)
        assert await test.answered_by() != first


@pytest.mark.slow
async def test_a_server_that_starts_at_once_stays_stopped_once_idle(site):
    async with site.gateway(site.server(idle_timeout=0.1), site.server("clock", on_demand=True)) as test:
        await site.until(site.starts)
        await test.reaches("stopped")
        await test.answered_by("clock")
        assert (await test.status())["starts"] == 1


@pytest.mark.slow
async def test_a_running_replica_is_preferred_to_a_cold_one(site):
    async with site.gateway(site.server(devices=[0, 1], on_demand=True)) as test:
        assert len({await test.answered_by(messages=[{"role": "user", "content": str(n)}]) for n in range(5)}) == 1
        assert len(site.starts()) == 1


async def test_a_hang_up_while_it_starts_leaks_nothing_and_a_stop_does_not_wait_for_the_start(site):
    async with site.gateway(site.server("sim", "--loads-until", "never", on_demand=True)) as test:
        call = asyncio.create_task(test.chat())
        await site.until(site.starts)
        await hang_up(call)
        await test.idle()
        assert test.records[0].outcome == "cancelled"
    assert site.processes() == []


@pytest.mark.slow
async def test_a_cold_server_has_the_routes_of_its_kind(site):
    program = site.folder / "llama-server"
    python, script, *_ = site.server()["command"]
    program.write_text(f'#!/bin/sh\nexec "{python}" "{script}"\n')
    program.chmod(0o755)
    server = {"models": {"ours": "sim"}, "command": ["./llama-server"], "env": {"PORT": "{port}"}, "on_demand": True}
    async with site.gateway(server) as test:
        reply = await test.client.post("/completion", json={"prompt": "Hello"})
        assert (reply.status_code, reply.headers["x-llmgate-backend"]) == (200, "ours")


@pytest.mark.slow
async def test_the_plugin_may_be_listed_twice(site):
    other = {"use": "launch", "name": "more", "servers": [site.server("other", on_demand=True)]}
    async with site.gateway(site.server(on_demand=True), plugins=[other]) as test:
        await test.answered_by("other")
        status = await test.gateway.status()
        assert (list(status["launch"]), status["more"]["other"]["starts"]) == (["sim"], 1)


async def test_the_contract(site):
    await check_plugin(Launch([site.server("other", on_demand=True, cwd=site.folder)]))


async def test_a_server_that_is_ready_need_not_list_its_models(site):
    server = site.server("sim", "--refuses", "/v1/models", start_timeout=10)
    async with site.gateway(server, plugins=[{"use": "health", "enabled": False}]) as test:
        assert await test.answered_by() == site.starts()[0]["pid"]
