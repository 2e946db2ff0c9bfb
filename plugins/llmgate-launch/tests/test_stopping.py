"""Stop commands, unloading, swap groups and fixed addresses."""

import asyncio
import sys

import psutil
import pytest
from llmgate_launch import Launch

from benchmarks.processes import free_port
from llmgate import ConfigError
from tests.support import LLMGATE, serving, text_of

NOTE_STOP = ["sh", "-c", 'echo "$@" >> stops', "sh"]
AUTH = [{"use": "auth", "keys": [{"name": "admin", "key": "k", "admin": True}]}]


def stops(site):
    path = site.folder / "stops"
    return path.read_text().splitlines() if path.exists() else []


async def test_the_stop_command_stops_a_server_that_ignores_sigterm(site):
    command = ["sh", "-c", "echo {port} {device} $WORD > stops; kill -9 {pid}"]
    options = {"stop_command": command, "stop_timeout": 600, "devices": [3], "env": {"WORD": "hi"}}
    async with site.gateway(site.server("sim", "--stubborn", **options)) as test:
        await test.answered_by()
        port = (await test.status("sim@3"))["port"]
    assert stops(site) == [f"{port} 3 hi"]


@pytest.mark.parametrize("script, warning", [("exit 3", "exited with status 3"), ("sleep 100", "did not end within")])
async def test_signals_follow_a_stop_command_that_fails(site, caplog, script, warning):
    async with site.gateway(site.server(stop_command=["sh", "-c", script], stop_timeout=0.3)) as test:
        await test.answered_by()
    assert site.processes() == []
    assert f"The stop_command of server 'sim' {warning}" in caplog.text


@pytest.mark.parametrize("victim", ["server", "watchdog", "gateway"])
async def test_the_stop_command_runs_whatever_is_killed(site, victim):
    site.write(site.server(stop_command=[*NOTE_STOP, "stopped"], stop_timeout=0.5, restart_pause=60))
    async with serving(*LLMGATE, "serve", cwd=site.folder):
        await site.until(site.starts)
        server = psutil.Process(site.starts()[0]["pid"])
        {"server": server, "watchdog": server.parent(), "gateway": server.parent().parent()}[victim].kill()
        await site.until(lambda: stops(site))
    await site.until(lambda: not site.processes())
    assert stops(site) == ["stopped"]


async def test_a_stop_command_is_not_given_the_pid_of_a_process_that_has_ended(site):
    command = [sys.executable, "-c", "pass", "{port}"]
    async with site.gateway(site.server(command=command, stop_command=[*NOTE_STOP, "{pid}"])) as test:
        await test.reaches("waiting to restart")
        assert stops(site) == []


async def test_any_worker_unloads_a_server_after_its_calls_and_the_next_call_starts_it(site):
    async with site.gateway(site.server(), site.server("org/other", on_demand=True), plugins=AUTH) as owner:
        async with site.gateway() as follower:
            owner.client.headers["x-api-key"] = follower.client.headers["x-api-key"] = "k"
            async with owner.stream("hold") as reply:
                unloading = asyncio.create_task(follower.client.post("/admin/servers/sim/unload"))
                first = (await follower.reaches("finishing its calls"))["pid"]
                assert not unloading.done()
                await owner.ask_server("/release")
                assert text_of(await reply.aread()) == f"sim from {first}"
            assert (await unloading).json() == {"unloaded": ["sim"], "pending": []}
            assert (await follower.client.post("/admin/servers/org/other/unload")).status_code == 200
            assert (await follower.client.post("/admin/servers/unload")).json()["unloaded"] == ["sim", "org/other"]
            assert site.processes() == []
            assert await follower.answered_by() != first


async def test_only_an_admin_unloads_and_a_server_that_is_loading_stops_too(site):
    keys = [{"name": role, "key": role, "role": role} for role in ("user", "viewer", "admin")]
    loading = site.server("sim", "--loads-until", "never")
    async with site.gateway(loading, plugins=[{"use": "auth", "keys": keys}]) as test:
        await site.until(site.starts)

        async def unload(name, key):
            return await test.client.post(f"/admin/servers/{name}/unload", headers={"x-api-key": key})

        assert [(await unload("sim", key)).status_code for key in ("wrong", "user", "viewer")] == [401, 403, 403]
        assert (await unload("other", "admin")).json()["error"]["code"] == "server_not_found"
        assert site.processes()
        assert (await unload("sim", "admin")).status_code == 200
        assert site.processes() == []


async def test_an_unload_that_a_call_outlasts_is_pending(site):
    async with site.gateway(site.server(), plugins=AUTH, limits={"wait_seconds": 0.3}) as test:
        test.client.headers["x-api-key"] = "k"
        await test.reaches("running")
        async with test.stream("hold"):
            reply = await test.client.post("/admin/servers/unload")
            assert (reply.status_code, reply.json()) == (202, {"unloaded": [], "pending": ["sim"]})
        await test.reaches("stopped")


async def test_servers_take_turns_only_if_they_share_a_swap_group(site):
    groups = {"large": ["left", "right"], "chat": ["left"], "embed": ["right"]}
    servers = [
        site.server(name, "--device", ",".join(own), swap_groups=own, on_demand=True) for name, own in groups.items()
    ]
    async with site.gateway(*servers) as test:
        small = await asyncio.gather(test.answered_by("chat"), test.answered_by("embed"))
        assert {process.pid for process in site.processes()} == set(small)
        large = await test.answered_by("large")
        assert [process.pid for process in site.processes()] == [large]
    assert not (site.folder / "clash").exists()


async def test_servers_at_one_fixed_address_take_turns_and_an_unlisted_one_still_serves(site):
    port = free_port()
    options = {"url": f"http://127.0.0.1:{port}", "on_demand": True}
    hidden = site.server("hidden", "--refuses", "/health", unlisted=True, ready_path="", **options)
    hidden["command"][3] = str(port)
    async with site.gateway(site.server(**options), hidden) as test:
        assert await test.answered_by() != await test.answered_by("hidden")
        assert (await test.status("hidden"))["port"] == port
        assert [model["id"] for model in (await test.client.get("/v1/models")).json()["data"]] == ["sim"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"stop_command": ["docker stop x"]}, "no shell reads stop_command"),
        ({"stop_command": ["stop", "{device}"]}, "needs a list of devices"),
        ({"url": "127.0.0.1:1"}, "url must start with"),
        ({"url": "http://127.0.0.1:x"}, "malformed"),
        ({"devices": [0, 1], "swap_groups": ["a"]}, "could not run at once"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Launch([{"models": ["sim"], "command": ["server", "{port}"], **options}])
