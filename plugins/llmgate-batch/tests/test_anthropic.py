"""What is particular to Anthropic's Message Batches."""

import asyncio

import pytest
from llmgate_batch.deferred.journal import Journal
from llmgate_batch.storage import StoreError
from starlette.responses import JSONResponse

from llmgate import Gateway
from llmgate.testing import Answer, Refusal, rig, serve, until
from tests.support import HELLO, anthropic_client, hang_up

from .message_batches import MessageBatches
from .scripted import RULE, ask, cleaned_up, deferred_to, deferring, jobs_are, said

KEYED = {"idempotency-key": "order-1"}


async def undecided(test):
    await jobs_are(test, lambda jobs: any("has to end" in job["note"] for job in jobs))


async def test_a_lost_job_is_told_from_others_of_its_size_and_they_are_left_alone(tmp_path):
    provider = MessageBatches()
    provider.held, provider.gates["create"] = True, asyncio.Event()
    provider.faults["create"].append(["reset"])
    async with deferring(tmp_path, provider) as test:
        call = ask(test)
        await until(lambda: provider.batches)
        others = [provider.add(1), provider.add(1), *(provider.add(2) for _ in range(1000))]
        await provider.end(others[0])
        provider.gates["create"].set()
        await undecided(test)
        provider.held = False
        assert (said(await call), provider.asked["create"]) == ("Hello", 1)
        await cleaned_up(test, provider)
        assert (provider.cancelled, [batch for batch in others if "deleted" in batch]) == ([], [])


async def test_a_create_is_repeated_only_once_every_job_that_may_be_it_has_proved_not_to_be(tmp_path, monkeypatch):
    monkeypatch.setattr("llmgate_batch.deferred.anthropic._LATEST_LISTING", 0)
    provider = MessageBatches()
    provider.add(1)  # It was there before, so it is not waited for.
    provider.gates["create"] = asyncio.Event()
    provider.faults["create"].append(529)
    async with deferring(tmp_path, provider) as test:
        call = ask(test)
        await until(lambda: provider.asked["create"])
        other = provider.add(1)
        provider.gates["create"].set()
        await undecided(test)
        provider.add(1)  # It came too late.
        assert provider.jobs == []
        await provider.end(other)
        assert (said(await call), provider.jobs) == ("Hello", [["Hello"]])


async def test_the_gateways_own_other_jobs_are_not_waited_for(tmp_path):
    provider = MessageBatches()
    provider.held = True
    async with deferring(tmp_path, provider, max_calls=1) as test:
        calls = [ask(test, "a"), ask(test, "b")]
        await until(lambda: len(provider.jobs) == 2)
        provider.faults["create"].append(500)
        calls.append(ask(test, "c"))
        await until(lambda: len(provider.jobs) == 3)
        provider.held = False
        assert list(map(said, await asyncio.gather(*calls))) == ["a", "b", "c"]


async def test_a_restart_before_the_journal_has_the_jobs_id_waits_for_that_job(tmp_path):
    provider = MessageBatches()
    provider.held, provider.gates["create"] = True, asyncio.Event()
    async with serve(provider.app, lifespan="off") as hosted:
        plugins = [RULE, deferred_to(provider, hosted.url, tmp_path)]
        async with rig(plugins=plugins, directory=tmp_path) as before:
            call = ask(before, headers=KEYED)
            await until(lambda: provider.batches)
            await hang_up(call)
        provider.gates.pop("create").set()
        async with rig(plugins=plugins, directory=tmp_path) as after:
            retry = ask(after, headers=KEYED)
            await undecided(after)
            provider.held = False
            assert (said(await retry), provider.jobs) == ("Hello", [["Hello"]])
            await cleaned_up(after, provider)


async def test_a_worker_that_could_not_record_its_own_job_finds_it_again(tmp_path, monkeypatch):
    async def update(journal, entry):
        if entry.provider_id:
            raise StoreError.full()
        await recorded(journal, entry)

    async def save_results(*args):
        raise StoreError.full()

    recorded = Journal.update
    async with deferring(tmp_path, provider := MessageBatches(), longest_poll=0.2) as test:
        with monkeypatch.context() as full_disk:
            full_disk.setattr(Journal, "update", update)
            full_disk.setattr(Journal, "save_results", save_results)
            assert said(await ask(test, headers=KEYED)) == "Hello"
        await until(lambda: not provider.files)
        assert (said(await ask(test, headers=KEYED)), provider.jobs) == ("Hello", [["Hello"]])


async def test_a_retry_is_the_same_call_though_the_worker_has_forgotten_its_signed_thinking(tmp_path):
    provider, tools = MessageBatches(), [{"type": "function", "function": {"name": "look"}}]
    provider.replies["Hello"] = Answer("", [("look", {})], reasoning="I should look.")
    async with serve(provider.app, lifespan="off") as hosted:
        plugins, fields = [RULE, deferred_to(provider, hosted.url, tmp_path)], {"reasoning_effort": "low"}
        async with rig(plugins=plugins, directory=tmp_path) as before:
            message = (await ask(before, tools=tools, **fields)).json()["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Sunny."}
            fields |= {"tools": tools, "messages": [*HELLO, message, result], "headers": KEYED}
            assert said(await ask(before, **fields)) == "Sunny."
            assert provider.requests[1][0]["messages"][1]["content"][0]["thinking"] == "I should look."
        async with rig(plugins=plugins, directory=tmp_path) as after:
            assert (said(await ask(after, **fields)), len(provider.jobs)) == ("Sunny.", 2)


async def test_each_version_and_set_of_betas_has_a_job_of_its_own(tmp_path):
    async with deferring(tmp_path, provider := MessageBatches()) as test, anthropic_client(test.url) as sdk:
        fields = {"model": "batch/big", "messages": HELLO, "max_tokens": 2000}
        edits = {"betas": ["context-management-2025-06-27"], "context_management": {"edits": []}}
        thinking = {"type": "enabled", "budget_tokens": 1024}
        plain, beta, chat = await asyncio.gather(
            sdk.messages.create(**fields, thinking=thinking), sdk.beta.messages.create(**fields, **edits), ask(test)
        )
        assert (plain.content[0].type, beta.content[0].text, said(chat)) == ("thinking", "Hello", "Hello")
        version = sdk.default_headers["anthropic-version"]
        assert {(sent["anthropic-version"], sent.get("anthropic-beta")) for sent in provider.headers.values()} == {
            (version, None),
            (version, "context-management-2025-06-27"),
            ("2023-06-01", None),
        }


async def test_a_streamed_message_has_only_anthropics_fields(tmp_path):
    async with deferring(tmp_path, MessageBatches()) as test, anthropic_client(test.url) as sdk:
        async with sdk.messages.stream(model="batch/big", messages=HELLO, max_tokens=9) as stream:
            message = await stream.get_final_message()
    assert (message.content[0].text, message.model, message.model_extra) == ("Hello", "batch/big", {})


async def test_each_way_that_a_line_ends_reaches_its_caller(tmp_path, caplog):
    provider = MessageBatches()
    provider.expiring = {"late"}
    provider.replies = {str(status): Refusal(status, "Not in wrkspc_01AB.") for status in (400, 402, 403, 529)}
    async with deferring(tmp_path, provider, window=60, max_calls=6) as test:
        replies = await asyncio.gather(*(ask(test, text) for text in ("good", "late", *provider.replies)))
        assert list(map(said, replies)) == [
            "good",
            (504, "batch_expired"),
            (400, "invalid_request_error"),
            (502, "billing_error"),
            (403, "permission_error"),
            (503, "overloaded_error"),
        ]
        assert "wrkspc" not in "".join(reply.text for reply in replies) + caplog.text


@pytest.mark.parametrize(("change", "told"), [("cancel_initiated_at", "batch_cancelled"), ("deleted", "batch_lost")])
async def test_a_job_that_someone_else_cancels_or_deletes(change, told, tmp_path):
    provider = MessageBatches()
    provider.held = True
    async with deferring(tmp_path, provider) as test:
        call = ask(test)
        await until(lambda: provider.batches)
        provider.batches[0][change] = "2026-01-01T00:00:00Z"
        assert (said(await call), len(provider.jobs)) == ((502, told), 1)


async def test_a_line_for_which_the_whole_job_is_refused_fails_alone(tmp_path, caplog):
    provider, texts = MessageBatches(), ["a", "b", "secret", "c", "d"]
    provider.invalid = {"secret"}
    async with deferring(tmp_path, provider, window=60, max_calls=5) as test:
        replies = await asyncio.gather(*(ask(test, text, headers=KEYED) for text in texts))
        assert list(map(said, replies)) == ["a", "b", (400, "invalid_request"), "c", "d"]
        assert ("'secret' is not valid" in replies[2].text, "secret" in caplog.text) == (True, False)
        assert sorted(text for job in provider.jobs for text in job) == ["a", "b", "c", "d"]
        await cleaned_up(test, provider)


async def test_calls_wait_for_room_in_the_queue_but_not_for_funds(tmp_path):
    error = {"type": "rate_limit_error", "message": "No.", "details": {"error_code": "enforced_spend_limit_reached"}}
    async with deferring(tmp_path, provider := MessageBatches()) as test:
        provider.faults["create"] += [429] * 5
        assert said(await ask(test)) == "Hello"
        provider.faults["create"].append(JSONResponse({"type": "error", "error": error}, 429))
        reply = await ask(test)
        assert (said(reply), "spending limit" in reply.text) == ((502, "batch_not_submitted"), True)


async def test_a_route_that_anthropic_lacks_is_refused_at_once(tmp_path):
    async with deferring(tmp_path, provider := MessageBatches()) as test:
        reply = await test.client.post("/v1/embeddings", json={"model": "batch/big", "input": "a"})
        assert (said(reply), said(await ask(test, logprobs=True))) == (
            (404, "route_not_found"),
            (400, "unsupported_parameter"),
        )
        assert not provider.asked


@pytest.mark.parametrize("options", [{"provider": "anthropic"}, {"url": "https://api.anthropic.com"}])
def test_either_the_name_or_the_url_chooses_it(options, tmp_path):
    gateway = Gateway(plugins=[{"use": "deferred", "models": ["m"], **options}], directory=tmp_path)
    [backend] = next(plugin for plugin in gateway.plugins if plugin.name == "deferred").instance.backends()
    assert (backend.kind, backend.routes, backend.address.host) == ("anthropic", ["messages"], "api.anthropic.com")
