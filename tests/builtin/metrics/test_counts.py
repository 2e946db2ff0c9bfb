import asyncio

import pytest

from llmgate import Caller, GatewayError, State, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, rig, until
from tests.builtin.batching import BACKGROUND, pool, virtual
from tests.builtin.metrics.scraping import in_process, scrape
from tests.support import hang_up, queue_reaches

KEYS = [{"name": 'we"b\n', "key": "web", "admin": True, "team": "shop"}, {"name": "lab", "key": "lab"}]
AUTH = {"use": "auth", "keys": KEYS}
TEAMS = {"shop": {}}


async def test_calls_tokens_and_votes_are_counted():
    async with rig(SimulatedServer(), SimulatedServer(), plugins=[AUTH, "vote"], teams=TEAMS) as test:
        test.client.headers["x-api-key"] = "web"
        test.servers[0].script(Refusal(500))
        await test.chat()
        await test.chat(redundancy=3)
        await test.chat(headers={"x-api-key": "lab"})
        assert (await test.client.get("/metrics", headers={"x-api-key": "lab"})).status_code == 403
        seen = await scrape(test.client)
    assert seen.by("caller", "calls_total", status="200") == {'we"b\n': 2, "lab": 1}
    assert seen.total("retries_total", backend="a", failure="server") == 1
    assert seen.total("attempts_total", backend="a", outcome="failed") == 1
    assert seen.by("result", "votes_total") == {"agreed": 1}
    for kind in ("prompt_tokens", "completion_tokens"):
        *shop, lab = (getattr(record.usage, kind) for record in test.records)
        assert seen.by("team", f"team_{kind}_total") == {"shop": sum(shop), "": lab}
        assert seen.total(f"{kind}_total") == sum(shop) + lab
    assert seen.total("first_token_seconds_count") == seen.total("queue_wait_seconds_bucket", le="+Inf") == 3
    assert (seen.total("slots"), seen.total("slots_in_use"), seen.total("backend_state", state="ready")) == (8, 0, 2)


async def test_made_up_models_and_wrong_keys_use_up_no_bound_and_are_not_failures():
    plugins = [AUTH, {"use": "metrics", "most_labels": 2, "most_series": 3}]
    async with rig(plugins=plugins, teams=TEAMS) as test:
        for number in range(5):
            await test.chat(model=f"made-up-{number}", headers={"x-api-key": "web"})
            await test.chat(model=f"made-up-{number}", headers={"x-api-key": f"made-up-{number}"})
        test.client.headers["x-api-key"] = "web"
        await test.chat()
        seen = await scrape(test.client)
    assert "made-up" not in seen.text
    assert seen.by("status", "calls_total", model="other") == {"401": 5, "404": 5}
    assert seen.by("outcome", "outcomes_total") == {"refused": 10, "ok": 1}
    assert seen.by("model", "calls_total", status="200") == seen.by("model", "call_seconds_count") == {"sim": 1}


async def test_a_failure_with_no_attempt_names_its_model():
    async with rig() as test:
        test.gateway.pool.set_state(test.gateway.pool.get("a"), State.DRAINING, "")
        assert (await test.chat()).status_code == 503
        seen = await scrape(test.client)
    assert seen.by("model", "outcomes_total", outcome="failed") == {"sim": 1}
    assert (seen.by("model", "model_backends"), seen.of("model_slots")) == ({"sim": 0}, [])


async def test_each_attempt_of_a_fallback_counts_for_its_own_model():
    servers = SimulatedServer(["big"], answer=Answer(after=0, fault="die")), SimulatedServer(["small"])
    async with rig(*servers, plugins=[{"use": "failover", "pause": 0, "fallbacks": {"big": ["small"]}}]) as test:
        assert (await test.chat(model="big")).status_code == 200
        seen = await scrape(test.client)
    assert seen.by("model", "prompt_tokens_total", backend="a").keys() == {"big"}
    assert seen.by("model", "completion_tokens_total", backend="b") == {"small": 9}


@virtual
async def test_series_are_bounded_and_their_totals_stay_right():
    models = [f"m{number}" for number in range(6)]
    async with pool(SimulatedServer(models), plugins=[{"use": "metrics", "most_series": 4}]) as test:
        for model in models:
            for name in ("ann", "bob", "half \ud83d"):
                await test.ask("Hello", model=model, caller=Caller(name, team=name))
        seen = await scrape(in_process(test.gateway))
    for name in ("calls_total", "team_prompt_tokens_total", "backend_seconds_count", "model_slots"):
        assert len(seen.of(name)) == 5
    assert seen.total("calls_total", status="200") == seen.total("backend_seconds_count") == 18
    assert seen.by("caller", "calls_total") == {"ann": 2, "bob": 1, "half ?": 1, "other": 14}


@virtual
async def test_times_by_backend_leave_out_the_queue_and_what_was_not_one_stream():
    slow = SimulatedServer(slots=1, decode_rate=8, answer=Answer(" ".join(["word"] * 40), delay=2))
    async with pool(slow, plugins=["vote"]) as test:
        client = in_process(test.gateway)
        await asyncio.gather(test.ask("One"), test.ask("Two"))
        streams = await scrape(client)
        await test.ask("A vote", redundancy=2)
        async with test.gateway.submit("/v1/completions", {"model": "sim", "prompt": "Plain"}):
            pass
        await test.ask("Choices", n=2)
        seen = await scrape(client)
    assert streams.total("backend_first_token_seconds_sum", backend="a") == pytest.approx(2 * 2, abs=0.3)
    assert streams.total("backend_seconds_sum", backend="a") == pytest.approx(2 * 7, abs=0.3)
    assert streams.total("queue_wait_seconds_sum") == pytest.approx(7, abs=0.2)
    assert seen.total("time_between_tokens_seconds_count") == 2
    assert seen.total("time_between_tokens_seconds_sum", backend="a") == pytest.approx(2 / 8, rel=0.03)


async def test_ollamas_slots_are_counted_for_each_model_under_its_listed_name():
    hold = asyncio.Event()
    server = SimulatedServer(["x:latest", "y", "z"], kind="ollama", max_models=2, answer=Answer(hold=hold))
    async with rig((server, {"slots": 2, "max_models": 2})) as test:
        calls = [asyncio.create_task(test.chat(model=model)) for model in ("x", "x:latest", "x", "y")]
        await until(lambda: server.active == 3 and test.gateway.waiting)
        seen = await scrape(test.client)
        hold.set()
        await asyncio.gather(*calls)
    assert (seen.total("slots_in_use"), seen.total("slots")) == (3, 4)
    assert seen.by("model", "model_slots") == {"x:latest": 2, "y": 2, "z": 2}
    assert seen.by("model", "model_slots_in_use") == {"x:latest": 2, "y": 1, "z": 0}
    assert seen.by("model", "model_loaded") == {"x:latest": 1, "y": 1, "z": 0}
    assert seen.by("model", "model_queue_calls") == {"x:latest": 1}


async def test_the_queue_and_waits_that_end_with_no_slot():
    server = SimulatedServer(slots=1, answer=Answer(hold=asyncio.Event()))
    async with rig(server, limits={"queue_calls": 2}) as test:
        calls = [asyncio.create_task(test.chat())]
        await until(lambda: server.active)
        calls += [asyncio.create_task(test.chat(headers=headers)) for headers in ({}, BACKGROUND)]
        await queue_reaches(test.gateway, 2)
        full = await scrape(test.client)
        for call in reversed(calls):
            ended = len(test.records)
            await hang_up(call)
            await until(lambda ended=ended: len(test.records) > ended)
        seen = await scrape(test.client)
    assert full.by("background", "model_queue_calls", model="sim") == {"false": 1, "true": 1}
    assert full.by("caller", "caller_queue_calls") == {"anonymous": 1}
    assert seen.by("background", "model_queue_calls", model="sim") == {"false": 0, "true": 0}
    assert seen.by("cause", "waits_in_vain_total", model="sim") == {"cancelled": 2}
    assert seen.by("reason", "waits_total", model="sim") == {"slot": 2}


@virtual
async def test_a_full_queue_and_a_wait_that_runs_out_are_told_apart():
    server = SimulatedServer(slots=1, answer=Answer(delay=60))
    async with pool(server, limits={"queue_calls": 2, "wait_seconds": 5}) as test:
        results = await asyncio.gather(*(test.ask("Hello") for _ in range(4)), return_exceptions=True)
        seen = await scrape(in_process(test.gateway))
    assert sorted(error.status for error in results if isinstance(error, GatewayError)) == [429, 503, 503]
    assert seen.by("cause", "waits_in_vain_total", model="sim") == {"queue_full": 1, "queue_timeout": 2}
    assert seen.total("queue_wait_seconds_sum") == pytest.approx(10, abs=0.1)


async def test_cost_is_what_the_ledger_charged_even_for_a_client_that_left(tmp_path):
    pytest.importorskip("llmgate_ledger")
    ledger = {"use": "ledger", "prices": {"sim": {"input": 1000, "output": 2000}}}
    async with rig(plugins=[AUTH, ledger], teams=TEAMS, directory=tmp_path) as test:
        test.client.headers["x-api-key"] = "web"
        await test.chat()
        test.servers[0].script(Answer(after=3, hold=asyncio.Event()))
        async with test.stream():
            pass
        await until(lambda: len(test.records) == 2)
        seen = await scrape(test.client)
    costs = [record.usage.prompt_tokens / 1000 + record.usage.completion_tokens / 500 for record in test.records]
    assert seen.total("cost_total", team="shop", model="sim", currency="USD") == pytest.approx(sum(costs))


async def test_a_malformed_note_adds_nothing_and_breaks_nothing(caplog):
    costs = [{"amount": amount, "currency": "USD"} for amount in ("NaN", "inf", "-1", "1e308", "x", "", 1, None, "0.5")]
    notes = [{"cost": cost} for cost in (*costs, "1", None, {"amount": "1"}, {"amount": "1", "currency": ["USD"]})]
    notes += [{"cost": {"amount": "2", "currency": "\ud83d"}}, {"vote": {"asked": 3, "agreed": 2, "dissenters": [{}]}}]

    class Notes:
        @hookimpl
        def rewrite(self, call):
            call.record.notes |= notes.pop()
            return call

    async with rig(plugins=[Notes()]) as test:
        while notes:
            await test.chat()
        seen = await scrape(test.client)
    assert seen.by("currency", "cost_total") == {"USD": 0.5, "?": 2}
    assert seen.by("backend", "vote_dissents_total") == {"other": 1}
    assert [entry for entry in caplog.records if "'metrics' failed" in entry.getMessage()] == []
