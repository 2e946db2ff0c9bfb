"""What release 0.1.0 stored opens whole. That release wrote `fixtures`, where each database is kept as its SQL dump.

Its files, results and completion windows were set to last a century.
"""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from llmgate_batch.batches import migrations
from llmgate_batch.batches.jsonl import read_lines
from llmgate_batch.batches.objects import Options, Problem
from llmgate_batch.batches.store import Store

from .jobs import CHAT, answers, auth, batching, echo, ended, jsonl, request
from .scripted import Scripted, ask, cleaned_up, deferring, said

FIXTURES = Path(__file__).parent / "fixtures"
CENTURY = 100 * 365 * 86400
OPTIONS = Options(100, 10_000, 0, CENTURY, 0, None, 1, 100)
HALF = ["café", "3 €", "„groß“", "«\xa0ÉTÉ\xa0»", "naïve", "señor"]
ANSWERS = {
    "completed": [("c0", "你好")],  # UTF-16.
    "half": [(f"é{number}", text) for number, text in enumerate(HALF)],  # Windows-1252, with three lines answered.
    "queued": [("q0", "crème brûlée"), ("q1", "CAFÉ\u2019S")],  # Windows-1252.
    "mixed": [("u0", "żaba 👍"), ("w0", "thé")],  # A line in each encoding. Its owner has deleted the input.
}


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    for dump in list(tmp_path.rglob("*.sql")):
        with closing(sqlite3.connect(dump.with_suffix(".sqlite3"))) as database:
            database.executescript(dump.read_text("utf-8"))
        dump.unlink()
    return tmp_path


def gateway(folder, server):
    return batching(folder, server, plugins=[auth("ada")], key="key-of-ada", keep=CENTURY)


def format_of(folder):
    with closing(sqlite3.connect(folder / "llmgate-batches/batches.sqlite3")) as database:
        return database.execute("pragma user_version").fetchone()[0]


async def open_store(folder):
    async with Store(folder / "llmgate-batches", OPTIONS).opened():
        pass


async def check_that_every_job_finishes(sdk, server):
    jobs = {job.metadata["name"]: await ended(sdk, job) async for job in sdk.batches.list()}
    assert {name: await answers(sdk, job) for name, job in jobs.items()} == ANSWERS
    assert {job.status for job in jobs.values()} == {"completed"}
    unfinished = HALF[3:] + [text for _, text in ANSWERS["queued"] + ANSWERS["mixed"]]
    assert sorted(sent.json["messages"][0]["content"] for sent in server.requests) == sorted(unfinished)
    async for file in sdk.files.list():
        assert file.bytes == len((await sdk.files.content(file.id)).content)
    return jobs


async def test_half_finished_and_queued_jobs_finish_and_repeat_no_line(folder):
    async with gateway(folder, server := echo()) as (_, sdk):
        jobs = await check_that_every_job_finishes(sdk, server)
        again = await sdk.batches.create(
            input_file_id=jobs["half"].input_file_id, endpoint=CHAT, completion_window="1h"
        )
        assert await answers(sdk, await ended(sdk, again)) == ANSWERS["half"]
    assert format_of(folder) == 2


@pytest.mark.parametrize("dying_in", ["sync", "_convert"], ids=["before a file is replaced", "after it"])
async def test_a_migration_that_is_killed_is_finished_by_the_next_start(dying_in, folder):
    program = f"""
import asyncio, os, pathlib
from llmgate_batch import storage
from llmgate_batch.batches import migrations, store
module = storage if {dying_in == "sync"} else migrations
step, calls = getattr(module, {dying_in!r}), []
def die_the_third_time(*arguments):
    calls.append(step(*arguments))
    if len(calls) == 3:
        os._exit(9)
setattr(module, {dying_in!r}, die_the_third_time)
asyncio.run(store.Store(pathlib.Path("llmgate-batches"), None).opened().__aenter__())
"""
    killed = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", program], cwd=folder, capture_output=True)
    assert killed.returncode == 9, killed.stderr
    assert format_of(folder) == 1
    async with gateway(folder, server := echo()) as (_, sdk):
        await check_that_every_job_finishes(sdk, server)
    assert list(folder.rglob("*.part")) == []


async def test_of_workers_that_start_at_once_one_converts_each_input(folder, monkeypatch):
    convert, converted = migrations._convert, []
    monkeypatch.setattr(migrations, "_convert", lambda path: (converted.append(path), convert(path)))
    await asyncio.gather(*(open_store(folder) for _ in range(4)))
    assert len(converted) == len(set(converted)) == len(ANSWERS)
    async with gateway(folder, server := echo()) as (_, sdk):
        await check_that_every_job_finishes(sdk, server)
    assert len(converted) == len(ANSWERS)


def saved(encoding, *texts):
    return jsonl(request(text, text) for text in texts).decode().encode(encoding)


VALID_UTF8_BY_CHANCE = ["„groß“", "«\xa0ÉTÉ\xa0»", "CAFÉ\u2019S", "«\xa0café\xa0»"]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (saved("cp1252", *VALID_UTF8_BY_CHANCE), VALID_UTF8_BY_CHANCE),
        *[
            (saved("utf-8", text) + saved("cp1252", "thé"), [text, "thé"])
            for text in ["café", "żaba łapa", "你好", "👍"]
        ],
        (saved("utf-8-sig", "a") + b"\xef\xbb\xbf" + saved("cp1252", "thé"), ["a", "thé"]),
        (b"\r\r\n" + saved("cp1252", "3 €", "é").replace(b"\n", b"\r") + b"\x1a", ["3 €", "é"]),
        (saved("latin-1", "\x81é"), ["\ufffdé"]),
        (saved("utf-16", "é你"), ["é你"]),
        (saved("utf-8", "é", "éX").replace(b"X", b"\xe9") + saved("cp1252", "thé"), ["é", 2, "thé"]),
    ],
)
async def test_an_input_keeps_the_lines_that_format_1_read_in_it(content, wanted, folder):
    """A number stands for a line that neither format can read."""
    (path := folder / "llmgate-batches/files/file-case").write_bytes(content)
    await open_store(folder)
    lines = read_lines(path, CHAT, 1000)
    assert [line.line if isinstance(line, Problem) else line.custom_id for line in lines] == wanted
    converted = path.read_bytes()
    migrations._convert(path)
    assert path.read_bytes() == converted
    assert len(converted.splitlines()) == len(content.splitlines())


@pytest.mark.parametrize("stopped_in_create", [False, True])
async def test_a_retry_gets_a_stored_answer_or_joins_a_submitted_job(stopped_in_create, folder):
    with closing(sqlite3.connect(folder / "llmgate-deferred/deferred.sqlite3")) as database, database:
        if stopped_in_create:
            database.execute(
                """update jobs set entry = cast(replace(cast(entry as text), '"batch_4"', 'null') as blob)"""
            )
        charged_as = {f"{job}/{call}" for job, call in database.execute("select job, id from calls")}
    (provider := Scripted()).restore(**json.loads((folder / "provider.json").read_text()))
    async with deferring(folder, provider) as test:
        assert said(await ask(test, "Name a tree.", headers={"idempotency-key": "answered"})) == "Name a tree."
        joined = await ask(test, "Name a café.", headers={"idempotency-key": "submitted"}, max_tokens=20)
        assert said(joined) == "Name a café."
        await cleaned_up(test, provider)
        assert {record.attempts[0].task for record in test.records} == charged_as
    assert set(provider.asked) == {"poll", "content", "delete"} | ({"list"} if stopped_in_create else set())
