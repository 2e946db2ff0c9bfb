import asyncio
import itertools
import logging
import os
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from llmgate import Gateway, State
from llmgate.testing import chat_body
from tests.support import queue_reaches


@pytest.mark.slow
async def test_a_killed_server_is_restarted_and_what_it_left_is_ended(site):
    async with site.gateway(site.server("sim", "--children", on_demand=True, restart_pause=0.05)) as test:
        first = await test.answered_by()
        descendants = site.processes()
        assert len(descendants) == 3
        os.kill(first, signal.SIGKILL)
        await site.until(lambda: len(site.starts()) == 2)
        assert [process for process in descendants if process.is_running()] == []
        assert await test.answered_by() != first
        assert (await test.status())["error"] == "was ended by signal 9"


async def test_the_queue_of_a_killed_server_waits_for_its_restart(site):
    async with site.gateway(site.server(slots=1, restart_pause=0.05)) as test:
        first = await test.answered_by()
        interrupted = asyncio.create_task(test.chat("hold"))

        async def running():
            return (await test.ask_server("/counts"))["active"]

        await site.until(running)
        queued = [asyncio.create_task(test.answered_by()) for _ in range(3)]
        await queue_reaches(test.gateway, 3)
        os.kill(first, signal.SIGKILL)
        assert set(await asyncio.gather(*queued)) == {site.starts()[1]["pid"]}
        assert (await interrupted).status_code == 502


@pytest.mark.slow
async def test_workers_recover_when_their_folder_is_cleared_away(site):
    async with site.gateway(site.server(restart_pause=0.05)) as one, site.gateway() as two:
        first = await one.answered_by()
        (folder,) = Path(tempfile.gettempdir()).iterdir()
        shutil.rmtree(folder)
        await site.until(lambda: len(site.starts()) == 2)
        assert await one.answered_by() == await two.answered_by() != first
        await site.until(lambda: len(site.processes()) == 1)


@pytest.mark.slow
async def test_a_killed_watchdog_takes_its_server_with_it(site):
    async with site.gateway(site.server(restart_pause=0.05)) as test:
        first = psutil.Process(await test.answered_by())
        first.parent().kill()
        await site.until(lambda: len(site.starts()) == 2)
        assert first not in site.processes()
        assert await test.answered_by() != first.pid


async def test_a_server_that_keeps_failing_is_reported_to_the_operator_alone_and_can_recover(site, caplog):
    caplog.set_level(logging.DEBUG, "llmgate")
    flags = "--fails-until", "fixed", "--api-key", "a-flag-secret"
    options = {"env": {"HF_TOKEN": "an-env-secret"}, "api_key": "a-flag-secret", "restart_pause": 0.1}
    async with site.gateway(site.server("sim", *flags, on_demand=True, **options)) as test:
        first = await test.chat()
        assert (first.status_code, first.json()["error"]["code"]) == (503, "launch_failed")
        backend = test.gateway.pool.get("sim")
        await site.until(lambda: backend.state is State.DOWN)
        later, status = await test.chat(), await test.status()
        assert later.status_code == 503
        assert "memory" not in first.text + later.text
        assert backend.note == "it keeps failing, and last exited with status 1 before it was ready"
        assert status["output"][-1] == "out of memory"
        assert "memory" not in (await test.client.get("/admin/status")).text  # The gateway is open to anybody.
        assert {"100%", "\ufffd\\x1b[2J"} < set(status["output"])
        assert status["output"][-2].endswith("--api-key [hidden] [hidden]")
        assert (len(status["output"]), max(map(len, status["output"]))) == (30, 500)

        (site.folder / "fixed").touch()
        await site.until(lambda: backend.state is State.READY)
        await test.answered_by()
    reports = [record for record in caplog.records if "out of memory" in record.getMessage() and record.levelno > 10]
    assert [(report.levelname, report.args[3]) for report in reports[:3]] == [
        ("WARNING", 0.1),
        ("WARNING", 0.2),
        ("ERROR", 0.4),
    ]
    for earlier, later in itertools.pairwise(reports):
        assert later.created - earlier.created >= earlier.args[3]
    assert "-secret" not in caplog.text


@pytest.mark.slow
async def test_a_call_moves_on_from_a_replica_that_cannot_start(site):
    devices = [{"id": 0, "args": ["--fails-until", "never"]}, 1]
    async with site.gateway(site.server(devices=devices, on_demand=True)) as test:
        assert (await test.chat()).headers["x-llmgate-backend"] == "sim@1"
        assert (await test.status("sim@0"))["failures"]


@pytest.mark.slow
async def test_a_start_that_takes_too_long_fails_its_calls_and_is_killed_if_it_must_be(site):
    command = ["sh", "-c", "trap '' TERM; sleep 100", "{port}"]
    server = {"models": ["sim"], "command": command, "start_timeout": 1, "stop_timeout": 0.1, "restart_pause": 60}
    async with site.gateway(server | {"on_demand": True}) as test:
        assert (await test.chat()).status_code == 503
        assert (await test.reaches("waiting to restart"))["error"] == (
            "was not ready within 1 s (start_timeout): "
            "nothing answered on 127.0.0.1 at its {port}, or at its url if it has one"
        )
        assert site.processes() == []


@pytest.mark.slow
async def test_a_start_that_times_out_says_what_the_server_answered(site):
    server = site.server("sim", "--api-key", "unknown-to-us", ready_path="/props", start_timeout=6, restart_pause=60)
    async with site.gateway(server) as test:
        assert (await test.reaches("waiting to restart"))["error"].endswith(": GET /props answered 401")


async def test_a_program_that_the_system_cannot_run_is_reported(site):
    (program := site.folder / "server").write_text("no program")
    program.chmod(0o755)
    async with site.gateway({"models": ["sim"], "command": ["./server", "{port}"], "restart_pause": 0.05}) as test:
        assert (await test.chat()).status_code == 503
        assert "Exec format error" in (await test.reaches("waiting to restart"))["error"]
        program.unlink()

        async def noticed():
            return "is not a program that can be run" in (await test.status())["error"]

        await site.until(noticed)


@pytest.mark.slow
async def test_a_server_that_stops_answering_is_restarted(site):
    health = {"use": "health", "interval": 0.1, "timeout": 0.5}
    async with site.gateway(site.server(start_timeout=8, stop_timeout=0.1), plugins=[health]) as test:
        os.kill(first := await test.answered_by(), signal.SIGSTOP)
        await site.until(lambda: len(site.starts()) == 2)
        assert (await test.status())["error"] == "has not answered for 8 s (start_timeout)"
        assert await test.answered_by() != first


@pytest.mark.slow
def test_a_loop_that_just_closes_leaves_no_process(site):
    async def call(gateway):
        async with gateway.submit("/v1/chat/completions", chat_body()) as reply:
            return reply.status

    site.write(site.server())
    gateway = Gateway.from_toml(site.file, open=True)
    for _ in range(2):
        assert asyncio.run(call(gateway)) == 200
        assert site.processes() == []
