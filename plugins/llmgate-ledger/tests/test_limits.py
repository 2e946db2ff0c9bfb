"""Prepaid balances and monthly budgets."""

import asyncio
import time

import pytest
from llmgate_ledger import money, reserving
from llmgate_ledger.entries import AttemptCost, Entry, month_of
from llmgate_ledger.pricing import Policy
from starlette.responses import JSONResponse

from llmgate import hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, until

LONG = " ".join(["word"] * 100)


def caps(server):
    return [request.json.get("max_tokens") for request in server.requests]


async def test_a_call_that_cannot_be_afforded_is_refused_before_it_is_queued(database):
    server = SimulatedServer(slots=1, answer=Answer(LONG, hold=(hold := asyncio.Event())))
    async with database.gateway(server, prepaid=True) as test:
        await test.fund(10)
        running = asyncio.create_task(test.chat(max_tokens=6))
        await until(lambda: server.active)
        refused = await test.chat(max_tokens=5, stream=True)
        assert (refused.status_code, refused.json()["error"]["code"]) == (402, "insufficient_balance")
        assert "may cost 5.00 USD, and the balance is 10.00 USD, of which running calls have reserved 6" in refused.text
        assert await test.wallet() == (10, 0, 6)
        hold.set()
        await running
        assert (await test.wallet(), caps(server)) == ((4, 6, 0), [6])


async def test_calls_at_once_cannot_overspend(database):
    server = SimulatedServer(slots=50, answer=LONG)
    async with database.gateway(server, prepaid=True) as test:
        await test.fund(100)
        replies = await asyncio.gather(*(test.chat(max_tokens=7, stream=bool(n % 2)) for n in range(40)))
        assert sorted(reply.status_code for reply in replies) == [200] * 14 + [402] * 26
        assert await test.wallet() == (2, 98, 0)
    assert database.discrepancies() == []


async def test_output_is_capped_at_what_was_reserved_and_the_unused_part_is_free_at_once(database):
    server = SimulatedServer(answer=LONG)
    server.script("two words")
    async with database.gateway(server, prepaid=True, max_output=20) as test:
        await test.fund(30)
        assert [(await test.chat()).status_code for _ in range(4)] == [200, 200, 200, 402]
        assert (caps(server), await test.wallet()) == ([20, 20, 8], (0, 30, 0))


async def test_the_reservation_counts_every_ballot_and_choice(sqlite):
    server = SimulatedServer(slots=8, answer=LONG)
    async with sqlite.gateway(server, prepaid=True, plugins=[{"use": "vote", "wait": "all"}]) as test:
        await test.fund(62)
        assert (await test.chat(n=2, redundancy=3, max_tokens=11)).status_code == 402
        assert (await test.chat(n=2, redundancy=3)).status_code == 200
        assert (set(caps(server)), await test.wallet()) == ({10}, (2, 60, 0))


async def test_a_prompt_of_tiny_tokens_is_reserved_for_in_full(sqlite):
    dense = "1 " * 500  # Twice the tokens that the core estimates.
    async with sqlite.gateway(prepaid=True, prices={"sim": {"input": 1_000_000, "output": 0}}) as test:
        await test.fund(400)
        assert (await test.chat(dense)).status_code == 402
        await test.fund(700)
        used = (await test.chat(dense)).json()["usage"]["prompt_tokens"]
        assert used > 500 and await test.wallet() == (1100 - used, used, 0)
        assert caps(test.servers[0]) == [None]


class IgnoresTheCap:
    @hookimpl
    def attempt(self, call, call_next):
        return call_next(call.without("max_tokens"))


async def test_output_beyond_the_cap_is_not_charged(database):
    async with database.gateway(SimulatedServer(answer=LONG), prepaid=True, plugins=[IgnoresTheCap()]) as test:
        await test.fund(30)
        assert (await test.chat(max_tokens=5)).json()["usage"]["completion_tokens"] == 100
        assert await test.wallet() == (25, 5, 0)


@pytest.mark.parametrize(
    ("path", "fields", "charge"),
    [
        ("/invocations", {"n": 4, "prompt": "a"}, 40),
        ("/v1/request", {"prompt": list("abcd"), "redundancy": 1}, 40),
        ("/v1/completions", {"prompt": "a", "best_of": 4}, 40),
        ("/v1/completions", {"prompt": "a", "best_of": 1}, 10),
        ("/v1/completions", {"prompt": "a", "best_of": None}, 10),
    ],
)
async def test_the_cap_is_for_each_answer(sqlite, path, fields, charge):
    class FourAnswers(SimulatedServer):
        async def __call__(self, scope, receive, send):
            answer = {
                "choices": [{"index": i, "text": "a"} for i in range(4)],
                "usage": {"prompt_tokens": 4, "completion_tokens": 40},
            }
            await (JSONResponse(answer) if scope.get("method") == "POST" else super().__call__)(scope, receive, send)

    async with sqlite.gateway(FourAnswers(kind="vllm"), prepaid=True, plugins=["vote"]) as test:
        await test.fund(100)
        assert (await test.ask("POST", path, json={"model": "sim", "max_tokens": 10} | fields)).status_code == 200
        assert await test.wallet() == (100 - charge, charge, 0)


class LinksToMore:
    """As a link to an image does, it makes the prompt far longer than the body."""

    @hookimpl
    def attempt(self, call, call_next):
        return call_next(call.with_fields(messages=[{"role": "user", "content": "word " * call.get("more", 1)}]))


async def test_a_call_that_outgrows_its_reservation_takes_nothing_that_is_reserved_or_not_there(database):
    server = SimulatedServer()
    server.script(Answer(hold=(hold := asyncio.Event())))
    prices = {"sim": {"input": 1_000_000, "output": 0}}
    async with database.gateway(server, prepaid=True, prices=prices, plugins=[LinksToMore()]) as test:
        await test.fund(300)
        running = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        _, _, reserved = await test.wallet()
        large = (await test.chat(more=1000)).json()["usage"]["prompt_tokens"]
        assert await test.wallet() == (reserved, 300 - reserved, reserved)
        hold.set()
        small = (await running).json()["usage"]["prompt_tokens"]
        assert await test.wallet() == (reserved - small, 300 - reserved + small, 0)
    assert database.sql("SELECT max(waived) FROM ledger_entries") == [((large - 300 + reserved) * money.ONE,)]
    assert database.discrepancies() == []


async def test_a_dearer_fallback_is_reserved_for_at_its_own_price(database):
    spare = SimulatedServer(["spare"], answer=LONG)
    prices = {"sim": {"input": 0, "output": 1_000_000}, "spare": {"input": 0, "output": 3_000_000}}
    plugins = [{"use": "failover", "fallbacks": {"sim": ["spare"]}, "retries": 0}]
    async with database.gateway(
        SimulatedServer(answer=Refusal(500)), spare, prices=prices, prepaid=True, plugins=plugins
    ) as test:
        await test.fund(40)
        assert [(await test.chat(max_tokens=10)).status_code for _ in range(2)] == [200, 402]
        await until(lambda: len(test.records) == 2)
        assert (caps(spare), await test.wallet()) == ([10], (10, 30, 0))


async def test_a_hang_up_in_the_queue_frees_its_reservation(database):
    server = SimulatedServer(slots=1, answer=Answer(hold=asyncio.Event()))
    async with database.gateway(server, callers={"ann": {"prepaid": True}}) as test:
        await test.fund(10)
        ahead = asyncio.create_task(test.chat(headers={"x-api-key": "bob"}))
        await until(lambda: server.active)
        queued = asyncio.create_task(test.chat())
        async with asyncio.timeout(30):
            while not (await test.gateway.status())["slots"]["waiting"]:
                await asyncio.sleep(0.01)
        assert await test.wallet() == (10, 0, 10)
        for count, task in enumerate((queued, ahead), 1):
            task.cancel()
            await until(lambda count=count: len(test.records) == count)
        assert await test.wallet() == (10, 0, 0)


def test_a_reservation_that_comes_after_its_calls_entry_holds_nothing(database):
    policy = Policy(monthly_budget=money.ONE)
    with database.store() as store:
        store.append([Entry("late", "ann", policy, time.time(), "/", "sim", "cancelled", [])])
        store.post()
        with store.database.writing() as connection:
            needs = [
                reserving.FundsRequest(name, "ann", policy, "2026-01", 0, 10**6, 5, 5) for name in ("late", "timely")
            ]
            reserving.reserve(connection, "worker", needs)
    assert database.sql("SELECT id, amount FROM ledger_reservations") == [("timely", 5)]


async def test_a_budget_counts_only_this_month_and_named_callers_can_differ(database):
    long_ago = time.time() - 40 * 86400
    with database.store() as store:
        work = AttemptCost("a", "sim", "ok", [("a", "", 1)], 0, 0, 9, False, 9 * money.ONE)
        store.append([Entry("old", "ann", Policy(monthly_budget=10 * money.ONE), long_ago, "/", "sim", "ok", [work])])
    callers = {"bob": {"monthly_budget": 0}, "ops": {"unlimited": True}}
    async with database.gateway(SimulatedServer(answer=LONG), monthly_budget=10, callers=callers) as test:
        assert (await test.chat(max_tokens=8)).status_code == 200
        refused = (await test.chat(max_tokens=3)).json()["error"]
        assert refused["code"] == "budget_exceeded" and "2.00 USD is left" in refused["message"]
        assert [(await test.chat(headers={"x-api-key": key})).status_code for key in ("bob", "ops")] == [402, 200]
        wallet = await test.get("/v1/wallet/balance")
        assert (wallet["spent"], wallet["spent_this_month"], wallet["monthly_budget"]) == ("17.00", "8.00", "10.00")
    assert (month_of(long_ago), 9 * money.ONE) in database.sql("SELECT month, spent FROM ledger_months")


def test_a_late_entry_is_not_held_back_by_another_months_reservations(database):
    policy, work = Policy(monthly_budget=10), AttemptCost("a", "sim", "ok", [("a", "", 1)], 0, 0, 9, False, 9)
    with database.store() as store:
        with store.database.writing() as connection:
            reserving.reserve(
                connection, "worker", [reserving.FundsRequest("new", "ann", policy, "1970-02", 0, 10**6, 8, 8)]
            )
        store.append([Entry("old", "ann", policy, 0, "/", "sim", "ok", [work])])
        store.post()
    assert database.sql("SELECT amount, waived FROM ledger_entries") == [(-9, 0)]


async def test_a_limited_caller_can_use_no_route_or_model_without_a_price(sqlite):
    async with sqlite.gateway(SimulatedServer(["sim", "unpriced"]), prepaid=True) as test:
        await test.fund(10)
        replies = [
            await test.chat(model="unpriced"),
            await test.client.post("/completion", json={"prompt": "Hi"}),
            await test.chat(model="missing"),
            await test.chat(max_tokens=10**400),
        ]
        assert [(reply.status_code, reply.json()["error"]["code"]) for reply in replies] == [
            (403, "no_price"),
            (400, "no_price"),
            (404, "model_not_found"),
            (402, "insufficient_balance"),
        ]
        assert not test.servers[0].requests


@pytest.mark.parametrize(("asked", "status", "sent"), [({}, 200, [4096, None]), ({"max_tokens": 50}, 400, [50])])
async def test_our_own_cap_is_dropped_where_the_context_is_the_tighter_one(sqlite, asked, status, sent):
    too_long = Refusal(400, "This model's maximum context length is 40 tokens.")
    server = SimulatedServer(kind="vllm", answer=lambda request: too_long if "max_tokens" in request else "Fine.")
    async with sqlite.gateway(server, monthly_budget=5000) as test:
        assert ((await test.chat(**asked)).status_code, caps(server)) == (status, sent)


def test_absurd_usage_cannot_overflow_an_account_and_block_later_entries(database):
    work = AttemptCost("a", "sim", "ok", [("a", "", 1)], 2**40, 0, 2**40, False, 10**30)
    with database.store() as store:
        store.append([Entry(name, "ann", Policy(), 0, "/", "sim", "ok", [work]) for name in "ab"])
        store.post()
    assert database.sql("SELECT spent FROM ledger_accounts") == [(money.LARGEST_TOTAL,)]
