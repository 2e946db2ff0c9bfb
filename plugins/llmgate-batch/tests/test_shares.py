"""One caller cannot take the store."""

import asyncio
from types import SimpleNamespace

import openai
import pytest

from llmgate.testing import until
from tests.support import openai_client

from .jobs import auth, batching, ended, jsonl, numbered, request, start

FORM = {"content-type": "multipart/form-data; boundary=b"}
HEAD = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
HEAD += b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
LARGE = jsonl([request("a", "x" * 100_000)])


def two_callers(folder, **options):
    return batching(folder, plugins=[auth("ada", "bob")], key="key-of-ada", **options)


def files_in(folder):
    return list(folder.glob("llmgate-batches/files/file-*"))


def upload(test, name, content):
    return asyncio.ensure_future(
        test.client.post("/v1/files", content=content, headers=FORM | {"x-api-key": f"key-of-{name}"})
    )


async def form(content, release=None):
    yield HEAD
    if release:
        await release.wait()
    yield content + b"\r\n--b--\r\n"


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    def usage(folder):
        return SimpleNamespace(free=1_100_000 - sum(path.stat().st_size for path in files_in(tmp_path)))

    monkeypatch.setattr("shutil.disk_usage", usage)


async def test_a_caller_leaves_as_much_of_the_disk_as_it_takes(tmp_path, small_disk):
    async with two_callers(tmp_path) as (test, ada):
        files = [await ada.files.create(file=("f", LARGE), purpose="batch") for _ in range(5)]
        with pytest.raises(openai.APIStatusError, match=r"413.*your share"):
            await ada.files.create(file=("f", LARGE), purpose="batch")
        assert (await upload(test, "ada", form(LARGE))).status_code == 413  # It declares no size.
        assert (await upload(test, "bob", form(LARGE))).status_code == 200
        for file in files[:2]:
            await ada.files.delete(file.id)
        assert (await upload(test, "ada", form(LARGE))).status_code == 200


async def test_a_deleted_input_counts_while_its_job_is_queued(tmp_path, small_disk):
    async with two_callers(tmp_path, jobs_at_once=1) as (test, ada):
        await test.sockets[0].kill()
        await start(ada, numbered(1))
        with pytest.raises(openai.APIStatusError, match=r"413.*your share"):
            for _ in range(6):
                await ada.files.delete((await start(ada, LARGE)).input_file_id)


async def test_a_callers_unfinished_jobs_are_limited(tmp_path):
    async with two_callers(tmp_path, max_jobs=2) as (test, ada), openai_client(test.url, "key-of-bob") as bob:
        await test.sockets[0].kill()
        first, _ = [await start(ada, numbered(1)) for _ in range(2)]
        with pytest.raises(openai.RateLimitError, match="max_jobs"):
            await start(ada, numbered(1))
        await start(bob, numbered(1))
        await ended(ada, await ada.batches.cancel(first.id))
        assert (await start(ada, numbered(1))).status == "validating"


async def test_a_callers_uploads_take_turns_and_hold_up_nobody_else(tmp_path):
    async with two_callers(tmp_path) as (test, _):
        release = asyncio.Event()
        slow = [upload(test, "ada", form(numbered(1), release)) for _ in range(10)]
        await until(lambda: len(files_in(tmp_path)) >= 4)
        assert (await upload(test, "bob", form(numbered(1)))).status_code == 200
        opened = len(files_in(tmp_path))
        release.set()
        assert ({reply.status_code for reply in await asyncio.gather(*slow)}, opened) == ({200}, 4 + 1)


async def test_an_upload_that_trickles_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("llmgate_batch.batches.upload._IDLE_SECONDS", 0.3)
    async with batching(tmp_path) as (test, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(test.url.rpartition(":")[2]))
        writer.write(b"POST /v1/files HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9000\r\n")
        writer.write(b"content-type: multipart/form-data; boundary=b\r\n\r\n" + HEAD)
        status = asyncio.ensure_future(reader.readline())
        try:
            async with asyncio.timeout(10):
                while not (await asyncio.wait([status], timeout=0.02))[0]:
                    writer.write(b" ")
        finally:
            writer.close()
        assert (b" 408 " in status.result(), files_in(tmp_path)) == (True, [])
