"""A deferred call that nobody will retry leaves its job, even with an Idempotency-Key."""

import pytest

from llmgate.testing import DEFAULT_ANSWER, rig, serve, until

from .jobs import batching, ended, numbered, start
from .scripted import RULE, Scripted, ask, cleaned_up, deferred, deferring, gathered, said


@pytest.fixture
async def provider():
    (provider := Scripted()).held = True
    async with serve(provider.app, lifespan="off") as hosted:
        provider.url = hosted.url
        yield provider


@pytest.mark.parametrize("end", ["cancelled", "expired"])
async def test_a_batch_that_ends_early_cancels_its_job_at_the_provider(end, provider, tmp_path):
    async with batching(tmp_path, plugins=[RULE, deferred(provider.url, window=60, max_calls=3)]) as (test, sdk):
        batch = await start(sdk, numbered(3, model="batch/big"), completion_window="2s" if end == "expired" else "1h")
        await until(lambda: provider.batches)
        if end == "cancelled":
            await sdk.batches.cancel(batch.id)
        assert (await ended(sdk, batch)).status == end
        await cleaned_up(test, provider)
    assert [batch["status"] for batch in provider.batches] == ["cancelled"]


async def test_lines_that_are_cancelled_before_the_upload_are_never_sent(provider, tmp_path):
    async with batching(tmp_path, plugins=[RULE, deferred(provider.url, window=60)]) as (test, sdk):
        batch = await start(sdk, numbered(3, model="batch/big"))
        await gathered(test, 3)
        await ended(sdk, await sdk.batches.cancel(batch.id))
        await gathered(test, 0)
        assert [record.usage.prompt_tokens for record in test.records] == [0] * 3


async def test_a_line_is_recalled_from_a_job_that_another_worker_took_over(provider, tmp_path):
    plugins = [RULE, deferred(provider.url)]
    async with batching(tmp_path, plugins=plugins) as (_, sdk):
        batch = await start(sdk, numbered(1, model="batch/big"))
        await until(lambda: provider.asked["poll"])
    async with rig(plugins=plugins, directory=tmp_path) as owner:
        await gathered(owner, 1)
        async with batching(tmp_path, plugins=plugins) as (test, sdk):
            await until(lambda: test.gateway.pool.get("deferred").in_flight)
            await ended(sdk, await sdk.batches.cancel(batch.id))
            await cleaned_up(owner, provider)
    assert [batch["status"] for batch in provider.batches] == ["cancelled"]


async def test_a_keyed_call_that_takes_its_fallback_is_not_also_run_by_the_provider(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), deadline=0.3, fallbacks={"big": "sim"}) as test:
        provider.held = True
        assert said(await ask(test, headers={"idempotency-key": "k"})) == DEFAULT_ANSWER
        await cleaned_up(test, provider)
