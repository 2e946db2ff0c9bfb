"""`llmgate serve` with `batches`, when it is killed and when its disk is full."""

import asyncio
import shutil
import sys
from collections import Counter

import openai
import psutil
import pytest
from llmgate_batch.batches.store import Store

from llmgate.testing import Answer, SimulatedServer, serve, until
from tests.support import LLMGATE, openai_client, serving

from .jobs import answers, batching, echo, echoes, ended, jsonl, numbered, reaches, request, start


def configure(folder, server):
    plugins = '[{ use = "batches", min_free_bytes = 0 }, { use = "log", enabled = false }]'
    (folder / "llmgate.toml").write_text(f'backends = ["{server.url}"]\nplugins = {plugins}')


@pytest.mark.parametrize("kills", [1, pytest.param(5, marks=pytest.mark.slow)])
async def test_after_kill_9_the_job_goes_on_and_each_id_appears_once(kills, tmp_path):
    lines, allowed, never = 40 * kills, 0, asyncio.Event()

    def answer(body):
        text = body["messages"][-1]["content"]
        return text if len(server.requests) <= allowed else Answer(text, after=0, hold=never)

    async with serve(server := SimulatedServer(answer=answer), lifespan="off") as backend:
        configure(tmp_path, backend)
        for life in range(kills):
            allowed = len(server.requests) + 25
            async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway, openai_client(gateway.url) as sdk:
                if not life:
                    batch = await start(sdk, numbered(lines))
                await until(lambda allowed=allowed: len(server.requests) >= allowed)
                gateway.process.kill()
                await gateway.process.wait()
        allowed = 10 * lines
        async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway, openai_client(gateway.url) as sdk:
            batch = await ended(sdk, batch)
            assert (batch.status, batch.error_file_id, await answers(sdk, batch)) == ("completed", None, echoes(lines))
    assert len(server.requests) <= lines + kills * 7  # Only the lines in flight run again.


@pytest.mark.parametrize("dying_at", ["in_progress", "finalizing", "completed"])
async def test_a_job_goes_on_from_a_stop_just_before_any_change_of_status(dying_at, tmp_path, monkeypatch):
    update, stuck = Store.update, asyncio.Event()

    async def stop_there(self, batch_id, edit, files=()):
        edit(probe := await self.batch("anonymous", batch_id))
        if probe.status == dying_at:
            stuck.set()
            await asyncio.Future()
        return await update(self, batch_id, edit, files)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "update", stop_there)
        async with batching(tmp_path, server := echo()) as (_, sdk):
            batch = await start(sdk, numbered(10))
            await stuck.wait()
    async with batching(tmp_path, server) as (_, sdk):
        assert await answers(sdk, await ended(sdk, batch)) == echoes(10)
        assert Counter(file.purpose for file in (await sdk.files.list()).data) == {"batch": 1, "batch_output": 1}
    assert len(server.requests) == 10


async def test_a_job_whose_job_store_was_removed_starts_over(tmp_path):
    async with batching(tmp_path, SimulatedServer(answer=Answer(after=0, hold=asyncio.Event()))) as (_, sdk):
        batch = await reaches(sdk, await start(sdk, numbered(3)), lambda batch: batch.in_progress_at)
    shutil.rmtree(tmp_path / "llmgate-batches/jobs")
    async with batching(tmp_path) as (_, sdk):
        assert await answers(sdk, await ended(sdk, batch)) == echoes(3)


async def test_new_work_may_not_take_the_last_of_the_disk(tmp_path):
    async with batching(tmp_path) as (_, sdk):
        batch = await start(sdk, numbered(20))
        await reaches(sdk, batch, lambda batch: batch.in_progress_at)
    async with batching(tmp_path, min_free_bytes=shutil.disk_usage(tmp_path).total) as (_, sdk):
        with pytest.raises(openai.APIStatusError, match="is full") as refusal:
            await start(sdk, numbered(1))
        with pytest.raises(openai.APIStatusError, match="is full"):
            await sdk.batches.create(
                input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
            )
        assert (refusal.value.status_code, await answers(sdk, await ended(sdk, batch))) == (507, echoes(20))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size, which needs Linux")
async def test_writes_that_fail_pause_a_job_and_lose_nothing(tmp_path):
    def limit(size):
        psutil.Process(gateway.process.pid).rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    server = echo()
    server.script(*[Answer("held", after=0, hold=(release := asyncio.Event()))] * 4)
    async with serve(server, lifespan="off") as backend:
        configure(tmp_path, backend)
        async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway, openai_client(gateway.url) as sdk:
            batch = await start(sdk, numbered(30))
            await until(lambda: server.active == 4)
            big = await sdk.files.create(file=("f", jsonl([request(0, "word " * 400_000)])), purpose="batch")

            limit(1_000_000)
            failed = await sdk.batches.create(input_file_id=big.id, endpoint=batch.endpoint, completion_window="24h")
            assert "full" in (await ended(sdk, failed)).errors.data[0].message

            limit(1000)
            with pytest.raises(openai.APIStatusError, match="is full"):
                await start(sdk, numbered(100))
            release.set()
            while b"is paused" not in await gateway.process.stderr.readline():
                pass
            assert (await sdk.batches.retrieve(batch.id)).status == "in_progress"

            limit(psutil.RLIM_INFINITY)
            found = await answers(sdk, await ended(sdk, batch))
    assert ([name for name, _ in found], len(server.requests)) == (list(map(str, range(30))), 30)
    assert len(list(tmp_path.glob("llmgate-batches/files/file-*"))) == 3
