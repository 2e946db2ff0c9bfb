"""Work that is sent again is paid for once."""

import asyncio
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest

from llmgate import GatewayError, Stage, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, serve, until
from tests import dialects
from tests.support import hang_up

from .jobs import auth, batching, ended, numbered, reaches, run, start
from .scripted import RULE, Scripted, ask, completion, deferred, deferring, gathered, response, said

pytest.importorskip("llmgate_ledger")

# A token costs 1.
LEDGER = {"use": "ledger", "prices": {"*": {"input": 1_000_000, "output": 1_000_000}}}
KEYED = {"idempotency-key": "order-1"}


async def spent(test):
    return Decimal((await test.client.get("/v1/wallet/balance")).json()["spent"])


async def test_lines_that_a_restart_cut_short_are_charged_once(tmp_path):
    held = SimulatedServer(slots=3, answer=Answer(hold=asyncio.Event()))
    async with batching(tmp_path, held, plugins=[LEDGER]) as (_, sdk):
        batch = await start(sdk, numbered(3))
        await until(lambda: held.active == 3)
    async with batching(tmp_path, SimulatedServer(answer="word " * 100), plugins=[LEDGER]) as (test, sdk):
        batch = await ended(sdk, batch)
        outcomes = (await test.client.get("/v1/usage?by=outcome")).json()["data"]
        assert [(row["outcome"], row["calls"]) for row in outcomes] == [("cancelled", 3), ("ok", 3)]
        assert await spent(test) == batch.usage.total_tokens


async def test_a_job_waits_for_funds_that_its_own_lines_have_reserved(tmp_path):
    ledger = {"use": "ledger", "prices": {"sim": {"input": 0, "output": 1_000_000}}, "monthly_budget": 90}
    server = SimulatedServer(slots=4, answer=Answer("word " * 19 + "end", delay=0.05))
    async with batching(tmp_path, server, plugins=[auth("ada"), ledger], key="key-of-ada") as (test, sdk):
        test.client.headers["x-api-key"] = "key-of-ada"
        batch = await run(sdk, numbered(3))
        assert (batch.request_counts.completed, batch.usage.output_tokens, await spent(test)) == (3, 60, 60)
        assert (await test.client.get("/v1/usage?by=caller")).json()["data"][0]["calls"] == 3
        assert (await run(sdk, numbered(1, max_tokens=31))).request_counts.failed == 1


async def test_a_retry_that_joins_a_paid_job_is_not_charged_again(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), plugins=[LEDGER]) as test:
        once = (await ask(test, headers=KEYED)).json()["usage"]["total_tokens"]
        assert (said(await ask(test, headers=KEYED)), await spent(test)) == ("Hello", once)
        await ask(test)
        assert (len(provider.jobs), await spent(test)) == (2, 2 * once)


async def test_a_keyed_call_that_moves_to_another_job_pays_for_its_prompt_once(tmp_path):
    async with deferring(tmp_path, Scripted(), plugins=[LEDGER], window=60) as test:
        call = ask(test, headers=KEYED)
        await gathered(test, 1)
        await hang_up(call)
        await until(lambda: test.records)
        estimate = await spent(test)
    async with deferring(tmp_path, Scripted(), plugins=[LEDGER]) as test:
        once = (await ask(test, headers=KEYED)).json()["usage"]["total_tokens"]
        assert (estimate > 0, await spent(test)) == (True, max(estimate, once))


async def test_a_stored_answer_that_has_expired_is_made_and_charged_again(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), plugins=[LEDGER], keep=0.05) as test, asyncio.timeout(30):
        while len(provider.jobs) < 2:
            once = (await ask(test, headers=KEYED)).json()["usage"]["total_tokens"]
        assert await spent(test) == 2 * once


async def test_a_call_that_leaves_before_its_job_is_submitted_costs_nothing(tmp_path):
    async with deferring(tmp_path, Scripted(), plugins=[LEDGER], window=60) as test:
        call = ask(test)
        await gathered(test, 1)
        await hang_up(call)
        await until(lambda: test.records)
        assert (test.records[0].outcome, await spent(test)) == ("cancelled", 0)


async def test_lines_that_fall_back_to_a_dearer_model_take_turns_at_the_funds(tmp_path):
    prices = {"gone": {"input": 0.1, "output": 0.4}, "dear": {"input": 15, "output": 75}}
    ledger = {"use": "ledger", "prices": prices, "monthly_budget": 0.25}
    plugins = [ledger, {"use": "failover", "fallbacks": {"gone": ["dear"]}}]
    async with batching(tmp_path, dear := SimulatedServer(["dear"], slots=20), plugins=plugins) as (test, sdk):
        batch = await run(sdk, numbered(20, model="gone"))
        outcomes = (await test.client.get("/v1/usage?by=outcome")).json()["data"]
        assert (batch.request_counts.completed, [(row["outcome"], row["calls"]) for row in outcomes]) == (
            20,
            [("ok", 20)],
        )
        assert min(request.json["max_tokens"] for request in dear.requests) > 3000


async def test_a_retry_joins_its_job_though_the_funds_now_allow_a_lower_cap(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), plugins=[LEDGER | {"monthly_budget": 2000}]) as test:
        once = (await ask(test, headers=KEYED)).json()["usage"]["total_tokens"]
        assert (said(await ask(test, headers=KEYED)), len(provider.jobs), await spent(test)) == ("Hello", 1, once)
        await ask(test, headers=KEYED, max_tokens=50)
        assert len(provider.jobs) == 2


async def test_a_retry_in_any_dialect_is_charged_once_on_every_provider(provider, tmp_path):
    async with deferring(tmp_path, provider, plugins=[LEDGER | {"monthly_budget": 2000}]) as test:
        for dialect, path in dialects.PATHS.items():
            before, jobs = await spent(test), len(provider.jobs)
            for _ in range(2):
                reply = await test.client.post(path, json=dialects.request(dialect, model="batch/big"), headers=KEYED)
                assert reply.is_success
            await test.idle()
            usage = test.records[-1].usage
            assert await spent(test) - before == usage.prompt_tokens + usage.completion_tokens > 0
            assert len(provider.jobs) == jobs + 1


async def test_a_deferred_line_that_a_restart_moved_to_another_job_is_charged_once(tmp_path):
    provider = Scripted()
    async with serve(provider.app, lifespan="off") as hosted:
        async with batching(tmp_path, plugins=[RULE, deferred(hosted.url, window=60), LEDGER]) as (test, sdk):
            batch = await start(sdk, numbered(1, model="batch/big"))
            await gathered(test, 1)
        async with batching(tmp_path, plugins=[RULE, deferred(hosted.url), LEDGER]) as (test, sdk):
            batch = await ended(sdk, batch)
            cut_short, _ = (await test.client.get("/v1/usage?by=outcome")).json()["data"]
            assert await spent(test) == max(Decimal(cut_short["cost"]), batch.usage.total_tokens)


async def test_each_ballot_of_a_retried_vote_is_charged_once(tmp_path):
    class YieldsFirst:
        @hookimpl
        @asynccontextmanager
        async def attempt(self, call, call_next):
            await everyone.wait()
            async with call_next(call) as reply:
                yield reply

    everyone, plugins = asyncio.Barrier(3), [LEDGER, {"use": "vote", "wait": "all"}, YieldsFirst()]
    async with deferring(tmp_path, Scripted(), plugins=plugins) as test:
        once = (await ask(test, headers=KEYED, redundancy=3)).json()["usage"]["total_tokens"]
        assert (said(await ask(test, headers=KEYED, redundancy=3)), await spent(test)) == ("Hello", once)


def per_output_token(**prices):
    return {model: {"input": 0, "output": price * 1_000_000} for model, price in prices.items()}


async def reserved(test):
    return Decimal((await test.client.get("/v1/wallet/balance")).json()["reserved"])


async def calls_entered(test):
    return sum(row["calls"] for row in (await test.client.get("/v1/usage?by=outcome")).json()["data"])


@pytest.mark.slow
async def test_lines_whose_first_model_fails_slowly_do_not_keep_each_other_from_the_fallback(tmp_path):
    prices = {"cheap": {"input": 0.1, "output": 0.4}, "dear": {"input": 15, "output": 75}}
    ledger = {"use": "ledger", "prices": prices, "monthly_budget": 0.25}
    plugins = [ledger, {"use": "failover", "retries": 0, "fallbacks": {"cheap": ["dear"]}}]
    cheap = SimulatedServer(["cheap"], slots=1, answer=Answer(delay=2, fault="error"))
    async with batching(tmp_path, cheap, SimulatedServer(["dear"]), plugins=plugins) as (_, sdk):
        batch = await start(sdk, numbered(8, model="cheap"))
        await reaches(sdk, batch, lambda batch: batch.request_counts.completed >= 2, timeout=50)


async def test_a_retry_pays_for_the_whole_answer_of_the_job_that_it_joins(tmp_path):
    usage = {"prompt_tokens": 5, "completion_tokens": 900, "total_tokens": 905}
    provider = Scripted(lambda body: response(completion({"content": "Long"}) | {"usage": usage}))
    ledger = {"use": "ledger", "prices": per_output_token(big=1, local=1), "monthly_budget": 2000}
    local = SimulatedServer(["local"], answer=Answer("one", hold=(release := asyncio.Event())))
    provider.held = True
    async with deferring(tmp_path, provider, local, plugins=[ledger]) as test:
        first = ask(test, headers=KEYED)
        await until(lambda: provider.jobs)
        await hang_up(first)
        await until(lambda: test.records)
        other = ask(test, model="local", max_tokens=1990)
        await until(lambda: local.active)
        retry = ask(test, headers=KEYED)
        await until(lambda: test.gateway.pool.get("deferred").in_flight)
        release.set()
        await other
        provider.held = False
        assert (said(await retry), await spent(test)) == ("Long", 901)


async def test_a_ballot_that_must_wait_for_funds_leaves_the_others_theirs(tmp_path):
    class CountsRefusals:
        stage = Stage.GUARD

        @hookimpl
        @asynccontextmanager
        async def attempt(self, call, call_next):
            try:
                async with call_next(call) as reply:
                    yield reply
            except GatewayError as error:
                refusals.append(error.status)
                raise

    refusals, release = [], asyncio.Event()
    ledger = {"use": "ledger", "prices": per_output_token(sim=1, dear=2, other=1), "monthly_budget": 100}
    failover = {"use": "failover", "retries": 0, "fallbacks": {"sim": ["dear"]}}
    sim, dear, other = (SimulatedServer([name], answer=Answer(hold=release)) for name in ("sim", "dear", "other"))
    sim.script(Refusal(500))
    plugins = [CountsRefusals(), ledger, {"use": "vote", "wait": "all"}, failover]
    async with batching(tmp_path, sim, dear, other, plugins=plugins) as (test, sdk):
        call = asyncio.ensure_future(test.chat(model="other", max_tokens=50))
        await until(lambda: other.active)
        batch = await start(sdk, numbered(1, max_tokens=10, redundancy=3))
        await until(lambda: sim.active == 2 and 429 in refusals)
        assert await reserved(test) == 50 + 30
        release.set()
        await call
        assert ((await ended(sdk, batch)).request_counts.completed, await reserved(test)) == (1, 0)


async def test_a_line_that_waits_for_a_server_gets_no_entry_meanwhile(tmp_path):
    async with batching(tmp_path, plugins=[LEDGER]) as (test, sdk):
        await test.sockets[0].kill()
        await test.chat()
        batch = await start(sdk, numbered(2))
        await until(lambda: sum(record.status == 503 for record in test.records) >= 4)
        await test.sockets[0].start()
        assert (await ended(sdk, batch)).request_counts.completed == 2
        assert await calls_entered(test) == sum(bool(record.attempts) for record in test.records) >= 3


async def test_waiting_for_funds_uses_up_no_calls_a_minute(tmp_path):
    plugins = [{"use": "limits", "calls_per_minute": 7}, LEDGER | {"monthly_budget": 2000}]
    async with batching(tmp_path, SimulatedServer(slots=8, answer=Answer(delay=0.05)), plugins=plugins) as (test, sdk):
        assert (await run(sdk, numbered(6))).request_counts.completed == 6
        assert 429 in [record.status for record in test.records]
        assert [(await test.chat()).status_code for _ in range(2)] == [200, 429]
