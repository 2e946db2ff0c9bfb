import asyncio
import time
from decimal import Decimal

from msgspec.structs import replace

from llmgate import Caller

ANN = Caller(
    "ann",
    tags={"region": "eu"},
    models=["si*", "a?"],
    weight=2,
    priority=-1,
    team="ml",
    limits={"calls_per_minute": 50},
    monthly_budget=Decimal(20),
    key_id="login",
    signed_in=True,
)
BOB = Caller("bob", team="ml", signed_in=True)
ROOT = Caller("root", admin=True, signed_in=True)
LEDGER = {"use": "ledger", "prices": {"sim": {"input": 0, "output": 1}}}


async def test_a_personal_key_has_its_owners_rights_and_a_lifetime(database):
    async with database.gateway([LEDGER]) as test:
        test.login.people["ann"] = ANN
        made = await test.ok("POST", "/v1/keys", "ann")
        assert await test.status_of(made["key"]) == 200
        assert test.login.last == replace(ANN, key_id=made["id"], signed_in=False)
    [(expires_at, created_by)] = database.sql("SELECT expires_at, created_by FROM keys_keys")
    assert round((expires_at - time.time()) / 86400) == 30 and created_by == "ann"


async def test_nobody_gives_a_key_more_than_they_have(sqlite):
    async with sqlite.gateway([LEDGER], personal_lifetime=3600) as test:
        test.login.people = {"ann": ANN, "eve": Caller("eve", viewer=True, signed_in=True)}
        for body in [{"role": "admin"}, {"role": "viewer"}, *({"models": [m]} for m in ("*", "s*", "a*", "other"))]:
            assert await test.refusal("POST", "/v1/keys", "ann", json=body) == (403, "beyond_own_rights")
        others = {"name": "bob", "team": None, "tags": {}, "limits": {}, "monthly_budget": None, "weight": 9}
        for field, value in (others | {"priority": 9, "expires_in": "61m", "expires_at": None}).items():
            assert await test.refusal("POST", "/v1/keys", "ann", json={field: value}) == (400, "invalid_request")
        assert await test.refusal("POST", "/v1/keys", "eve") == (403, "read_only")
        less = {"models": ["sim*", "ab", "a?"], "expires_in": "1h"}
        assert (await test.ok("POST", "/v1/keys", "ann", json=less))["models"] == less["models"]


async def test_a_teams_models_are_not_copied_into_a_key_and_still_bound_it(sqlite):
    async with sqlite.gateway([LEDGER], teams={"ml": {"models": ["other"]}}) as test:
        test.login.people = {"ann": ANN, "bob": BOB}
        assert (await test.ok("POST", "/v1/keys", "bob"))["models"] is None
        assert (await test.ok("POST", "/v1/keys", "ann"))["models"] == ANN.models
        await test.ok("POST", "/v1/keys", "bob", json={"models": ["*"]})
        assert [key.may_use("sim") for key in await test.gateway.callers() if key.key_id] == [False] * 3


async def test_an_admins_personal_key_is_admin_only_if_asked_and_never_makes_keys(sqlite):
    async with sqlite.gateway() as test:
        test.login.people["root"] = ROOT
        plain, admin = [await test.ok("POST", "/v1/keys", "root", json=body) for body in ({}, {"role": "admin"})]
        assert [(await test.ask("GET", "/admin/keys", one["key"])).status_code for one in (plain, admin)] == [403, 200]
        own = f"/admin/keys/{admin['id']}"
        for path in ("/v1/keys", "/admin/keys", f"{own}/rotate", f"{own}/expire"):
            assert await test.refusal("POST", path, admin["key"], json={}) == (403, "sign_in_required")
        for key in (plain["key"], "ops"):
            for method, path in (("POST", "/v1/keys"), ("GET", "/v1/keys"), ("DELETE", f"/v1/keys/{plain['id']}")):
                assert await test.refusal(method, path, key) == (403, "sign_in_required")


async def test_a_person_sees_and_revokes_only_their_own_personal_keys(database):
    async with database.gateway() as test:
        test.login.people = {"bob": BOB, "root": ROOT}
        own, other = [await test.ok("POST", "/v1/keys", name) for name in ("bob", "root")]
        issued = await test.create("bob")
        assert [one["id"] for one in (await test.ok("GET", "/v1/keys", "bob"))["data"]] == [own["id"]]
        for one in (other, issued):
            assert await test.refusal("DELETE", f"/v1/keys/{one['id']}", "bob") == (404, "key_not_found")
        await test.ok("DELETE", f"/v1/keys/{own['id']}", "bob")
        assert [await test.status_of(one["key"]) for one in (own, other, issued)] == [401, 200, 200]
        await test.ok("DELETE", "/admin/keys?name=root")
        assert await test.status_of(other["key"]) == 401


async def test_requests_at_once_to_two_workers_cannot_pass_the_number_of_keys(database):
    async with database.gateway(personal_keys=3) as one, database.gateway(personal_keys=3) as two:
        one.login.people = two.login.people = {"bob": BOB}
        replies = await asyncio.gather(*(test.ask("POST", "/v1/keys", "bob") for test in [one, two] * 5))
        assert sorted(reply.status_code for reply in replies) == [200] * 3 + [409] * 7
        await one.ok("DELETE", "/admin/keys?name=bob")
        assert (await two.ok("POST", "/v1/keys", "bob"))["personal"]


async def test_making_and_revoking_keys_in_a_loop_is_bounded(sqlite):
    async with sqlite.gateway(personal_keys=50) as test:
        test.login.people["bob"] = BOB
        for _ in range(2):
            await asyncio.gather(*(test.ok("POST", "/v1/keys", "bob") for _ in range(50)))
            await test.ok("DELETE", "/admin/keys?name=bob")
        assert await test.refusal("POST", "/v1/keys", "bob") == (409, "too_many_keys")


async def test_personal_keys_can_be_turned_off(sqlite):
    async with sqlite.gateway(personal_keys=0) as test:
        test.login.people["bob"] = BOB
        assert await test.refusal("POST", "/v1/keys", "bob") == (403, "personal_keys_off")
