"""What is particular to Vertex AI: its job states, its bucket and its credentials."""

import asyncio
import json
import sys

import google.auth
import pytest
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.service_account import Credentials

from llmgate import ConfigError, Gateway
from llmgate.testing import until

from .scripted import ask, cleaned_up, deferred_to, deferring, jobs_are, response, said
from .vertex import ACCOUNT, BUCKET, PROJECT, Vertex, VertexOpenModels

WAITING = ("QUEUED", "PENDING", "RUNNING", "PAUSED", "UPDATING", "UNSPECIFIED")


@pytest.mark.parametrize(
    ("state", "told"),
    [
        ("SUCCEEDED", (502, "batch_result_missing")),
        ("PARTIALLY_SUCCEEDED", (502, "batch_result_missing")),
        ("FAILED", (502, "batch_failed")),
        ("CANCELLED", (502, "batch_cancelled")),
        ("EXPIRED", (504, "batch_expired")),
    ],
)
async def test_however_a_job_ends_the_lines_that_ran_are_answered(state, told, tmp_path):
    provider = Vertex((*WAITING, state))
    provider.replies["never"] = None
    async with deferring(tmp_path, provider, window=60, max_calls=4, longest_poll=0.01) as test:
        replies = await asyncio.gather(*(ask(test, text) for text in ("a", "never", "b", "c")))
        assert (list(map(said, replies)), provider.asked["poll"]) == (["a", told, "b", "c"], len(WAITING) + 1)
        await cleaned_up(test, provider)


@pytest.mark.parametrize(
    ("stand_in", "result", "told"),
    [
        (Vertex, {"error": {"code": 3, "message": "Too hot."}}, (400, "invalid_request")),
        (Vertex, {"status": "Too hot.", "response": {}}, (502, "batch_failed")),
        (Vertex, {"status": '{"code": 8, "message": "Too hot."}'}, (429, "batch_failed")),
        (Vertex, {"status": "Too hot.", "response": ""}, (502, "batch_failed")),
        (Vertex, {"status": {"code": 3, "message": "Too hot."}}, (400, "invalid_request")),
        (VertexOpenModels, {"response": '{"error": {"code": 400, "message": "Too hot."}}'}, (400, "invalid_request")),
        (VertexOpenModels, {"error": {"code": 4, "message": "Too hot."}}, (504, "batch_failed")),
        (VertexOpenModels, response({"error": {"message": "Too hot.", "code": "hot"}}, 400), (400, "hot")),
    ],
)
async def test_each_form_of_a_failed_line(stand_in, result, told, tmp_path):
    async def failed(line):
        return line | result

    provider = stand_in()
    provider.gemini_result = provider.open_result = failed
    async with deferring(tmp_path, provider) as test:
        reply = await ask(test)
        assert (said(reply), reply.json()["error"]["message"]) == (told, "Backend 'deferred': Too hot.")


@pytest.mark.parametrize("stand_in", [Vertex, VertexOpenModels])
@pytest.mark.parametrize("no_error", [{}, {"code": 0, "message": ""}, {"code": None}, "null", None])
async def test_an_answer_is_read_from_json_text_and_beside_an_empty_error(stand_in, no_error, tmp_path):
    def as_text(result):
        async def rewritten(line):
            columns = (await result(line)).items()
            return {name: json.dumps(v) if isinstance(v, dict) else v for name, v in columns} | {"error": no_error}

        return rewritten

    provider = stand_in()
    provider.gemini_result, provider.open_result = as_text(provider.gemini_result), as_text(provider.open_result)
    async with deferring(tmp_path, provider, window=60, max_calls=2) as test:
        assert list(map(said, await asyncio.gather(ask(test, "a"), ask(test, "b")))) == ["a", "b"]


@pytest.mark.parametrize("name", ["errors_0001.jsonl", "incremental_predictions/a.jsonl", "predictions.jsonl"])
async def test_a_line_that_was_tried_twice_gets_its_answer_and_not_its_error(name, tmp_path):
    provider = Vertex()
    provider.held = True
    async with deferring(tmp_path, provider) as test:
        call = ask(test)
        await until(lambda: provider.lines)
        [job], [[line]], [upload] = provider.batches, provider.lines.values(), provider.files
        folder = upload.replace("input.jsonl", f"output/prediction-model-{job['createTime']}")
        provider.files[f"{folder}/{name}"] = json.dumps(line | {"status": "Try again."}).encode()
        provider.held = False
        assert said(await call) == "Hello"
        await cleaned_up(test, provider)


@pytest.mark.parametrize("code", [2, 9, 13])
async def test_a_jobs_error_that_may_quote_a_line_reaches_no_other_caller(code, tmp_path, caplog):
    provider = Vertex()
    provider.failure = lambda questions: {"code": code, "message": f"Cannot read {questions}."}
    async with deferring(tmp_path, provider, window=60, max_calls=2) as test:
        mine, _ = await asyncio.gather(ask(test), ask(test, "Private words"))
        assert (said(mine), f"code {code}" in mine.text) == ((502, "batch_failed"), True)
        assert "Private words" not in mine.text + caplog.text


async def test_only_admins_see_a_jobs_note_and_nobody_sees_its_project(tmp_path):
    provider = Vertex()
    provider.faults["poll"] += [503] * 1000
    async with deferring(tmp_path, provider) as test:
        call = ask(test)
        await jobs_are(test, lambda jobs: any("No poll" in job["note"] for job in jobs))
        [job] = (await test.gateway.status(for_admin=False))["deferred"]["jobs"]
        assert (job["id"], job["state"], "note" in job) == ("0", "running", False)
        provider.faults.clear()
        assert said(await call) == "Hello"


async def test_a_line_that_fails_the_whole_job_is_found_and_fails_alone(tmp_path):
    provider, texts = Vertex(), ["a", "b", "c", "bad", "d"]
    provider.failure = lambda questions: "bad" in questions and {"code": 3, "message": "Failed to import data."}
    async with deferring(tmp_path, provider, window=60, max_calls=5) as test:
        replies = await asyncio.gather(*(ask(test, text) for text in texts))
        assert list(map(said, replies)) == ["a", "b", "c", (400, "invalid_request"), "d"]
        assert sorted(text for job in provider.jobs if "bad" not in job for text in job) == ["a", "b", "c", "d"]
        await cleaned_up(test, provider)


async def test_calls_wait_while_the_quota_of_jobs_is_used_up(tmp_path):
    provider = Vertex()
    provider.faults["create"] += [429] * 4
    provider.failure = lambda questions: len(provider.jobs) == 1 and {"code": 8, "message": "Quota exceeded."}
    async with deferring(tmp_path, provider) as test:
        assert (said(await ask(test)), len(provider.jobs)) == ("Hello", 2)
        await cleaned_up(test, provider)


async def test_a_failed_job_says_why_without_naming_the_account(tmp_path):
    words = f"{ACCOUNT} does not have storage.objects.get access to gs://{BUCKET}/a in projects/{PROJECT}."
    provider = Vertex()
    provider.failure = lambda questions: {"code": 7, "message": words}
    async with deferring(tmp_path, provider) as test:
        reply = await ask(test)
        assert (said(reply), "storage.objects.get" in reply.text) == ((502, "batch_failed"), True)
        assert [name for name in (PROJECT, BUCKET) if name in reply.text] == []
        await cleaned_up(test, provider)


@pytest.mark.parametrize(
    ("options", "words"), [({"bucket": "absent"}, "bucket does not exist"), ({"models": {"big": "gpt"}}, "not exist")]
)
async def test_a_wrong_bucket_or_model_is_named_at_once(options, words, tmp_path):
    async with deferring(tmp_path, provider := Vertex(), **options) as test:
        reply = await ask(test)
        assert (said(reply), words in reply.text) == ((502, "batch_not_submitted"), True)
        await cleaned_up(test, provider)


async def test_a_lost_upload_is_deleted_and_no_other_object_is(tmp_path):
    provider = Vertex()
    provider.files |= (others := {"jobs/llmgate-0123/input.jsonl": b"{}", "jobs/notes": b"", "other": b""})
    provider.faults["upload"] += [[504]] * 3
    async with deferring(tmp_path, provider) as test:
        assert said(await ask(test)) == "Hello"
        await jobs_are(test, lambda jobs: not jobs)
        assert provider.files == others


async def test_open_models_get_openais_lines_for_chat_and_embeddings(tmp_path):
    async with deferring(tmp_path, provider := VertexOpenModels()) as test:
        assert said(await ask(test, seed=7)) == "Hello"
        reply = await test.client.post("/api/embed", json={"model": "batch/big", "input": ["a", "b"]})
        assert len(reply.json()["embeddings"]) == 2
    assert {job["model"] for job in provider.batches} == {"publishers/meta/models/llama-3.3-70b-instruct-maas"}
    [[chat], [embedding]] = provider.lines.values()
    assert (chat["body"]["model"], chat["body"]["seed"], embedding["url"]) == (provider.model, 7, "/v1/embeddings")


@pytest.mark.parametrize("stand_in", [Vertex, VertexOpenModels])
async def test_a_caller_cannot_have_the_model_read_from_a_bucket(stand_in, tmp_path):
    async with deferring(tmp_path, provider := stand_in()) as test:
        for held in ({"url": f"gs://{BUCKET}/a"}, f" GS://{BUCKET}/a"):
            content = [{"type": "image_url", "image_url": held}]
            assert said(await ask(test, content)) == (400, "unsupported_parameter")
        assert not provider.asked
        assert said(await ask(test, [{"type": "text", "text": "gs://a"}])) == "gs://a"


async def test_a_token_is_reused_while_it_lasts_and_replaced_if_it_is_revoked(tmp_path):
    async with deferring(tmp_path, provider := Vertex()) as test:
        assert (said(await ask(test)), len(provider.tokens)) == ("Hello", 1)
        await cleaned_up(test, provider)
        provider.tokens.clear()
        assert (said(await ask(test)), len(provider.tokens), provider.refused) == ("Hello", 1, 1)


async def test_a_token_is_renewed_before_it_expires_and_a_job_outlasts_an_outage_of_the_token_service(tmp_path):
    provider = Vertex()
    provider.held, provider.token_seconds = True, 60  # Google's library renews a token in its last few minutes.
    async with deferring(tmp_path, provider) as test:
        call = ask(test)
        await until(lambda: provider.asked["poll"])
        provider.tokens.clear()
        provider.faults["token"] += ["reset", 400]
        await until(lambda: not provider.faults["token"])
        provider.held = False
        assert (said(await call), len(provider.jobs)) == ("Hello", 1)
        assert (bool(provider.tokens), provider.refused <= 1) == (True, True)


async def test_a_refused_key_is_named_at_once(tmp_path):
    async with deferring(tmp_path, provider := Vertex()) as test:
        provider.faults["token"].append(400)
        reply = await ask(test)
        assert (said(reply), "refused the gateway's credentials" in reply.text) == ((502, "batch_not_submitted"), True)
        assert set(provider.asked) == {"token"}


async def test_with_no_key_file_googles_library_is_asked_for_credentials(tmp_path, monkeypatch):
    def default(scopes):
        if not found:
            raise DefaultCredentialsError
        return Credentials.from_service_account_file(tmp_path / "key.json", scopes=scopes), None

    found = False
    monkeypatch.setattr(google.auth, "default", default)
    async with deferring(tmp_path, Vertex(), credentials=None) as test:
        assert "has no Google credentials" in (await ask(test)).text
        found = True
        assert said(await ask(test)) == "Hello"


def configured(folder, **options):
    return Gateway(plugins=[deferred_to(Vertex(), "http://127.0.0.1:1", folder, **options)], directory=folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"project": None}, "missing key 'project'"),
        ({"location": "us-central1.example.com/"}, "location must be like"),
        ({"bucket": "s3://bucket"}, "bucket must be like"),
        ({"api_key": "key"}, "no api_key"),
        ({"storage_url": "ftp://host"}, "storage_url must be like"),
        ({"models": ["a b"]}, "'a b' must be like"),
        ({"models": ["anthropic/claude-sonnet-4-5"]}, 'Use provider = "anthropic"'),
        ({"credentials": "absent.json"}, "absent.json cannot be read"),
        ({"credentials": "user.json"}, "not a service account's JSON key"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, words, tmp_path):
    (tmp_path / "user.json").write_text(json.dumps({"type": "authorized_user", "refresh_token": "secret"}))
    with pytest.raises(ConfigError, match=words) as raised:
        configured(tmp_path, **options)
    assert "secret" not in str(raised.value)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "llmgate_batch.deferred.vertex.credentials", raising=False)
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(ConfigError, match=r"llmgate-batch\[vertex\]"):
        configured(tmp_path)


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("europe-west4", "europe-west4-aiplatform.googleapis.com"),
        ("global", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
    ],
)
def test_the_location_chooses_the_endpoint(location, host, tmp_path):
    options = deferred_to(Vertex(), "http://127.0.0.1:1", tmp_path) | {"location": location, "url": None}
    gateway = Gateway(plugins=[options], directory=tmp_path)
    [backend] = next(plugin for plugin in gateway.plugins if plugin.name == "deferred").instance.backends()
    assert backend.address.host == host
