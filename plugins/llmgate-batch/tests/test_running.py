"""How a job's lines go through the chain, and how a job ends early."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from llmgate_batch.batches.ordering import sort_key
from llmgate_batch.batches.permissions import remaining_permissions

from llmgate import Caller, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, until
from tests.support import off, openai_client, queue_reaches

from .jobs import (
    answers,
    auth,
    batching,
    echo,
    echoes,
    ended,
    jsonl,
    lines_of,
    noted,
    numbered,
    reaches,
    request,
    run,
    start,
)


def stalling(after, **options):
    """A server that answers so many calls, and holds the rest until its `release` is set."""
    server = SimulatedServer(**options)
    server.release = asyncio.Event()
    server.answer = lambda body: Answer(body["messages"][-1]["content"], after=0, hold=server.release)
    server.script(*["early"] * after)
    return server


async def test_a_line_that_fails_goes_to_the_error_file_alone(tmp_path):
    keys = [{"name": "ada", "key": "key-of-ada", "models": ["sim", "gone"]}]
    lines = [
        request("ok", "a\u2028b"),
        request("long", "word " * 99),
        request(403, model="x"),
        request(404, model="gone"),
    ]
    async with batching(tmp_path, echo(context=50), plugins=[{"use": "auth", "keys": keys}], key="key-of-ada") as (
        _,
        sdk,
    ):
        batch = await run(sdk, jsonl(lines))
        assert (batch.status, batch.request_counts.failed, await answers(sdk, batch)) == (
            "completed",
            3,
            [("ok", "a\u2028b")],
        )
        failures = [(line["custom_id"], line["response"]) for line in await lines_of(sdk, batch.error_file_id)]
        assert [(name, said["status_code"], said["body"]["error"]["code"]) for name, said in failures] == [
            ("long", 400, "context_length_exceeded"),
            ("403", 403, "model_not_allowed"),
            ("404", 404, "model_not_found"),
        ]


async def test_a_jobs_input_tokens_include_those_that_anthropic_counts_apart(tmp_path):
    line = request("a", "word " * 200, max_tokens=5) | {"url": "/v1/messages"}
    async with batching(tmp_path, SimulatedServer(slots=1)) as (test, sdk):
        await run(sdk, jsonl([line]), endpoint="/v1/messages")
        usage = (await run(sdk, jsonl([line]), endpoint="/v1/messages")).usage
        assert usage.input_tokens == test.records[-1].usage.prompt_tokens
        assert usage.input_tokens >= usage.input_tokens_details.cached_tokens > 100


async def test_an_interactive_call_goes_first(tmp_path):
    async with batching(tmp_path, server := stalling(0, slots=1)) as (test, sdk):
        batch = await start(sdk, numbered(10))
        await queue_reaches(test.gateway, 2)
        urgent = asyncio.ensure_future(test.chat("urgent"))
        await queue_reaches(test.gateway, 3)
        server.release.set()
        await asyncio.gather(urgent, ended(sdk, batch))
        assert (server.requests[1].json["messages"][0]["content"], server.peak) == ("urgent", 1)


async def test_a_slot_can_be_left_free(tmp_path):
    async with batching(tmp_path, server := stalling(0, slots=3), leave_free=1, lines_at_once=5) as (test, sdk):
        await start(sdk, numbered(10))
        await queue_reaches(test.gateway, 3)
        await until(lambda: server.active == 2)
        server.script("at once")
        assert "at once" in (await test.chat()).text


async def test_lines_that_share_a_prefix_reuse_the_cache(tmp_path):
    lines = [request(n, f"topic{n % 4} " * 200 + f"question {n}", max_tokens=1) for n in range(40)]
    async with batching(tmp_path, server := SimulatedServer(slots=1, host_cache_tokens=0)) as (_, sdk):
        batch = await run(sdk, jsonl(lines))
        assert server.computed_tokens < 5 * 200 < 39 * 200 < batch.usage.input_tokens
        assert batch.usage.input_tokens_details.cached_tokens == batch.usage.input_tokens - server.computed_tokens
        assert [name for name, _ in await answers(sdk, batch)] == list(map(str, range(40)))


async def test_lines_with_one_prompt_each_run_once(tmp_path):
    async with batching(tmp_path, server := echo()) as (_, sdk):
        batch = await run(sdk, jsonl(request(number, "same") for number in range(70)))
        assert (await answers(sdk, batch), len(server.requests)) == ([(str(n), "same") for n in range(70)], 70)


async def test_a_line_over_its_owners_limit_waits(tmp_path):
    limits = {"use": "limits", "calls_at_once": 1}
    async with batching(tmp_path, server := stalling(0), plugins=[limits], lines_at_once=2) as (test, sdk):
        batch = await start(sdk, numbered(5))
        await noted(test.gateway, "calls_at_once")
        [job] = (await test.gateway.status(for_admin=False))["batches"]["jobs"]
        assert (job["id"], "note" in job) == (batch.id, False)
        server.release.set()
        assert (await answers(sdk, await ended(sdk, batch)), server.peak) == (echoes(5), 1)


@pytest.mark.slow
async def test_a_job_waits_out_a_busy_server_and_a_dead_one(tmp_path):
    (server := echo()).script(Refusal(429), Refusal(503), Answer(after=0, fault="die"))
    async with batching(tmp_path, server, plugins=off("failover")) as (test, sdk):
        assert await answers(sdk, await run(sdk, numbered(3))) == echoes(3)
        await test.sockets[0].kill()
        batch = await start(sdk, numbered(3))
        await noted(test.gateway, "is live")
        await test.sockets[0].start()
        assert await answers(sdk, await ended(sdk, batch)) == echoes(3)


@pytest.mark.slow
async def test_a_line_that_keeps_killing_servers_is_given_up(tmp_path):
    server = SimulatedServer(answer=Answer(after=0, fault="die"))
    async with batching(tmp_path, (server, {"models": ["sim"]}), plugins=off("failover", "health")) as (_, sdk):
        batch = await run(sdk, numbered(1))
        [line] = await lines_of(sdk, batch.error_file_id)
        assert (line["response"]["status_code"], len(server.requests)) == (502, 3)


async def test_a_model_whose_server_is_down_holds_up_no_other(tmp_path):
    servers = [(echo(models=[name]), {"models": [name]}) for name in ("one", "two")]
    lines = jsonl(request(number, model=("one", "two")[number % 2]) for number in range(200))
    async with batching(tmp_path, *servers) as (test, sdk):
        first = min((0, 1), key=lambda index: sort_key({"model": servers[index][1]["models"][0]}))
        await test.sockets[first].kill()
        batch = await start(sdk, lines)
        await reaches(sdk, batch, lambda batch: batch.request_counts.completed == 100)
        await test.sockets[first].start()
        assert await answers(sdk, await ended(sdk, batch)) == echoes(200)
        assert [len(server.requests) for server, _ in servers] == [100, 100]


@pytest.mark.parametrize(
    ("keys", "left"),
    [
        ([Caller("ada", priority=9, admin=True)], Caller("ada", models=["a*", "b"])),
        ([Caller("ada", models=["a1", "c"], weight=0.5)], Caller("ada", models=["a1"], weight=0.5)),
        ([Caller("ada", models=["c"]), Caller("ada", models=["b*"])], Caller("ada", models=["b"])),
        ([Caller("ada", tags={"region": "us"})], None),
        ([], None),
    ],
)
def test_a_job_may_lose_permissions_and_never_gains_any(keys, left):
    assert remaining_permissions(Caller("ada", models=["a*", "b"]), keys) == left


@pytest.mark.parametrize(("then", "now"), [("qwen?", "qwen*"), ("qwen*", "qwen?")])
def test_a_wider_glob_does_not_pass_for_a_name_that_a_narrower_one_fits(then, now):
    assert remaining_permissions(Caller("ada", models=[then]), [Caller("ada", models=[now])]).models == ["qwen?"]


async def test_a_job_does_not_go_on_under_another_key_of_its_owners_name(tmp_path):
    async with batching(tmp_path, server := stalling(0), plugins=[login := Login()]) as (_, sdk):
        batch = await start(sdk, numbered(30))
        await until(lambda: server.active)
        login.known = [Caller("ada", tags={"team": "a"})]
        assert [problem.code for problem in (await ended(sdk, batch)).errors.data] == ["owner_revoked"]


class Login:
    def __init__(self):
        self.known = [Caller("ada", tags={"team": "a"}), Caller("ada", tags={"team": "b"})]
        self.seen = set()

    @hookimpl
    def authenticate(self):
        return Caller("ada", tags={"team": "b"})

    @hookimpl
    def callers(self):
        return self.known

    @hookimpl
    def observe(self, call):
        self.seen.add(call.caller.tags["team"])


@pytest.mark.parametrize(
    ("status", "code"), [("cancelled", "batch_cancelled"), ("expired", "batch_expired"), ("failed", "owner_revoked")]
)
async def test_a_job_that_ends_early_accounts_for_every_line(status, code, tmp_path, monkeypatch):
    async with batching(tmp_path, server := stalling(3), plugins=[login := Login()]) as (test, sdk):
        batch = await start(sdk, numbered(30), completion_window="90m")
        await reaches(sdk, batch, lambda batch: batch.request_counts.completed == 3)
        await until(lambda: server.active == 4)
        if status == "cancelled":
            assert (await sdk.batches.cancel(batch.id)).status == "cancelling"
        elif status == "failed":
            login.known = []
        else:
            monkeypatch.setattr("llmgate_batch.batches.job.time", SimpleNamespace(time=lambda: time.time() + 5400))
        batch = await ended(sdk, batch)
        done, rest = await lines_of(sdk, batch.output_file_id), await lines_of(sdk, batch.error_file_id)
        assert (batch.status, batch.request_counts.to_dict()) == (status, {"total": 30, "completed": 3, "failed": 27})
        assert sorted(int(line["custom_id"]) for line in done + rest) == list(range(30))
        assert {(line["response"], line["error"]["code"]) for line in rest} == {(None, code)}
        await test.idle()
        assert (server.hang_ups, login.seen) == (4, {"b"})


async def test_a_login_that_cannot_look_callers_up_still_has_its_jobs_run(tmp_path):
    (login := Login()).known = []
    async with batching(tmp_path, plugins=[login]) as (_, sdk):
        assert (await answers(sdk, await run(sdk, numbered(2))), login.seen) == (echoes(2), {"b"})


async def test_a_key_that_is_revoked_while_its_job_is_being_made_stops_the_job(tmp_path):
    class Revoked(Login):
        @hookimpl
        def authenticate(self):
            return Caller("ada", tags={"team": "b"}, key_id="gone")

    async with batching(tmp_path, plugins=[Revoked()]) as (_, sdk):
        batch = await ended(sdk, await start(sdk, numbered(2)))
    assert [problem.code for problem in batch.errors.data] == ["owner_revoked"]


async def test_one_callers_jobs_queue_behind_each_other_and_not_before_anothers(tmp_path):
    options = {"plugins": [auth("ada", "bob")], "key": "key-of-ada", "jobs_at_once": 1}
    async with batching(tmp_path, server := stalling(0), **options) as (test, ada):
        first, second = await start(ada, numbered(1)), await start(ada, numbered(2))
        await until(lambda: server.active)
        server.script("for bob")
        async with openai_client(test.url, "key-of-bob") as bob:
            assert await answers(bob, await run(bob, numbered(1))) == [("0", "for bob")]
        assert (await ada.batches.cancel(second.id)).in_progress_at is None
        assert (await ended(ada, second)).request_counts.failed == 2
        assert (await ada.batches.retrieve(first.id)).status == "in_progress"


async def test_workers_that_share_a_store_run_each_line_once_and_take_over(tmp_path):
    servers = [stalling(5), echo()]
    async with batching(tmp_path, servers[0]) as (one, first_sdk):
        await run(first_sdk, numbered(1))  # So it is this one that holds the lock.
        async with batching(tmp_path, servers[1]) as (_, sdk):
            batch = await start(sdk, numbered(40))
            await reaches(sdk, batch, lambda batch: batch.request_counts.completed == 4)
            assert not servers[1].requests
            await one.gateway.stop()
            found = await answers(sdk, await ended(sdk, batch))
    assert [name for name, _ in found] == list(map(str, range(40)))
    rerun = sorted(received.json["messages"][0]["content"] for received in servers[1].requests)
    assert (rerun, len(rerun)) == (sorted(text for _, text in found if text != "early"), 36)
