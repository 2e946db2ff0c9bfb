import asyncio
import contextlib
import functools
import json
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest

from benchmarks.processes import free_port
from llmgate import Gateway
from llmgate.cli import main
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig, serve, until
from tests.support import LLMGATE

from .jobs import auth, batching, echo, jsonl, numbered, request, start
from .scripted import KEY, Scripted

PAGE = Path(__file__).parents[3] / "docs/batch.md"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LLMGATE_KEY", raising=False)


@pytest.fixture
def batch(capsys):
    async def command(url, *arguments):
        return await asyncio.to_thread(main, ["batch", *arguments, "--url", url]), capsys.readouterr().err

    return command


def ids_in(name):
    return [json.loads(line)["custom_id"] for line in Path(name).read_text().splitlines()]


async def test_run_writes_answers_and_failures_and_overwrites_nothing(batch, tmp_path, monkeypatch):
    Path("night.jsonl").write_bytes((numbered(3) + jsonl([request("lost", model="gone")])).decode().encode("utf-16"))
    async with batching(tmp_path, plugins=[auth("ada")]) as (test, _):
        assert await batch(test.url, "run", "night.jsonl") == (
            2,
            "llmgate: the gateway answered 401. Put your key in LLMGATE_KEY.\n",
        )
        monkeypatch.setenv("LLMGATE_KEY", "key-of-ada")
        code, said = await batch(f"{test.url}/v1/", "run", "night.jsonl")
        assert (code, ids_in("night.results.jsonl"), ids_in("night.errors.jsonl")) == (1, ["0", "1", "2"], ["lost"])
        assert said.endswith("3 answered: night.results.jsonl\n1 not answered: night.errors.jsonl\n")
        assert "night.results.jsonl exists" in (await batch(test.url, "run", "night.jsonl"))[1]
        assert "Attached to" in (await batch(test.url, "run", "night.jsonl", "-o", "again.jsonl"))[1]
        assert (ids_in("again.jsonl"), len(test.servers[0].requests)) == (["0", "1", "2"], 3)
        assert "Started" in (await batch(test.url, "run", "night.jsonl", "-o", "new.jsonl", "--new"))[1]
        assert len(test.servers[0].requests) == 6


async def test_run_starts_again_when_the_last_jobs_results_are_gone(batch, tmp_path):
    Path("night.jsonl").write_bytes(numbered(1))
    async with batching(tmp_path) as (test, sdk):
        await batch(test.url, "run", "night.jsonl")
        await sdk.files.delete((await sdk.batches.list()).data[0].output_file_id)
        code, said = await batch(test.url, "run", "night.jsonl", "-o", "again.jsonl")
        assert code == 0
        assert "Started" in said
        assert ids_in("again.jsonl") == ["0"]


async def test_mistakes_are_one_line(batch, tmp_path):
    Path("good.jsonl").write_bytes(numbered(1))
    Path("bad.jsonl").write_bytes(jsonl([request(0) | {"url": "\x1b[2J"}]))
    Path("ansi.jsonl").write_bytes(jsonl([request(0), request(1, "café")]).decode().encode("cp1252"))
    async with batching(tmp_path) as (test, _), rig() as plain:
        for url, arguments, wanted, words in [
            (test.url, "run none.jsonl", 2, "none.jsonl: No such file"),
            (test.url, "run good.jsonl -o no/such.jsonl", 2, "such.jsonl: No such file"),
            (test.url, "run good.jsonl --within soon", 2, "such as `24h`"),
            (test.url, "run bad.jsonl", 1, r"Line 1 has the `url` '\x1b[2J'"),
            (test.url, "run ansi.jsonl", 2, "Line 2 is not valid UTF-8. Save the file as UTF-8."),
            (test.url, "attach batch_1", 2, "no batch 'batch_1'"),
            (plain.url, "run good.jsonl", 2, "Add `batches` to its plugins"),
            (f"127.0.0.1:{free_port()}", "run good.jsonl", 2, "no gateway answers"),
        ]:
            code, said = await batch(url, *arguments.split())
            assert code == wanted, said
            assert words in said, said
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["ansi.jsonl", "bad.jsonl", "good.jsonl"]


async def test_cancel_then_attach_gives_what_finished(batch, tmp_path):
    server = SimulatedServer(slots=1, answer=Answer(after=0, hold=asyncio.Event()))
    server.script("early")
    async with batching(tmp_path, server) as (test, sdk):
        job = await start(sdk, numbered(3))
        await until(lambda: len(server.requests) == 2)
        assert (await batch(test.url, "cancel", job.id))[0] == 0
        assert (await batch(test.url, "attach", job.id))[0] == 1
        assert (len(ids_in(f"{job.id}.results.jsonl")), len(ids_in(f"{job.id}.errors.jsonl"))) == (1, 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal and SIGINT")
async def test_the_bar_outlasts_a_restart_of_the_gateway_and_ctrl_c_leaves_the_job_running(batch, tmp_path):
    import termios

    def shows(words):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 65536))
        return words.encode() in screen

    Path("night.jsonl").write_bytes(numbered(4))
    (server := echo()).script(Answer("held", after=0, hold=(release := asyncio.Event())), "a", "b", "c")
    (ours, theirs), screen = os.openpty(), bytearray()
    os.set_blocking(ours, False)
    termios.tcsetwinsize(theirs, (24, 120))
    gateway = Gateway([{"app": server}], [{"use": "batches", "min_free_bytes": 0}], directory=tmp_path, open=True)
    async with gateway.lifespan(), serve(gateway, lifespan="off") as front:
        arguments = ["batch", "run", "night.jsonl", "--url", front.url]
        # A shell's background job ignores Ctrl-C, and so would its children.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = await asyncio.create_subprocess_exec(*LLMGATE, *arguments, stderr=theirs, preexec_fn=heed)
        try:
            await until(lambda: shows("3/4"), 30)
            await front.kill()
            await until(lambda: shows("waiting for the gateway"))
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 130
            await until(lambda: shows("The job goes on."))
            assert b"Traceback" not in screen
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
            os.close(ours), os.close(theirs)
        await front.start()
        release.set()
        code, said = await batch(front.url, "run", "night.jsonl")
    assert code == 0
    assert "Attached to" in said
    assert len(ids_in("night.results.jsonl")) == 4
    assert len(server.requests) == 4


async def test_the_examples_in_the_manual(batch, monkeypatch, capsys):
    def blocks(language):
        return re.findall(rf"(?ms)^```{language}\b[^\n]*\n(.*?)^```", PAGE.read_text())

    async def run(config, program):
        Path("llmgate.toml").write_text(config)
        async with serve(Gateway.from_toml("llmgate.toml", open=True)) as front:
            Path("example.py").write_text(program.replace("http://127.0.0.1:4000", front.url))
            (await asyncio.to_thread(runpy.run_path, "example.py"))["client"].close()
        return capsys.readouterr().out

    monkeypatch.setenv("HOSTED_KEY", KEY)
    Path("requests.jsonl").write_text(blocks("json")[0])
    (own, hosted), (job, call) = blocks("toml")[:2], blocks("python")
    async with serve(SimulatedServer(["qwen3"]), lifespan="off") as backend:
        printed = await run(own.replace("http://gpu-a:8080", backend.url), job.replace("sleep(10)", "sleep(0.02)"))
        assert printed.count(DEFAULT_ANSWER) == 2
    async with serve(Scripted().app, lifespan="off") as provider:
        quick = hosted.replace('"https://llm.example.com/v1"', f'"{provider.url}"\nwindow = 0.01\npoll = 0.01')
        assert "Summarise" in await run(quick, call)
