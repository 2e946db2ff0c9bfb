"""Every status, error and page of a provider's API, and what each caller is then told."""

import asyncio
import time

import openai
import pytest

from llmgate.testing import until
from tests.support import HELLO, openai_client

from .message_batches import MessageBatches
from .scripted import KEY, Scripted, ask, cleaned_up, deferring, echo, jobs_are, response, said
from .vertex import Vertex

TOGETHER = {"window": 60, "max_calls": 2}
FALLING_BACK = {"use": "failover", "fallbacks": {"batch/big": ["sim"]}}


def unless_bad(result):
    return lambda body: result if body["messages"][-1]["content"] == "bad" else echo(body)


def refusal(status, message="Too hot.", code="too_hot"):
    return response({"error": {"message": message, "code": code, "param": "temperature"}}, status)


def no_response(code):
    return {"response": None, "error": {"code": code, "message": "Too hot."}}


@pytest.mark.parametrize(
    ("status", "result", "told", "words"),
    [
        ("completed", refusal(400), (400, "too_hot"), "Too hot."),
        ("completed", refusal(404), (404, "too_hot"), "Too hot."),
        ("completed", refusal(429), (429, "too_hot"), "Too hot."),
        ("completed", refusal(500, f"Bad {KEY}."), (500, "too_hot"), "Bad [hidden]."),
        ("completed", refusal(401, "Bad key sk-pr***789"), (502, "too_hot"), "refused the gateway's credentials"),
        ("completed", refusal(429, code="insufficient_quota"), (502, "insufficient_quota"), "the gateway's account"),
        ("completed", refusal(403, "Not for proj_Ab12Cd34Ef56."), (403, "too_hot"), "Not for [hidden]."),
        ("completed", refusal(200), (502, "too_hot"), "Too hot."),
        ("completed", response("<html>", 503), (503, "batch_failed"), "no answer"),
        ("completed", no_response("request_timeout"), (502, "request_timeout"), "Too hot."),
        ("completed", {"response": {"status_code": "what"}}, (502, "batch_result_missing"), "no result"),
        ("completed", None, (502, "batch_result_missing"), "no result"),
        ("expired", no_response("batch_expired"), (504, "batch_expired"), "Too hot."),
        ("expired", None, (504, "batch_expired"), "ended as expired"),
        ("cancelled", no_response("batch_cancelled"), (502, "batch_cancelled"), "Too hot."),
        ("cancelling", None, (502, "batch_cancelled"), "ended as cancelled"),
        ("failed", None, (502, "batch_failed"), "ended as failed"),
    ],
)
async def test_a_line_fails_only_its_caller_and_is_never_sent_again(status, result, told, words, tmp_path):
    provider = Scripted(unless_bad(result), ("in_progress", status))
    async with deferring(tmp_path, provider, plugins=[FALLING_BACK], **TOGETHER) as test:
        good, bad = await asyncio.gather(ask(test, "good"), ask(test, "bad"))
        assert (said(good), said(bad), bad.headers["x-should-retry"]) == ("good", told, "false")
        assert words in bad.json()["error"]["message"]
        await cleaned_up(test, provider)
        assert (len(provider.jobs), test.gateway.pool.get("deferred").state) == (1, "ready")
        assert [len(record.attempts) for record in test.records] == [1, 1]
        assert "Too hot" not in str([str(record.error) for record in test.records])


async def test_an_error_after_the_first_beat_is_raised_by_the_sdk(tmp_path):
    beats = {"use": "heartbeat", "immediate": True}
    async with deferring(tmp_path, Scripted(lambda body: refusal(400)), plugins=[beats]) as test:
        async with openai_client(test.url) as sdk:
            chunks = await sdk.chat.completions.create(model="batch/big", messages=HELLO, stream=True)
            with pytest.raises(openai.APIError, match="Too hot"):
                await anext(aiter(chunks))


async def test_a_line_that_fails_the_whole_job_fails_alone_and_the_rest_go_again(tmp_path):
    provider = Scripted()
    provider.errors = lambda lines: [
        {"code": "invalid_request", "message": "It says 'bad'.", "line": number}
        for number, line in enumerate(lines, 1)
        if line["body"]["messages"][-1]["content"] == "bad"
    ]
    async with deferring(tmp_path, provider, window=60, max_calls=3) as test:
        good, bad, fine = ask(test, "good"), ask(test, "bad"), ask(test, "fine")
        assert said(await bad) == (400, "invalid_request")
        assert "It says 'bad'." in (await bad).text
        assert list(map(said, await asyncio.gather(good, fine, ask(test, "late")))) == ["good", "fine", "late"]
        assert list(map(sorted, provider.jobs)) == [["bad", "fine", "good"], ["fine", "good", "late"]]
        await cleaned_up(test, provider)


async def test_a_job_that_fails_as_a_whole_tells_everyone_why(tmp_path):
    provider = Scripted()
    provider.errors = lambda lines: [{"code": "invalid_file", "message": "The file is unreadable."}]
    async with deferring(tmp_path, provider, **TOGETHER) as test:
        for reply in await asyncio.gather(ask(test), ask(test)):
            assert said(reply) == (502, "batch_failed")
            assert "The file is unreadable." in reply.text
        await cleaned_up(test, provider)
        assert len(provider.jobs) == 1


async def test_steps_that_fail_are_tried_again(tmp_path, caplog):
    provider = Scripted()
    provider.faults["upload"] += [429, "reset", 500]
    provider.faults["create"] += [429]
    provider.faults["poll"] += [500, "reset", 404, 429, "page", 401, 503, 404]
    provider.faults["content"] += [502, "reset", 404]
    provider.faults["delete"] += [500, ["reset"]]
    async with deferring(tmp_path, provider) as test:
        assert said(await ask(test)) == "Hello"
        await cleaned_up(test, provider)
        assert len(provider.jobs) == 1
        assert provider.asked["list"] == 0
        assert {step: left for step, left in provider.faults.items() if left} == {}
        assert "No poll for Bearer [hidden]" in caplog.text
        assert KEY not in caplog.text


async def test_a_paid_job_outlasts_an_outage_of_the_provider(provider, tmp_path):
    async with deferring(tmp_path, provider) as test:
        provider.held = True
        call = ask(test)
        await until(lambda: provider.asked["poll"])
        await test.hosted.kill()
        await jobs_are(test, lambda jobs: "ConnectError" in jobs[0]["note"])
        provider.held = False
        await test.hosted.start()
        assert (said(await call), len(provider.jobs)) == ("Hello", 1)


async def test_polls_back_off(tmp_path):
    async with deferring(tmp_path, provider := Scripted(statuses=["in_progress"] * 8 + ["completed"])) as test:
        began = time.monotonic()
        await ask(test)
        assert time.monotonic() - began > sum(min(0.01 * 1.5**step, 0.05) for step in range(provider.asked["poll"]))


@pytest.mark.parametrize("fault", ["reset", 500, 504, "page"])
async def test_a_create_whose_answer_is_lost_is_found_and_not_repeated(fault, tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        provider.faults["create"].append([fault])
        provider.faults["list"].append(500)
        provider.gates["create"] = asyncio.Event()
        call = ask(test)
        await until(lambda: provider.batches)
        for _ in range(250):
            provider.add()
        provider.gates["create"].set()
        assert (said(await call), provider.asked["create"], provider.asked["list"]) == ("Hello", 1, 1 + 3)


async def test_a_create_is_repeated_once_the_list_shows_that_it_failed(tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        for _ in range(300):
            provider.add(created_at=1)
        provider.add()
        provider.faults["create"].append(500)
        assert (said(await ask(test)), len(provider.jobs)) == ("Hello", 1)
        assert provider.asked["list"] == 3  # Three looks, each of which stops at the first page with old jobs.


async def test_a_create_that_cannot_be_looked_up_is_not_repeated(tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        provider.faults["create"].append([500])
        provider.faults["list"] += [404] * 10
        reply = await ask(test)
        assert (said(reply), reply.headers["x-should-retry"]) == ((502, "batch_lost"), "false")
        assert "may have been created" in reply.text
        assert provider.asked["create"] == 1


@pytest.mark.parametrize(
    ("step", "status", "tries"), [("upload", 413, 1), ("upload", 503, 4), ("create", 400, 1), ("create", 429, 4)]
)
async def test_a_job_that_cannot_be_submitted_says_why_and_may_be_asked_for_again(step, status, tries, tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        provider.faults[step] += [status] * tries
        reply = await ask(test, headers={"idempotency-key": "k"})
        assert said(reply) == (502 if tries == 1 else 503, "batch_not_submitted")
        assert reply.headers.get("x-should-retry") == ("false" if tries == 1 else None)
        assert f"answered {status}: No {step}" in reply.text
        assert provider.asked[step] == tries
        await cleaned_up(test, provider)
        assert said(await ask(test, headers={"idempotency-key": "k"})) == "Hello"


@pytest.mark.parametrize("step", ["poll", "content"])
@pytest.mark.parametrize("stand_in", [Scripted, Vertex])
async def test_a_job_that_the_provider_has_forgotten_is_given_up(step, stand_in, tmp_path):
    async with deferring(tmp_path, provider := stand_in()) as test:
        provider.faults[step] += [404] * 4
        assert said(await ask(test)) == (502, "batch_lost")
        await cleaned_up(test, provider)


@pytest.mark.parametrize("stand_in", [Scripted, MessageBatches, Vertex])
async def test_files_are_deleted_after_an_outage_that_outlasts_the_first_tries(stand_in, tmp_path):
    async with deferring(tmp_path, provider := stand_in()) as test:
        provider.faults["delete"] += [503] * 20
        assert said(await ask(test)) == "Hello"
        await until(lambda: not provider.files)
        assert (len(provider.faults["delete"]), len(provider.jobs)) == (0, 1)


async def test_a_call_whose_job_cannot_be_submitted_takes_its_fallback_at_once(provider, tmp_path):
    async with deferring(tmp_path, provider, deadline=600, fallbacks={"big": "sim"}) as test:
        provider.faults["create"].append(400)
        assert (await ask(test)).headers["x-llmgate-backend"] == "a"


@pytest.mark.parametrize("lost", [1, 4])
async def test_an_upload_whose_answer_is_lost_is_deleted_and_no_other_file_is(lost, tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        provider.files["other"], provider.filenames["other"] = b"{}", "llmgate-0123.jsonl"
        provider.faults["upload"] += [[504]] * lost
        assert (await ask(test)).status_code == (200 if lost == 1 else 503)
        await jobs_are(test, lambda jobs: not jobs)
        assert list(provider.files) == ["other"]
