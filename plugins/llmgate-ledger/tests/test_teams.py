"""Teams' budgets, budgets from authenticators, and what a caller is told about both."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from llmgate_ledger import Ledger, money, posting, reserving
from llmgate_ledger.entries import AttemptCost, Entry, month_of
from llmgate_ledger.pricing import Policy

from llmgate import Caller
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, until

LONG = " ".join(["word"] * 100)
OPS = {"name": "ops", "key": "ops", "admin": True}
ML = {"ml": {"monthly_budget": 20}}


def members(**teams):
    return [OPS, *({"name": name, "key": name, "team": team} for name, team in teams.items())]


async def spend(test, key, tokens):
    return await test.chat(max_tokens=tokens, headers={"x-api-key": key})


async def test_a_call_must_fit_its_callers_budget_and_its_teams(database):
    callers = {"ann": {"monthly_budget": 8}, "bob": {"unlimited": True}}
    keys, teams = members(ann="ml", bob="ml", cat="ml-2"), {"ml*": {"monthly_budget": 20}}
    async with database.gateway(SimulatedServer(answer=LONG), keys=keys, callers=callers, teams=teams) as test:
        assert "8.00 USD is left of this month's budget for the caller 'ann'." in (await spend(test, "ann", 9)).text
        assert (await spend(test, "bob", 15)).status_code == 200
        for name in ("ann", "bob"):
            refused = (await spend(test, name, 6)).json()["error"]
            assert (refused["code"], refused["param"]) == ("budget_exceeded", "max_tokens")
            assert (
                "5.00 USD is left of this month's budget for the team 'ml'. Lower `max_tokens` to 5,"
                in refused["message"]
            )
        assert (await spend(test, "cat", 20)).status_code == 200
        assert (await test.chat()).json()["usage"]["completion_tokens"] == 5
        assert "No `max_tokens` is low enough" in (await test.chat()).text
    assert database.discrepancies() == []
    database.sql("UPDATE ledger_team_months SET spent = 0 WHERE team = 'ml'")
    assert database.discrepancies() == [
        f"team ml: the spending in {month_of(time.time())} differs from the entries by 20.00"
    ]


async def test_one_members_running_call_reserves_from_the_others(database):
    server = SimulatedServer(answer=Answer("one two", hold=(hold := asyncio.Event())))
    async with database.gateway(server, keys=members(ann="ml", bob="ml"), teams=ML) as test:
        running = asyncio.create_task(spend(test, "ann", 15))
        await until(lambda: server.active)
        assert "running calls have reserved 15.00 USD" in (await spend(test, "bob", 6)).text
        hold.set()
        await running
        assert (await spend(test, "bob", 18)).status_code == 200


async def test_a_fallback_must_fit_the_teams_budget_at_its_own_price(sqlite):
    servers = SimulatedServer(answer=Refusal(500)), SimulatedServer(["spare"], answer=LONG)
    prices = {"sim": {"input": 0, "output": 1_000_000}, "spare": {"input": 0, "output": 3_000_000}}
    plugins = [{"use": "failover", "fallbacks": {"sim": ["spare"]}, "retries": 0}]
    async with sqlite.gateway(*servers, keys=members(ann="ml"), teams=ML, prices=prices, plugins=plugins) as test:
        assert [(await spend(test, "ann", tokens)).status_code for tokens in (7, 6)] == [402, 200]


async def test_spending_counts_before_a_budget_is_set_and_stays_with_the_old_team(database):
    async with database.gateway(SimulatedServer(answer=LONG), keys=members(ann="ml")) as test:
        await spend(test, "ann", 15)
    keys, teams = members(ann="web", bob="ml"), {"*": {"monthly_budget": 20}}
    async with database.gateway(SimulatedServer(answer=LONG), keys=keys, teams=teams) as test:
        assert [(await spend(test, *asked)).status_code for asked in (("bob", 6), ("ann", 20))] == [402, 200]
        assert await test.usage("team", "cost", caller="ann") == [("ml", "15.00"), ("web", "20.00")]
    assert database.discrepancies() == []


@pytest.mark.parametrize(
    ("name", "given", "budget"),
    [
        ("other", None, 10),
        ("other", 50, 50),
        ("other", "1e30", 10**9),
        ("other", "1e-30", 0),
        ("ci-1", None, 20),
        ("ci-1", 50, 20),
        ("ci-1", 5, 5),
        ("ci-big", None, 30),
        ("ops", None, None),
        ("ops", 5, 5),
    ],
)
def test_the_tighter_of_a_listed_and_a_given_budget_replaces_the_default(name, given, budget):
    callers = {"ci-*": {"monthly_budget": 20}, "c*": {"monthly_budget": 1}, "ci-big": {"monthly_budget": 30}}
    policies = Ledger(monthly_budget=10, callers=callers | {"ops": {"unlimited": True}}).policies
    assert policies.of(Caller(name, monthly_budget=given)).monthly_budget == (budget and budget * money.ONE)


async def test_a_dead_workers_reservation_comes_free_where_only_keys_have_budgets(database):
    with database.store() as store, store.database.writing() as connection:
        asked = reserving.FundsRequest("lost", "ann", Policy(False, 5), month_of(time.time()), 0, 10**6, 5, 5)
        reserving.reserve(connection, "dead", [asked])
    keys = [{"name": "ann", "key": "ann", "monthly_budget": 5}]
    async with database.gateway(SimulatedServer(answer=LONG), keys=keys, lease=2) as test:
        await until(lambda: not database.sql("SELECT * FROM ledger_reservations"), 30)
        assert [(await spend(test, "ann", 5)).status_code for _ in range(2)] == [200, 402]


def test_transactions_that_name_the_same_teams_in_another_order_do_not_deadlock(remote):
    work = AttemptCost("a", "sim", "ok", [("a", "", 1)], 0, 0, 1, False, 1)

    def post(worker):
        for turn in range(15):
            teams = "abc" if worker % 2 else "cba"
            entries = [
                Entry(
                    f"{worker} {turn} {n}", f"{worker} {n}", Policy(team=team), turn // 3 * 3e6, "/", "m", "ok", [work]
                )
                for n, team in enumerate(teams)
            ]
            with store.database.writing() as connection:
                posting.post(connection, entries)

    with remote.store(timeout=60) as store, ThreadPoolExecutor(4) as threads:
        list(threads.map(post, range(4)))
    assert remote.sql("SELECT sum(spent) FROM ledger_team_months GROUP BY team") == [(60,)] * 3


async def test_a_caller_with_only_a_budget_sees_what_is_left(database, run):
    keys = members(bob="ml")
    async with database.gateway(SimulatedServer(answer=LONG), keys=keys, teams=ML) as test:
        signed_in = Caller("eve", team="ml", monthly_budget=12)
        async with test.gateway.submit("/v1/chat/completions", chat_body(max_tokens=3), caller=signed_in):
            pass
        await spend(test, "bob", 10)
        assert await test.wallet("bob") == (7, 10, 0)
        assert await test.get("/v1/wallet/balance", "ops", caller="eve") == (
            {"caller": "eve", "currency": "USD", "balance": "7.00", "spent": "3.00", "reserved": "0.00"}
            | {"prepaid": False, "monthly_budget": "12.00", "spent_this_month": "3.00", "budget_left": "9.00"}
            | {"team": "ml", "team_budget": "20.00", "team_spent_this_month": "13.00", "team_budget_left": "7.00"}
        )
    _, printed = run("balances", "--format", "json", lines="teams.ml.monthly_budget = 10")
    assert json.loads(printed)["data"][1] == (
        {"caller": "eve", "team": "ml", "balance": "0.00", "spent": "3.00", "reserved": "0.00", "waived": "0.00"}
        | {"budget_left": "9.00", "team_budget_left": "0.00"}
    )


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        ("/v1/chat/completions", chat_body(max_completion_tokens=9), "max_completion_tokens"),
        ("/v1/chat/completions", chat_body(max_tokens=2, max_completion_tokens=9), "max_completion_tokens"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 9}, "max_output_tokens"),
        ("/v1/messages", chat_body(max_tokens=9), "max_tokens"),
        ("/api/chat", chat_body(options={"num_predict": 9}), "options.num_predict"),
        ("/completion", {"prompt": "Hi", "n_predict": 9}, "n_predict"),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 9}}, "sampling_params.max_new_tokens"),
    ],
)
async def test_a_402_names_the_field_in_the_clients_dialect(sqlite, path, fields, field):
    async with sqlite.gateway(monthly_budget=5) as test:
        reply = await test.ask("POST", path, json={"model": "sim"} | fields)
    assert reply.status_code == 402 and f"Lower `{field}` to 5, or wait" in reply.text
    if path not in ("/v1/messages", "/api/chat"):  # Their errors have no such member.
        assert reply.json()["error"]["param"] == field


async def test_a_caller_sees_its_own_usage_and_funds_and_an_admin_each_calls_cost(database):
    keys, callers = members(ann="ml", bob="ml"), {"ann": {"monthly_budget": 8}}
    async with database.gateway(SimulatedServer(answer=LONG), keys=keys, callers=callers, teams=ML) as test:
        hers = (await spend(test, "ann", 3)).headers["x-request-id"]
        await spend(test, "bob", 4)
        account, [call] = await test.get("/v1/account"), (await test.get(f"/admin/calls/{hers}", "ops"))["data"]
    assert [(each["team"], each["limit"], each["used"], each["left"]) for each in account["allowances"]] == [
        (None, "8.00", "3.00", "5.00"),
        ("ml", "20.00", "7.00", "13.00"),
    ]
    assert time.gmtime(account["allowances"][0]["resets"])[2:6] == (1, 0, 0, 0)
    assert [(row["model"], row["calls"], row["completion_tokens"], row["cost"]) for row in account["usage"]] == [
        ("sim", 1, 3, "3.00")
    ]
    assert call["cost"] == {"amount": "3.00", "currency": "USD"}
    assert "It cost 3.00 USD." in call["timeline"][-1]["details"]
