import asyncio

import pytest
from llmgate_ledger import Ledger, top_ups

from llmgate.testing import SimulatedServer, rig

BAD_AMOUNTS = [
    *("0", "-0.0", "-5", '"-5"', '"ten"', '""', '"1,5"', '"NaN"', '"1_0"', "true", "null", "[1]", "{}"),
    *("NaN", "Infinity", "1e30", "1e400", '"1e999999999"', "1000000.01", "1e-10", "9" * 400, "9" * 5000),
]


async def test_only_an_admins_confirmation_credits_a_top_up_and_only_once(database):
    async with database.gateway(payment_instructions="Pay {amount} {currency} to {IBAN}, quoting {reference}.") as test:
        opened = await test.ask("POST", "/v1/wallet/top_up", json={"amount": 0.1})
        reference = opened.json()["reference"]
        assert (opened.status_code, opened.json()["status"]) == (201, "pending")
        assert opened.json()["instructions"] == f"Pay 0.10 USD to {{IBAN}}, quoting {reference}."
        confirm = f"/admin/top_ups/{reference}/confirm"
        assert ((await test.ask("POST", confirm)).status_code, await test.wallet()) == (403, (0, 0, 0))
        assert [top_up["reference"] for top_up in (await test.get("/admin/top_ups", "ops"))["data"]] == [reference]

        replies = await asyncio.gather(*(test.ask("POST", confirm, "ops") for _ in range(12)))
        assert {(reply.status_code, reply.json()["status"]) for reply in replies} == {(200, "confirmed")}
        await test.fund("0.2")
        assert (await test.get("/v1/wallet/balance"))["balance"] == "0.30"
        assert (await test.get(f"/v1/wallet/top_up/{reference.lower()}"))["status"] == "confirmed"
        assert (await test.ask("GET", f"/v1/wallet/top_up/{reference}", "bob")).status_code == 404
        assert (await test.ask("DELETE", f"/admin/top_ups/{reference}", "ops")).status_code == 409
        assert (await test.ask("POST", "/admin/top_ups/a%00'--/confirm", "ops")).status_code == 404
    assert database.discrepancies() == []


async def test_pending_top_ups_are_bounded_and_a_cancelled_one_is_never_credited(database):
    async with database.gateway() as test:
        reference, *_ = [await test.open_top_up(1) for _ in range(top_ups.MOST_PENDING)]
        assert (await test.ask("POST", "/v1/wallet/top_up", json={"amount": 1})).status_code == 409
        for _ in range(2):
            assert (await test.ask("DELETE", f"/admin/top_ups/{reference}", "ops")).json()["status"] == "cancelled"
        assert (await test.ask("POST", f"/admin/top_ups/{reference}/confirm", "ops")).status_code == 409
        await test.fund(2)
        assert await test.wallet() == (2, 0, 0)


async def test_top_ups_cannot_overflow_an_account(database):
    async with database.gateway(largest_top_up=10**9) as test:
        for _ in range(9):
            await test.fund(10**9)
        refused = await test.ask("POST", f"/admin/top_ups/{await test.open_top_up(10**9)}/confirm", "ops")
        assert (refused.status_code, await test.wallet()) == (409, (9 * 10**9, 0, 0))


async def test_a_bad_amount_is_a_400_that_names_the_field(sqlite):
    async with sqlite.gateway() as test:
        for amount in BAD_AMOUNTS:
            reply = await test.ask("POST", "/v1/wallet/top_up", content=f'{{"amount": {amount}}}')
            error = reply.json()["error"]
            assert reply.status_code == 400, amount
            assert error["param"] == "amount", amount
            assert "`amount`" in error["message"], amount
        wrong = await test.ask("POST", "/v1/wallet/top_up", json={"amount": 1, "currency": "JPY"})
        assert (wrong.status_code, wrong.json()["error"]["param"]) == (400, "currency")
        assert (await test.get("/admin/top_ups", "ops"))["data"] == []
        saved_on_windows = '{"amount": 5}'.encode("utf-16")
        assert (await test.ask("POST", "/v1/wallet/top_up", content=saved_on_windows)).status_code == 201


async def test_an_estimate_is_exact_and_goes_by_the_pools_name(sqlite):
    plugins = [{"use": "prefix", "rules": [{"match": "local/"}]}]
    keys = [{"name": "ann", "key": "ann"}, {"name": "bob", "key": "bob", "models": ["other"]}]
    async with sqlite.gateway(prices={"sim": {"input": 0.1, "output": 0.4}}, plugins=plugins, keys=keys) as test:
        estimate = await test.get("/v1/estimate_cost", model="sim", tokens=3)
        assert estimate == {"model": "sim", "tokens": 3, "cost": "0.0000012", "currency": "USD"}
        renamed = await test.get("/v1/estimate_cost", model="local/sim", tokens=1000, input_tokens=500)
        assert renamed["cost"] == "0.00045"
        for tokens in ("0", "-1", "1.5", "many", "", "²", "1000000001", "9" * 5000):
            reply = await test.ask("GET", "/v1/estimate_cost", params={"model": "sim", "tokens": tokens})
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tokens")
        asked = [("ann", "tokens=1"), ("bob", "model=sim&tokens=1"), ("ann", "model=other&tokens=1")]
        statuses = [(await test.ask("GET", f"/v1/estimate_cost?{query}", key)).status_code for key, query in asked]
        assert statuses == [400, 403, 404]


@pytest.mark.parametrize("path", ["/v1/wallet/balance", "/v1/usage"])
async def test_only_an_admin_may_ask_about_another_caller(sqlite, path):
    async with sqlite.gateway() as test:
        statuses = [(await test.ask("GET", f"{path}?caller=bob", key)).status_code for key in ("ann", "bob", "ops", "")]
        assert statuses == [403, 200, 200, 401]


async def test_with_no_authenticator_nobody_can_confirm_over_http(tmp_path):
    async with rig(SimulatedServer(), plugins=[Ledger()], directory=tmp_path) as test:
        reference = (await test.client.post("/v1/wallet/top_up", json={"amount": 1})).json()["reference"]
        assert (await test.client.post(f"/admin/top_ups/{reference}/confirm")).status_code == 403
