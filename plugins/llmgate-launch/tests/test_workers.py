"""Several workers, and gateways that die. Two gateways of one file are to each other as two workers are."""

import asyncio
import signal

import psutil
import pytest

from llmgate.testing import chat_body, loopback_client
from tests.support import LLMGATE, serving, text_of

SHARING = """
from llmgate import hookimpl

class Sharing:
    shares_state = True

    @hookimpl
    def status(self):
        return {}
"""


async def pid_of_answer(url):
    async with loopback_client(url, timeout=60) as client:
        reply = await client.post("/v1/chat/completions", json=chat_body())
    return int(reply.json()["choices"][0]["message"]["content"].split()[-1]) if reply.is_success else None


async def test_any_worker_starts_a_server_and_its_calls_keep_it_from_a_stop_and_a_swap(site):
    options = {"devices": [0], "on_demand": True, "idle_timeout": 0.1, "swap_wait": 0.5}
    servers = [site.server(model, "--device", "0", **options) for model in ("sim", "other")]
    async with site.gateway(*servers) as owner, site.gateway() as follower:
        async with follower.stream("hold") as reply:
            first = await owner.answered_by()
            competing = asyncio.create_task(owner.answered_by("other"))
            await follower.reaches("finishing its calls", "sim@0")
            assert [start["pid"] for start in site.starts()] == [first]
            await follower.ask_server("/release", "sim@0")
            assert text_of(await reply.aread()) == f"sim from {first}"
        await competing
    assert not (site.folder / "clash").exists()


@pytest.mark.slow
async def test_an_owner_that_stops_waits_for_the_calls_of_others_and_hands_over(site):
    async with site.gateway(site.server()) as owner, site.gateway() as follower:
        async with follower.stream("hold") as reply:
            stopping = asyncio.create_task(owner.gateway.stop())
            first = (await follower.reaches("finishing its calls"))["pid"]
            await follower.ask_server("/release")
            assert text_of(await reply.aread()) == f"sim from {first}"
        assert await follower.answered_by() != first
        await stopping


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
async def test_nothing_outlives_the_gateway_not_even_a_daemon_that_ignores_sigterm(site, ending):
    site.write(site.server("sim", "--children", "--stubborn", stop_timeout=0.2))
    async with serving(*LLMGATE, "serve", cwd=site.folder) as gateway:
        assert await pid_of_answer(gateway.url)
        assert len(site.processes()) == 5  # The gateway, the watchdog, the server and its two children.
        gateway.process.send_signal(ending)
        await site.until(lambda: not site.processes())


@pytest.mark.slow
async def test_a_new_gateway_waits_for_what_a_killed_one_left_and_trusts_none_of_its_files(site):
    site.write(site.server("sim", "--stubborn", "--device", "0", stop_timeout=2, on_demand=True))
    async with serving(*LLMGATE, "serve", cwd=site.folder) as killed:
        first = await pid_of_answer(killed.url)
        killed.process.kill()
        await site.until(lambda: killed.process.returncode is not None)
        async with site.gateway() as test:
            assert await test.answered_by() != first
    assert not (site.folder / "clash").exists()


@pytest.mark.slow
async def test_serve_with_workers_runs_one_server_and_another_worker_takes_over(site):
    (site.folder / "sharing.py").write_text(SHARING)
    site.write(site.server("sim", "--device", "0", "--children", on_demand=True), plugins=["sharing:Sharing"])
    async with serving(*LLMGATE, "serve", "--workers", "3", cwd=site.folder) as gateway:
        workers = set()

        async def every_worker_is_up():
            async with loopback_client(gateway.url) as client:
                workers.add((await client.get("/admin/status")).json()["worker"])
            return len(workers) == 3

        await site.until(every_worker_is_up)
        (first,) = set(await asyncio.gather(*(pid_of_answer(gateway.url) for _ in range(30))))
        assert len(site.starts()) == 1

        psutil.Process(first).parent().parent().kill()
        await site.until(lambda: not psutil.pid_exists(first))
        await site.until(lambda: pid_of_answer(gateway.url))
        assert {await pid_of_answer(gateway.url) for _ in range(10)} == {site.starts()[1]["pid"]}
        assert len(site.starts()) == 2

        gateway.process.kill()
        await site.until(lambda: not site.processes())
    assert not (site.folder / "clash").exists()
