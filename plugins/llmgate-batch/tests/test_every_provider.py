"""What a client of any dialect gets from every provider."""

import asyncio

import pytest

from llmgate.testing import Answer, Refusal, rig, serve, until
from tests import dialects
from tests.support import hang_up, read_until

from .scripted import RULE, ask, cleaned_up, deferred_to, deferring, said

KEYED = {"idempotency-key": "order-1"}
ALIAS = {"use": "prefix", "name": "alias", "aliases": {"sim": {"model": "big", "tags": {"tier": "batch"}}}}
BEATS = {"use": "heartbeat", "interval": 0.02, "immediate": True}


def post(test, dialect, text="Hello", headers=None, body=None, **fields):
    body = (body or dialects.request(dialect, text)) | {"model": "batch/big"} | fields
    return asyncio.ensure_future(test.client.post(dialects.PATHS[dialect], json=body, headers=headers))


async def test_each_sdk_gets_text_tool_calls_and_usage_whether_or_not_it_streams(any_format, tmp_path):
    calls = [("look", {"city": "Zürich"}), ("look", {"city": "Oslo"})]
    any_format.replies["Hello"] = Answer("Let me look.", calls)
    async with deferring(tmp_path, any_format, plugins=[ALIAS, BEATS]) as test:
        cases = [(dialect, stream) for dialect in dialects.PATHS for stream in (False, True)]
        answers = await asyncio.gather(*(dialects.ask(test.url, dialect, stream=stream) for dialect, stream in cases))
        assert [(answer.text, answer.calls) for answer in answers] == [("Let me look.", calls)] * len(cases)
        await cleaned_up(test, any_format)
        await until(lambda: len(test.records) == len(cases))
        assert {(record.backend, record.usage.estimated) for record in test.records} == {("deferred", False)}
        assert sorted(a.tokens for a in answers) == sorted(record.usage.completion_tokens for record in test.records)
        assert sum(map(len, any_format.jobs)) == len(cases)


async def test_a_tools_result_is_taken_in_every_dialect(any_format, tmp_path):
    async with deferring(tmp_path, any_format) as test:
        bodies = {
            name: dialects.with_tool_turn(name, "Be brief.", "Go.", {"a": 1}, "Sunny.") for name in dialects.PATHS
        }
        replies = await asyncio.gather(*(post(test, name, body=body) for name, body in bodies.items()))
        assert [(reply.status_code, "Sunny." in reply.text) for reply in replies] == [(200, True)] * 4


async def test_each_caller_gets_its_own_result_and_a_bad_line_fails_only_its_caller(any_format, tmp_path):
    any_format.replies["bad"] = Refusal(400, "Too hot.")
    texts = ["one", "bad", "two\u2028lines", 'é\n"', "five"]
    async with deferring(tmp_path, any_format, window=60, max_calls=5) as test:
        replies = await asyncio.gather(*(ask(test, text) for text in texts))
        bad, _ = replies.pop(1), texts.pop(1)
        assert [(said(reply), reply.json()["model"]) for reply in replies] == [(text, "batch/big") for text in texts]
        assert (bad.status_code, bad.headers["x-should-retry"], "Too hot." in bad.text) == (400, "false", True)
        await cleaned_up(test, any_format)
        assert len(any_format.jobs) == 1


async def test_a_waiting_stream_gets_beats(provider, tmp_path):
    provider.held = True
    async with deferring(tmp_path, provider, plugins=[BEATS | {"text": "batch pending"}]) as test:
        async with test.stream(model="batch/big") as reply:
            lines = reply.aiter_lines()
            await until(lambda: provider.asked["poll"])
            for _ in range(3):
                await read_until(lines, ": batch pending")
            provider.held = False
            assert "Hello" in "".join(await read_until(lines, "[DONE]"))


async def test_a_call_gets_all_of_its_choices_and_its_retry_pays_for_none(provider, tmp_path):
    async with deferring(tmp_path, provider, window=0.2) as test:
        for _ in range(2):
            choices = (await ask(test, n=3, headers=KEYED)).json()["choices"]
            assert [(c["index"], c["message"]["content"]) for c in choices] == [(n, "Hello") for n in range(3)]
        assert provider.jobs == [["Hello"] * (3 if provider.kind == "anthropic" else 1)]


@pytest.mark.parametrize("fault", ["reset", 500, "page"])
async def test_a_create_whose_answer_is_lost_is_not_repeated(fault, provider, tmp_path):
    provider.faults["create"].append([fault])
    async with deferring(tmp_path, provider) as test:
        assert (said(await ask(test)), provider.asked["create"]) == ("Hello", 1)
        await cleaned_up(test, provider)


async def test_a_create_that_did_not_work_is_repeated(provider, tmp_path):
    provider.faults["create"].append(500)
    async with deferring(tmp_path, provider) as test:
        assert (said(await ask(test)), provider.jobs) == ("Hello", [["Hello"]])
        await cleaned_up(test, provider)


async def test_an_earlier_job_of_the_same_call_is_not_taken_for_one_that_was_never_created(provider, tmp_path):
    provider.faults["delete"] += [403] * 10
    async with deferring(tmp_path, provider, keep=0.001) as test:
        assert said(await ask(test, headers=KEYED)) == "Hello"
        await until(lambda: provider.asked["delete"])
        provider.replies["Hello"] = Answer("Anew.")
        provider.faults["create"].append(500)
        async with asyncio.timeout(10):
            while (answer := said(await ask(test, headers=KEYED))) == "Hello":
                assert provider.asked["create"] == 1  # The first answer is still stored.
        assert (answer, len(provider.jobs)) == ("Anew.", 2)


async def test_a_retry_in_any_dialect_joins_its_job_after_a_restart(provider, tmp_path):
    provider.held = True
    async with serve(provider.app, lifespan="off") as hosted:
        plugins = [RULE, deferred_to(provider, hosted.url, tmp_path)]
        async with rig(plugins=plugins, directory=tmp_path) as before:
            calls = [post(before, dialect, dialect, KEYED) for dialect in dialects.PATHS]
            await until(lambda: sum(map(len, provider.jobs)) == 4)
            await asyncio.gather(*map(hang_up, calls))
        provider.held = False
        async with rig(plugins=plugins, directory=tmp_path) as after:
            replies = await asyncio.gather(*(post(after, name, name, KEYED, stream=True) for name in dialects.PATHS))
            assert [f'"{name}"' in reply.text for name, reply in zip(dialects.PATHS, replies, strict=True)] == [
                True
            ] * 4
            await cleaned_up(after, provider)
    assert sorted(text for job in provider.jobs for text in job) == sorted(dialects.PATHS)


async def test_another_cap_in_ollamas_options_makes_a_new_call(provider, tmp_path):
    async with deferring(tmp_path, provider) as test:
        for cap in (50, 60, 50):
            assert (await post(test, "ollama", headers=KEYED, options={"num_predict": cap})).is_success
        assert len(provider.jobs) == 2


async def test_a_setting_that_a_line_is_refused_for_is_left_out_and_the_answer_is_paid_for_once(provider, tmp_path):
    def reply(body):
        return Refusal(400, "`temperature` is not supported.") if "temperature" in str(body) else Answer("Hi.")

    provider.reply = provider.server.answer = reply
    async with deferring(tmp_path, provider) as test:
        for _ in range(2):  # The second time, translation remembers the refusal, and writes another request.
            reply = await post(test, "ollama", headers=KEYED, options={"temperature": 0.5})
            assert reply.json()["message"]["content"] == "Hi."
        assert ["temperature" in str(bodies) for bodies in provider.requests] == [True, False]


async def test_a_job_that_may_be_paid_for_is_not_sent_again_without_a_setting(provider, tmp_path):
    provider.faults["poll"] += [provider.error(404, "No temperature here.")] * 4
    async with deferring(tmp_path, provider) as test:
        reply = await post(test, "ollama", options={"temperature": 0.5})
        assert (reply.status_code, "the job was lost" in reply.text, len(provider.jobs)) == (502, True, 1)


async def test_an_overflow_has_the_words_on_which_agents_compact(provider, tmp_path):
    words = {
        "anthropic": "prompt is too long: 9 tokens > 8 maximum",
        "openai": "The input token count (9) exceeds the maximum number of tokens allowed (8).",
    }
    provider.replies["Hello"] = Refusal(400, words[provider.kind])
    async with deferring(tmp_path, provider) as test:
        messages, chat = await asyncio.gather(post(test, "messages"), ask(test))
        assert (messages.status_code, "prompt is too long" in messages.text) == (400, True)
        assert (said(chat), sum(map(len, provider.jobs))) == ((400, "context_length_exceeded"), 2)


async def test_a_second_turn_can_name_the_previous_response(provider, tmp_path):
    async with deferring(tmp_path, provider, plugins=["responses"]) as test:
        first = await post(test, "responses", "First.")
        second = await post(test, "responses", "Second.", previous_response_id=first.json()["id"])
        assert second.json()["output"][-1]["content"][0]["text"] == "Second."
        assert "First." in str(provider.requests[1]) or first.json()["id"] in str(provider.requests[1])


async def test_a_conversation_can_be_compacted(provider, tmp_path):
    async with deferring(tmp_path, provider) as test:
        reply = await test.client.post("/v1/responses/compact", json={"model": "batch/big", "input": "Hello"})
        assert (reply.json()["output"][-1]["type"], reply.headers["x-llmgate-backend"]) == ("compaction", "deferred")
        assert (await post(test, "responses")).is_success


async def test_no_secret_of_the_providers_is_shown(provider, tmp_path, caplog):
    caplog.set_level("DEBUG", "llmgate")
    provider.faults["create"].append(403)
    async with deferring(tmp_path, provider) as test:
        reply = await ask(test)
        assert (said(reply), "No create for" in reply.text) == ((502, "batch_not_submitted"), True)
        assert [secret for secret in ("sk-provider", "ya29") if secret in reply.text + caplog.text] == []
