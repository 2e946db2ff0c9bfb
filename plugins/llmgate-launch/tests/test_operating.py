"""Reloads and the admin API."""

import asyncio
import os
import signal

import pytest

from llmgate import ConfigError, State
from tests.support import text_of

AUTH = {"use": "auth", "keys": [{"name": "admin", "key": "k", "admin": True}]}


async def test_a_reload_keeps_what_did_not_change_and_lets_calls_finish_on_what_did(site):
    async with site.gateway(site.server("kept"), site.server("sim"), site.server("gone", on_demand=True)) as test:
        kept = await test.answered_by("kept")
        async with test.stream("hold") as reply:
            old = await test.status()
            site.write(site.server("kept", slots=1, tags={"a": "b"}), site.server("sim", "--slots", "2"))
            await test.gateway.reload()
            assert await test.answered_by("kept") == kept
            assert (await test.chat(model="gone")).status_code == 404
            assert (test.gateway.pool.get("kept").slots, test.gateway.pool.get("kept").tags) == (1, {"a": "b"})
            assert len(site.starts()) == 2
            await test.client.get(f"http://127.0.0.1:{old['port']}/release")
            assert text_of(await reply.aread()) == f"sim from {old['pid']}"
        new = await test.answered_by()
        assert {process.pid for process in site.processes()} == {kept, new}
        assert test.gateway.pool.get("sim").slots == 2


@pytest.mark.slow
async def test_a_reload_that_fails_changes_nothing_and_one_without_the_plugin_stops_all(site):
    (site.folder / "broken.py").write_text(
        "from llmgate import hookimpl\nclass Broken:\n    @hookimpl\n    def lifespan(self): raise OSError\n"
    )
    async with site.gateway(site.server()) as test:
        first = await test.answered_by()
        site.write(site.server("sim", "--slots", "2"), plugins=["broken:Broken"])
        with pytest.raises(ConfigError, match="Broken"):
            await test.gateway.reload()
        site.write({"models": ["sim"], "command": ["no-such-program", "{port}"]})
        with pytest.raises(ConfigError, match="not on PATH"):
            await test.gateway.reload()
        assert await test.answered_by() == first

        site.file.write_text("plugins = []")
        await test.gateway.reload()
        await site.until(lambda: not site.processes())
        assert not test.gateway.pool


@pytest.mark.slow
async def test_a_call_that_waits_for_a_server_is_served_though_a_reload_drops_it(site):
    async with site.gateway(site.server("sim", "--loads-until", "loaded", on_demand=True)) as test:
        call = asyncio.create_task(test.answered_by())
        await test.reaches("starting")
        site.write(site.server("other", on_demand=True))
        await test.gateway.reload()
        await site.until(lambda: test.gateway.pool.get("other"))
        (site.folder / "loaded").touch()
        assert await call == site.starts()[0]["pid"]
        await site.until(lambda: not site.processes())


async def test_a_drain_holds_through_a_start_and_a_death_and_a_removal_stops_the_server(site):
    server = site.server("sim", "--loads-until", "loaded", restart_pause=0.05)
    async with site.gateway(server, plugins=[AUTH]) as test:
        test.client.headers["authorization"] = "Bearer k"
        backend, states = test.gateway.pool.get("sim"), set()
        await test.reaches("starting")
        await test.client.post("/admin/backends/sim/drain")
        unwatch = test.gateway.pool.watch(lambda backend: states.add(backend.state))
        (site.folder / "loaded").touch()
        first = (await test.reaches("running"))["pid"]
        assert (await test.chat()).status_code == 503
        os.kill(first, signal.SIGKILL)
        await test.reaches("stopped")
        assert (states, site.processes()) == ({State.DRAINING}, [])
        unwatch()

        await test.client.delete("/admin/backends/sim/drain")
        assert backend.state is State.COLD
        assert await test.answered_by() != first
        await test.client.delete("/admin/backends/sim")
        await site.until(lambda: not site.processes())


async def test_a_reload_replaces_a_server_that_is_stuck_starting_under_a_call(site):
    async with site.gateway(site.server("sim", "--loads-until", "never", on_demand=True)) as test:
        waiting = asyncio.create_task(test.chat())
        await site.until(site.starts)
        site.write(site.server("sim", on_demand=True))
        await test.gateway.reload()
        assert await test.answered_by() == site.starts()[1]["pid"]
        assert (await waiting).status_code == 200


async def test_a_reload_that_names_two_servers_alike_leaves_one_out(site, caplog):
    async with site.gateway(site.server("old", on_demand=True)) as test:
        twin = site.server("sim", "--slots", "2", on_demand=True)
        site.write(site.server(on_demand=True), plugins=[{"use": "launch", "name": "second", "servers": [twin]}])
        await test.gateway.reload()
        assert await test.answered_by() == site.starts()[0]["pid"]
        assert [backend.name for backend in test.gateway.pool] == ["sim"]
        assert "Backend 'sim' cannot join" in caplog.text
