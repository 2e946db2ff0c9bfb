"""A call with an Idempotency-Key is paid for once."""

import asyncio
import contextlib

import httpx
import pytest
import tomli_w

from llmgate.testing import chat_body, loopback_client, rig, serve, until
from tests.support import LLMGATE, hang_up, serving, text_of

from .jobs import answers, auth, batching, echoes, ended, numbered, start
from .message_batches import MessageBatches
from .scripted import (
    KEY,
    RULE,
    Scripted,
    Simulating,
    ask,
    cleaned_up,
    deferred,
    deferred_to,
    deferring,
    gathered,
    jobs_are,
    response,
    said,
)
from .vertex import Vertex

KEYED = {"idempotency-key": "order-1"}


async def test_a_retry_joins_the_job_that_its_caller_left_and_later_gets_the_stored_answer(provider, tmp_path):
    async with deferring(tmp_path, provider) as test:
        provider.held = True
        first = ask(test, headers=KEYED)
        await gathered(test, 1)
        await hang_up(first)
        await until(lambda: provider.asked["poll"] > 1 and test.records)
        retries = [ask(test, headers=KEYED) for _ in range(2)]
        await until(lambda: test.gateway.pool.get("deferred").in_flight == 2)
        provider.held = False
        assert list(map(said, await asyncio.gather(*retries))) == ["Hello"] * 2
        await cleaned_up(test, provider)
        assert text_of((await ask(test, headers=KEYED, stream=True)).content) == "Hello"
        assert (provider.jobs, provider.asked["cancel"]) == ([["Hello"]], 0)
    assert b"order-1" not in b"".join(path.read_bytes() for path in tmp_path.glob("llmgate-deferred/*"))


async def test_a_key_is_one_callers_and_one_questions(provider, tmp_path):
    async with deferring(tmp_path, provider, plugins=[auth("ada", "bob")]) as test:
        for name, text in [("ada", "one"), ("bob", "one"), ("ada", "two"), ("ada", "one")]:
            assert said(await ask(test, text, headers=KEYED | {"authorization": f"Bearer key-of-{name}"})) == text
        assert provider.jobs == [["one"], ["one"], ["two"]]


async def test_a_votes_ballots_are_lines_of_their_own_and_its_retry_joins_them_all(provider, tmp_path):
    async with deferring(tmp_path, provider, plugins=["vote"], window=60, max_calls=3) as test:
        assert [said(await ask(test, headers=KEYED, redundancy=3)) for _ in range(2)] == ["Hello"] * 2
        assert provider.jobs == [["Hello"] * 3]


async def test_an_idempotent_call_whose_caller_left_outlives_a_job_that_another_line_made_fail(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), window=2, max_calls=2) as test:
        provider.errors = lambda lines: [{"line": 2, "message": "No."}] if len(lines) == 2 else []
        provider.held = True
        kept = ask(test, headers=KEYED)
        await gathered(test, 1)
        await hang_up(kept)
        invalid = ask(test, "bad")
        provider.held = False
        assert said(await invalid) == (400, "invalid_request")
        await until(lambda: len(provider.jobs) == 2)
        assert (said(await ask(test, headers=KEYED)), provider.jobs) == ("Hello", [["Hello", "bad"], ["Hello"]])


@pytest.mark.parametrize("status", [400, 401])
async def test_the_store_is_private_and_keeps_no_key_that_a_failure_quoted(status, tmp_path):
    (store := tmp_path / "llmgate-deferred").mkdir(0o755)
    provider = Scripted(lambda body: response({"error": {"message": f"Not with {KEY}."}}, status))
    async with deferring(tmp_path, provider) as test:
        assert not (await ask(test, headers=KEYED)).is_success
        files = list(store.glob("*.sqlite3*"))
        assert {path.stat().st_mode & 0o077 for path in files} == {0}
    assert KEY.encode() not in b"".join(path.read_bytes() for path in store.iterdir())


async def test_a_jobs_deferred_lines_are_paid_for_once_across_a_restart(provider, tmp_path):
    provider.held = True
    async with serve(provider.app, lifespan="off") as hosted:
        plugins = [RULE, deferred_to(provider, hosted.url, tmp_path, window=60, max_calls=3)]
        async with batching(tmp_path, plugins=plugins) as (_, sdk):
            batch = await start(sdk, numbered(3, model="batch/big"))
            await until(lambda: provider.asked["poll"])
        provider.held = False
        async with batching(tmp_path, plugins=plugins) as (_, sdk):
            assert (await answers(sdk, await ended(sdk, batch)), len(provider.jobs)) == (echoes(3), 1)


@pytest.mark.parametrize(("fault", "answered"), [(503, 1), (413, 0)])
async def test_a_jobs_deferred_line_outlasts_an_outage_but_not_a_refusal(tmp_path, fault, answered):
    provider = Scripted()
    provider.faults["upload"] += [fault] * 4
    async with serve(provider.app, lifespan="off") as hosted:
        async with batching(tmp_path, plugins=[RULE, deferred(hosted.url)]) as (_, sdk):
            batch = await ended(sdk, await start(sdk, numbered(1, model="batch/big")))
    assert (batch.request_counts.completed, batch.request_counts.failed) == (answered, 1 - answered)


async def test_a_stored_answer_expires(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), keep=0.05) as test, asyncio.timeout(10):
        while len(provider.jobs) < 2:
            assert said(await ask(test, headers=KEYED)) == "Hello"


async def test_two_workers_that_gather_the_same_call_submit_it_once(provider, tmp_path):
    async with serve(provider.app, lifespan="off") as hosted:
        plugins = [RULE, deferred_to(provider, hosted.url, tmp_path, window=60, max_calls=2)]
        async with rig(plugins=plugins, directory=tmp_path) as one, rig(plugins=plugins, directory=tmp_path) as two:
            calls = [ask(worker, headers=KEYED) for worker in (one, two)]
            await asyncio.gather(gathered(one, 1), gathered(two, 1))
            calls += [ask(one, "a"), ask(two, "b")]
            assert list(map(said, await asyncio.gather(*calls))) == ["Hello", "Hello", "a", "b"]
            assert sorted(text for job in provider.jobs for text in job) == ["Hello", "a", "b"]


@pytest.mark.parametrize(
    ("stand_in", "step"), [(kind, step) for kind in (Simulating, MessageBatches, Vertex) for step in kind.steps]
)
async def test_a_retry_after_a_restart_at_any_step_pays_once(stand_in, step, tmp_path):
    provider = stand_in()
    provider.gates[step] = asyncio.Event()
    async with serve(provider.app, lifespan="off") as hosted:
        plugins = [RULE, deferred_to(provider, hosted.url, tmp_path)]
        async with rig(plugins=plugins, directory=tmp_path) as before:
            call = ask(before, headers=KEYED)
            await until(lambda: provider.asked[step])
            await hang_up(call)
        provider.gates.pop(step).set()
        async with rig(plugins=plugins, directory=tmp_path) as after:
            assert (said(await ask(after, headers=KEYED)), provider.jobs) == ("Hello", [["Hello"]])
            await until(lambda: not provider.files)
            await jobs_are(after, lambda jobs: not jobs)


async def test_after_kill_9_an_idempotent_call_is_joined_and_an_abandoned_job_is_cancelled(provider, tmp_path):
    async def post(client, model, headers):
        with contextlib.suppress(httpx.TransportError):
            return await client.post("/v1/chat/completions", json=chat_body(model, model=model), headers=headers)

    provider.held = True
    async with serve(provider.app, lifespan="off") as hosted:
        plugins = [RULE, deferred_to(provider, hosted.url, tmp_path, poll=0.02)]
        (tmp_path / "llmgate.toml").write_text(tomli_w.dumps({"plugins": plugins}))
        async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway, loopback_client(gateway.url) as client:
            calls = asyncio.gather(post(client, "batch/big", KEYED), post(client, "batch/sim", {}))
            await until(lambda: len(provider.polled) == 2)
            gateway.process.kill()
            assert await calls == [None, None]
            await gateway.process.wait()
        async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway, loopback_client(gateway.url) as client:
            retry = asyncio.ensure_future(post(client, "batch/big", KEYED))
            await until(lambda: provider.asked["cancel"])
            provider.held = False
            assert said(await retry) == "batch/big"
            await until(lambda: not provider.files)
    assert (sorted(provider.jobs), len(provider.cancelled)) == ([["batch/big"], ["batch/sim"]], 1)


@pytest.mark.parametrize(
    ("first", "second"), [({"max_tokens": 50}, {"max_completion_tokens": 50}), ({"max_tokens": 0}, {})]
)
async def test_a_cap_that_the_client_states_another_way_makes_a_new_call(tmp_path, first, second):
    async with deferring(tmp_path, provider := Scripted()) as test:
        for fields in (first, second):
            assert said(await ask(test, headers=KEYED, **fields)) == "Hello"
        assert len(provider.jobs) == 2
