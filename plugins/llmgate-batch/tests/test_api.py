"""/v1/files and /v1/batches, as the `openai` SDK uses them."""

import asyncio
import sqlite3
import time
from contextlib import closing

import openai
import pytest
from llmgate_batch import Batches
from openai.types import Batch, FileObject

from llmgate import ConfigError, Gateway
from llmgate.testing import Answer, SimulatedServer, check_plugin, until
from tests.support import openai_client

from .jobs import CHAT, answers, auth, batching, echo, echoes, ended, jsonl, lines_of, numbered, request, run, start


def stored(folder):
    return sorted(path.name for path in folder.glob("llmgate-batches/*/*") if path.name != ".gitignore")


async def test_a_job_from_upload_to_deletion(tmp_path):
    async with batching(tmp_path) as (test, sdk):
        file = await sdk.files.create(file=("night.jsonl", content := numbered(20)), purpose="batch")
        assert (file.filename, file.bytes, file.purpose) == ("night.jsonl", len(content), "batch")
        assert (await sdk.files.retrieve(file.id), (await sdk.files.content(file.id)).content) == (file, content)
        made = await sdk.batches.create(
            input_file_id=file.id, endpoint=CHAT, completion_window="24h", metadata={"a": "b"}
        )
        assert (made.status, made.expires_at - made.created_at, made.metadata) == ("validating", 86400, {"a": "b"})
        batch = await ended(sdk, made)
        assert (batch.status, batch.error_file_id, await answers(sdk, batch)) == ("completed", None, echoes(20))
        assert batch.request_counts.to_dict() == {"total": 20, "completed": 20, "failed": 0}
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
        assert batch.usage.input_tokens == sum(record.usage.prompt_tokens for record in test.records) > 0
        Batch.model_validate((await test.client.get(f"/v1/batches/{batch.id}")).json(), strict=True)
        FileObject.model_validate((await test.client.get(f"/v1/files/{batch.output_file_id}")).json(), strict=True)
        [shown] = (await test.client.get("/admin/status")).json()["plugins"]["batches"]["jobs"]
        assert (shown["id"], shown["status"], shown["completed"]) == (batch.id, "completed", 20)
        with pytest.raises(openai.ConflictError, match="its status is completed"):
            await sdk.batches.cancel(batch.id)
        with pytest.raises(openai.BadRequestError, match="output, not an upload"):
            await sdk.batches.create(input_file_id=batch.output_file_id, endpoint=CHAT, completion_window="24h")
        replies = [await sdk.files.delete(file.id) async for file in sdk.files.list(limit=1)]
        assert [reply.id for reply in replies if reply.deleted] == [batch.output_file_id, batch.input_file_id]
        await until(lambda: stored(tmp_path) == [])
    assert (tmp_path / "llmgate-batches").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        ("/v1/embeddings", {"input": "a b"}, "data"),
        ("/v1/completions", {"prompt": "a b"}, "choices"),
        ("/v1/responses", {"input": "a b", "stream": True}, "output"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a b"}], "max_tokens": 5}, "content"),
    ],
)
async def test_other_endpoints(endpoint, body, field, tmp_path):
    async with batching(tmp_path, SimulatedServer()) as (_, sdk):
        line = {"custom_id": "a", "method": "POST", "url": endpoint, "body": {"model": "sim", **body}}
        batch = await run(sdk, jsonl([line]), endpoint=endpoint)
        [result] = await lines_of(sdk, batch.output_file_id)
        assert result["response"]["body"][field] and batch.usage.input_tokens


async def test_objects_and_lists_suit_typed_clients(tmp_path):
    async def check_lists(count):
        for path, kind in (("batches", Batch), ("files", FileObject)):
            page = (await test.client.get(f"/v1/{path}")).json()
            assert [type(page[name]) for name in ("first_id", "last_id", "has_more")] == [str, str, bool]
            assert len(page["data"]) >= count
            for item in page["data"]:
                check(item, kind)
                check((await test.client.get(f"/v1/{path}/{item['id']}")).json(), kind)

    def check(item, kind):
        kind.model_validate(item, strict=True)
        assert kind is not Batch or "output_file_id" in item  # OpenAI sends null for it, and programs index it.

    async with batching(tmp_path) as (test, sdk):
        await check_lists(0)
        assert [item async for item in sdk.batches.list()] == [item async for item in sdk.files.list()] == []
        await run(sdk, numbered(1))
        await run(sdk, b"nonsense")
        await test.sockets[0].kill()
        made = await start(sdk, numbered(1))
        check(made.to_dict(), Batch)
        check((await sdk.batches.cancel(made.id)).to_dict(), Batch)
        await check_lists(3)


async def test_a_line_that_is_a_vote_keeps_its_tally(tmp_path):
    async with batching(tmp_path, plugins=[{"use": "vote", "wait": "all"}]) as (_, sdk):
        [line] = await lines_of(sdk, (await run(sdk, numbered(1, redundancy=3))).output_file_id)
        ballots = {"agreed": 3, "dissented": 0, "abstained": 0, "cancelled": 0}
        assert line["response"]["body"]["llmgate"] == {"vote": "3/3", "backends": 1, "ballots": ballots}


async def test_paging(tmp_path):
    async with batching(tmp_path) as (test, sdk):
        made = [await run(sdk, numbered(1)) for _ in range(5)]
        assert [batch.id async for batch in sdk.batches.list(limit=2)] == [batch.id for batch in reversed(made)]
        page = (await test.client.get("/v1/batches", params={"limit": 2, "after": made[2].id})).json()
        assert page["first_id"] == made[1].id
        assert page["last_id"] == made[0].id
        assert page["has_more"] is False
        uploads = [file.id async for file in sdk.files.list(limit=2, order="asc", purpose="batch")]
        assert uploads == [batch.input_file_id for batch in made]
        assert len([file async for file in sdk.files.list(limit=3)]) == 10
        for query in ("batches?limit=0", "batches?limit=101", "batches?limit=²", "files?order=up"):
            assert (await test.client.get(f"/v1/{query}")).status_code == 400


async def test_callers_see_only_their_own(tmp_path):
    async with batching(tmp_path, plugins=[auth("ada", "bob")], key="key-of-ada") as (test, ada):
        batch = await run(ada, numbered(1))
        async with openai_client(test.url, "key-of-bob") as bob:
            assert ((await bob.files.list()).data, (await bob.batches.list()).data) == ([], [])
            tries = [act(batch.output_file_id) for act in (bob.files.retrieve, bob.files.content, bob.files.delete)]
            tries += [bob.batches.retrieve(batch.id), bob.batches.cancel(batch.id)]
            tries.append(bob.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"))
            assert {type(error) for error in await asyncio.gather(*tries, return_exceptions=True)} == {
                openai.NotFoundError
            }
        assert (await test.client.get("/v1/files")).status_code == 401
        assert (await answers(ada, batch), test.records[0].caller) == (echoes(1), "ada")


@pytest.mark.parametrize(
    "name", ["../../escaped.jsonl", "C:\\temp\\a.jsonl", "résumé 日本.jsonl", "a'; drop table files;--"]
)
async def test_a_files_name_is_only_text(name, tmp_path):
    async with batching(tmp_path) as (test, sdk):
        file = await sdk.files.create(file=(name, numbered(1)), purpose="batch")
        assert name.endswith(file.filename)
        assert stored(tmp_path) == [file.id]
        assert file.id in (await test.client.get(f"/v1/files/{file.id}/content")).headers["content-disposition"]
        assert [path.name for path in tmp_path.iterdir()] == ["llmgate-batches"]
        assert (await test.client.get("/v1/files/..%2Fbatches.sqlite3/content")).status_code == 404


async def test_a_bad_upload_is_refused_and_leaves_nothing(tmp_path):
    async def unmeasured():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
        for _ in range(100):
            yield b"x" * 100

    form, good = {"content-type": "multipart/form-data; boundary=b"}, ("f", numbered(3))
    cases = [
        ({"files": {"file": ("f", numbered(4))}}, 413, "more than 3 requests (max_lines)"),
        ({"files": {"file": ("f", b"x" * 1001)}}, 413, "1000 bytes (max_bytes)"),
        ({"content": unmeasured(), "headers": form, "data": None}, 413, "max_bytes"),
        ({"files": {"file": ("f", b"\r\n \n")}}, 400, "empty"),
        ({"files": {"file": ("f", b"{}\n\xe9")}}, 400, "Line 2 is not valid UTF-8. Save the file as UTF-8."),
        ({"files": {"file": ("f", b"\xe9", "text/plain; charset=utf-8")}}, 400, "invalid_encoding"),
        ({"files": {"file": ("f", b"\xe9", "text/plain; charset=unknown")}}, 400, "invalid_encoding"),
        ({"files": {"file": ("f", b"\xe9", "text/plain; charset=zip")}}, 400, "invalid_encoding"),
        ({"files": {"file": ("f", b"\xe9\n" * 4, "text/plain; charset=latin-1")}}, 413, "max_lines"),
        ({"files": {"other": good}}, 400, "no `file`"),
        ({"files": [("file", good), ("file", good)]}, 400, "one `file`"),
        ({"files": {"file": good}, "data": {"purpose": "fine-tune"}}, 400, "`purpose`"),
        ({"files": {"file": good}, "data": {"purpose": "batch", "expires_after[seconds]": "-1"}}, 400, "expires_after"),
        (
            {"content": b"--b\r\nContent-Disposition: form-data; name=file\r\n\r\ncut", "headers": form, "data": None},
            400,
            "malformed",
        ),
        ({"content": numbered(1), "data": None}, 415, "multipart/form-data"),
    ]
    async with batching(tmp_path, max_lines=3, max_bytes=1000) as (test, sdk):
        for options, status, words in cases:
            reply = await test.client.post("/v1/files", **{"data": {"purpose": "batch"}} | options)
            assert reply.status_code == status, reply.text
            assert words in reply.text, reply.text
            assert stored(tmp_path) == [], reply.text
        assert (await run(sdk, numbered(3) + b"\n\n\n")).status == "completed"


@pytest.mark.parametrize(
    ("text", "encoding", "stated"),
    [("3 €", "cp1252", "windows-1252"), ("привет", "cp1251", "windows-1251"), ("café", "utf-8", "ISO-8859-1")],
)
async def test_a_stated_charset_is_used_for_a_file_that_is_not_unicode(text, encoding, stated, tmp_path):
    content = jsonl([request("a", text)])
    upload = "f", content.decode().encode(encoding), f"text/plain; charset={stated}"
    async with batching(tmp_path) as (_, sdk):
        file = await sdk.files.create(file=upload, purpose="batch")
        assert file.bytes == len(content)
        batch = await sdk.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        assert await answers(sdk, await ended(sdk, batch)) == [("a", text)]


@pytest.mark.parametrize("label", ["application/octet-stream", "text/plain; charset=ISO-8859-1"])
async def test_a_file_in_a_code_page_that_nobody_stated_is_refused(label, tmp_path):
    content = jsonl([request("a", "привет")]).decode().encode("cp1251")
    async with batching(tmp_path) as (_, sdk):
        with pytest.raises(openai.BadRequestError, match="Save the file as UTF-8"):
            await sdk.files.create(file=("f", content, label), purpose="batch")


async def test_a_huge_upload_is_refused_before_it_is_sent_and_a_broken_one_is_removed(tmp_path):
    head = b"POST /v1/files HTTP/1.1\r\nhost: h\r\ncontent-type: multipart/form-data; boundary=b\r\n"
    async with batching(tmp_path) as (test, _):
        for size in (300_000_000, 1000):
            reader, writer = await asyncio.open_connection("127.0.0.1", int(test.url.rpartition(":")[2]))
            writer.write(head + b"content-length: %d\r\n\r\n" % size)
            if size > 1000:
                assert b" 413 " in await reader.readline()
            else:
                await until(lambda: stored(tmp_path))
            writer.close()
            await until(lambda: not stored(tmp_path))


async def test_a_bad_request_to_create_a_batch_names_the_field(tmp_path):
    cases = [
        ({"endpoint": "/v1/videos"}, 400, "`endpoint` must be one of"),
        ({"completion_window": "soon"}, 400, "`completion_window`"),
        ({"input_file_id": 7}, 400, "input_file_id"),
        ({"input_file_id": "file-none"}, 404, "no file 'file-none'"),
        ({"metadata": {"a": "x" * 513}}, 400, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 0}}, 400, "output_expires_after"),
    ]
    async with batching(tmp_path) as (test, sdk):
        file = await sdk.files.create(file=("f", numbered(1)), purpose="batch")
        for change, status, words in cases:
            reply = await test.client.post("/v1/batches", json={"input_file_id": file.id, "endpoint": CHAT} | change)
            assert reply.status_code == status, reply.text
            assert words in reply.text, reply.text
        assert (await sdk.batches.list()).data == []


async def test_bad_lines_fail_the_job_by_number_before_any_runs(tmp_path):
    content = jsonl([request("a")]) + b"\n{oops}\n" + jsonl([request("a"), request("b") | {"url": "/v1/embeddings"}])
    async with batching(tmp_path) as (test, sdk):
        batch = await run(sdk, content)
        assert batch.status == "failed"
        assert batch.failed_at >= batch.created_at
        assert test.records == []
        found = [(error.line, error.code) for error in batch.errors.data]
        assert found == [(3, "invalid_json_line"), (4, "duplicate_custom_id"), (5, "invalid_url")]
        assert batch.errors.data[1].message == "Line 4 repeats the `custom_id` 'a' of line 1."
        assert len((await run(sdk, b"nonsense\n" * 500)).errors.data) == 100


async def test_an_input_may_be_deleted_as_soon_as_its_job_is_made(tmp_path):
    (server := echo()).script(Answer(after=0, hold=(release := asyncio.Event())))
    async with batching(tmp_path, server, jobs_at_once=1) as (_, sdk):
        blocker, batch = await start(sdk, numbered(1)), await start(sdk, numbered(3))
        await until(lambda: server.active)
        await sdk.files.delete(batch.input_file_id)
        assert (await sdk.batches.retrieve(batch.id)).status == "validating"
        release.set()
        assert await answers(sdk, await ended(sdk, batch)) == echoes(3)
        assert (await ended(sdk, blocker)).status == "completed"


async def test_old_files_and_jobs_expire_and_what_a_crash_left_is_removed(tmp_path, monkeypatch):
    def later(seconds):
        monkeypatch.setattr("llmgate_batch.batches.store.now", lambda: int(time.time()) + seconds)

    async with batching(tmp_path) as (_, sdk):
        expiry = {"anchor": "created_at", "seconds": 3600}
        await sdk.files.create(file=("f", numbered(1)), purpose="batch", expires_after=expiry)
        batch = await run(sdk, numbered(1), output_expires_after=expiry)
        later(3700)
        assert [file.id async for file in sdk.files.list()] == [batch.input_file_id]
        with pytest.raises(openai.NotFoundError, match="may have expired"):
            await sdk.files.content(batch.output_file_id)
    for name in ("files/file-halfwritten", "jobs/batch_ended.sqlite3-wal", "files/notes.txt"):
        (tmp_path / "llmgate-batches" / name).touch()
    async with batching(tmp_path):
        await until(lambda: stored(tmp_path) == [batch.input_file_id, "notes.txt"])
    later(31 * 86400)
    async with batching(tmp_path) as (_, sdk), asyncio.timeout(10):
        while (await sdk.batches.list()).data:
            await asyncio.sleep(0.01)
        assert stored(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("damage", ["newer", "garbage"])
async def test_a_store_that_cannot_be_read_is_named_and_left_alone(damage, tmp_path):
    path = tmp_path / "batches.sqlite3"
    if damage == "newer":
        with closing(sqlite3.connect(path)) as database:
            database.execute("pragma user_version = 3")
    else:
        path.write_text("not a database " * 100)
    gateway = Gateway(plugins=[Batches(tmp_path)], open=True)
    with pytest.raises(ConfigError, match="has format 3" if damage == "newer" else "cannot be read"):
        await gateway.start()
    await gateway.stop()
    assert path.stat().st_size


async def test_the_contract(tmp_path):
    await check_plugin(Batches(tmp_path))
