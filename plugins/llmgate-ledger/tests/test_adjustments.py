"""Refunds and debits."""

import asyncio
import json

from llmgate_ledger import money
from llmgate_ledger.entries import AttemptCost, Entry
from llmgate_ledger.pricing import Policy

from llmgate.testing import Answer, SimulatedServer, until

TEN = " ".join(["word"] * 10)
KEYS = [
    {"name": "ann", "key": "ann", "team": "ml", "tags": {"project": "search"}},
    {"name": "ops", "key": "ops", "admin": True},
]


async def adjust(test, kind, key="ops", **fields):
    return await test.ask("POST", f"/admin/{kind}s", key, json={"reason": "A bad answer"} | fields)


async def this_month(test):
    wallet = await test.get("/v1/wallet/balance")
    return wallet["spent_this_month"], wallet["team_spent_this_month"]


async def test_a_calls_refund_undoes_its_charge_everywhere_and_only_once(database):
    mesh = {"members": {"n1": 1, "n2": 4}, "owner": {"n1": "eve", "n2": "joe"}}
    async with database.gateway((SimulatedServer(answer=TEN), mesh), keys=KEYS, prepaid=True) as test:
        await test.fund(30)
        await test.chat(user="u")
        call = (await test.chat(user="u")).headers["x-request-id"]
        replies = await asyncio.gather(*(adjust(test, "refund", call=call, amount=5) for _ in range(6)))
        assert sorted(reply.status_code for reply in replies) == [200] * 5 + [201]
        assert len({reply.text for reply in replies}) == 1
        assert (await test.wallet(), await this_month(test)) == ((15, 15, 0), ("15.00", "15.00"))
        assert await test.usage("team,user,tag:project", "calls", "cost") == [("ml", "u", "search", 2, "15.00")]
        assert await test.usage("owner", "cost") == [("eve", "3.00"), ("joe", "12.00")]
        assert await test.usage("kind", "calls", "output_tokens", "cost", key="ann") == [
            ("call", 2, 20, "20.00"),
            ("refund", 0, 0, "-5.00"),
        ]

        refused = await adjust(test, "refund", call=call, amount=6)
        assert refused.status_code == 409 and "5.00 is left to refund of that call's charge" in refused.text
        rest = [await adjust(test, "refund", call=call, reason=reason) for reason in ("All", "All", "More")]
        assert [reply.status_code for reply in rest] == [201, 200, 409]
        assert (call, "0.00") in await test.usage("call", "cost")
        listed = (await test.get("/admin/adjustments", "ops", caller="ann"))["data"]
        assert [(row["call"], row["amount"], row["made_by"], row["reason"]) for row in listed] == [
            (call, "5.00", "ops", "A bad answer"),
            (call, "5.00", "ops", "All"),
        ]
    assert database.discrepancies() == []


async def test_different_refunds_at_once_cannot_repay_more_than_was_charged(database):
    async with database.gateway(SimulatedServer(answer=TEN), keys=KEYS) as test:
        call = (await test.chat()).headers["x-request-id"]
        assert (await adjust(test, "refund", caller="ann", amount=4)).status_code == 201
        replies = await asyncio.gather(*(adjust(test, "refund", call=call, amount=3, reference=r) for r in "abcd"))
        assert sorted(reply.status_code for reply in replies) == [201, 201, 409, 409]
        assert (await adjust(test, "refund", caller="ann", amount=1)).json()["error"]["code"] == "refund_too_large"
        assert await test.wallet() == (0, 0, 0)
    assert database.discrepancies() == []


async def test_an_old_calls_refund_goes_to_its_own_month_and_team(database):
    work = AttemptCost("a", "sim", "ok", [("a", "", 1)], 0, 0, 9, False, 9 * money.ONE)
    with database.store() as store:
        store.append([Entry("old", "ann", Policy(team="web"), 0, "/", "sim", "ok", [work])])
    async with database.gateway(SimulatedServer(answer=TEN), keys=KEYS) as test:
        await test.chat()
        assert (await adjust(test, "refund", call="old")).json()["day"] == "1970-01-01"
        assert (await test.wallet(), await this_month(test)) == ((-10, 10, 0), ("10.00", "10.00"))
        assert await test.usage("team", "cost") == [("ml", "10.00"), ("web", "0.00")]
    assert database.discrepancies() == []


async def test_a_debit_counts_against_the_budgets(database):
    async with database.gateway(keys=KEYS, teams={"ml": {"monthly_budget": 20}}) as test:
        asked = [("a", 9), ("a", 9), ("a", 8), ("b", 9)]
        replies = [await adjust(test, "debit", caller="ann", amount=amount, reference=ref) for ref, amount in asked]
        assert [reply.status_code for reply in replies] == [201, 200, 409, 201]
        assert (await test.chat(max_tokens=3)).status_code == 402
        assert await this_month(test) == ("18.00", "18.00")
        assert await test.usage("team", "cost") == [("ml", "18.00")]
        huge = [await adjust(test, "debit", caller="ann", amount=10**9, reason=str(n)) for n in range(9)]
        assert [reply.status_code for reply in huge] == [201] * 8 + [409]
    assert database.discrepancies() == []


async def test_a_mistake_is_named_and_makes_no_entry(sqlite):
    keys = [*KEYS, *({"name": "two", "key": team, "team": team} for team in "ab")]
    async with sqlite.gateway(keys=keys) as test:
        call = (await test.chat()).headers["x-request-id"]
        for kind, fields, status, param in [
            ("debit", {"caller": "ann", "amount": 1, "reason": " "}, 400, "reason"),
            ("debit", {"caller": "ann", "amount": 1, "reason": "x" * 401}, 400, "reason"),
            ("debit", {"caller": "ann", "amount": -1}, 400, "amount"),
            ("debit", {"caller": ["ann"], "amount": 1}, 400, "caller"),
            ("debit", {"caller": "anne", "amount": 1}, 404, "caller"),
            ("debit", {"caller": "two", "amount": 1}, 400, "team"),
            ("debit", {"call": call}, 400, "call"),
            ("refund", {"amount": 1}, 400, "caller"),
            ("refund", {"caller": "ann"}, 400, "amount"),
            ("refund", {"call": call, "amont": 1}, 400, "amont"),
            ("refund", {"call": call, "caller": "ops"}, 400, "caller"),
            ("refund", {"call": "req_\0"}, 404, "call"),
        ]:
            reply = await adjust(test, kind, **fields)
            assert (reply.status_code, reply.json()["error"]["param"]) == (status, param), fields
        for kind in ("refund", "debit"):
            assert (await adjust(test, kind, "ann", caller="ann", amount=1)).status_code == 403
        assert await test.usage("kind") == [("call",)]


def test_the_command_refunds_debits_and_lists(database, run):
    work = AttemptCost("a", "sim", "ok", [("a", "", 1)], 0, 0, 9, False, 9 * money.ONE)
    with database.store() as store:
        store.append([Entry("old", "bob", Policy(), 0, "/", "sim", "ok", [work])])
        store.append([Entry("other", "cy", Policy(team="ml"), 0, "/", "sim", "ok", [work])])
    debit = "debit", "ann", "7", "--reason", "=Rent", "--team", "ml"
    assert run(*debit)[1].endswith("of 7.00 USD for ann in the team ml is recorded.\n")
    assert "nothing changed" in run(*debit)[1]
    assert run("refund", "ann", "2", "--reason", "Less", "--team", "ml")[0] == 0
    assert run("refund", "--call", "old", "--reason", "Bad")[0] == 0
    assert "of 1.50 USD for cy" in run("refund", "--call", "other", "1.5", "--reason", "Poor")[1]
    assert run("refund", "bob", "1", "--reason", "Again")[0] == 2
    listed = json.loads(run("adjustments", "--format", "json")[1])["data"]
    assert [(row["kind"], row["team"], row["amount"]) for row in listed] == [
        ("debit", "ml", "7.00"),
        ("refund", "ml", "2.00"),
        ("refund", None, "9.00"),
        ("refund", "ml", "1.50"),
    ]
    assert listed[0]["made_by"].endswith("(command line)")
    assert ",'=Rent," in run("adjustments", "--caller", "ann", "--format", "csv")[1]
    assert run("verify")[0] == 0
    database.sql(
        "INSERT INTO ledger_entries (id, kind, caller, day, path, model, outcome, at, amount, waived, refunded_call) "
        "VALUES ('forged', 'refund', 'bob', '1970-01-01', '', '', '', 0, 1000000000, 0, 'old')"
    )
    assert "bob: the refunds of old exceed its charge by 1.00" in run("verify")[1]


async def test_a_debit_goes_to_no_team_that_is_misspelt_or_in_doubt(sqlite):
    keys = [*KEYS, {"name": "cy", "key": "cy", "team": "web"}]
    async with sqlite.gateway(SimulatedServer(answer=TEN), keys=keys) as test:
        await test.chat()
        assert (await adjust(test, "debit", caller="cy", amount=1)).json()["team"] == "web"
        assert (await adjust(test, "debit", caller="ann", amount=1, team="mll")).status_code == 400
    moved = [KEYS[0] | {"team": "web"}, KEYS[1]]
    async with sqlite.gateway(SimulatedServer(answer=TEN), keys=moved) as test:
        assert "'ml' and 'web'" in (await adjust(test, "debit", caller="ann", amount=1)).text
        assert (await test.get("/v1/wallet/balance", "ops", caller="ann"))["team"] == "ml"
        assert (await test.get("/v1/wallet/balance"))["team"] == "web"
        assert (await adjust(test, "debit", caller="ann", amount=1, team="web")).status_code == 201
        assert (await adjust(test, "debit", caller="cy", amount=2)).json()["team"] == "web"


async def test_a_402_does_not_send_a_member_to_next_month_for_what_is_only_reserved_or_needs_a_lower_n(sqlite):
    server = SimulatedServer(answer=Answer(TEN, hold=(hold := asyncio.Event())))
    async with sqlite.gateway(server, keys=KEYS, teams={"ml": {"monthly_budget": 20}}) as test:
        running = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        assert "try again when those calls have ended" in (await test.chat(max_tokens=1)).text
        hold.set()
        await running
        assert (await test.chat(max_tokens=1, n=11)).json()["error"]["param"] == "n"
