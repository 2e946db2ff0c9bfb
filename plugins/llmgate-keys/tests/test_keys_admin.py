import logging
from decimal import Decimal

import pytest

from llmgate import Caller

LEDGER = {"use": "ledger", "prices": {"sim": {"input": 0, "output": 1}}}
SHAPED_LIKE_A_KEY = f"llmk_{'0' * 16}_{'a' * 43}"


async def test_a_key_works_at_once_with_all_its_rights_until_it_is_revoked(database):
    rights = {"models": ["s*"], "tags": {"app": "x"}, "weight": 2, "priority": -1, "limits": {"calls_per_minute": 2}}
    async with database.gateway([LEDGER]) as test:
        made = await test.create(team="ml", monthly_budget=12.5, label="laptop", **rights)
        assert [await test.status_of(made["key"]) for _ in range(3)] == [200, 200, 429]
        caller = Caller("ann", team="ml", monthly_budget=Decimal("12.5"), key_id=made["id"], **rights)
        assert [test.login.last] == await test.gateway.callers("ann") == [caller]
        assert await test.status_of(made["key"][:-4] + "AAAA") == 401
        for _ in range(2):
            assert (await test.ok("DELETE", f"/admin/keys/{made['id']}"))["status"] == "revoked"
        assert await test.status_of(made["key"]) == 401
        assert await test.gateway.callers("ann") == []
        for action, body in (("rotate", None), ("expire", {"expires_at": None})):
            path = f"/admin/keys/{made['id']}/{action}"
            assert await test.refusal("POST", path, json=body) == (409, "key_not_active")


async def test_a_rotated_key_keeps_its_id_and_the_old_secret_works_only_for_the_overlap(database, eventually):
    async with database.gateway() as test:
        first = await test.create()
        path = f"/admin/keys/{first['id']}/rotate"
        second = await test.ok("POST", path, json={"overlap": "1h"})
        assert [await test.status_of(made["key"]) for made in (first, second)] == [200, 200]
        third = await test.ok("POST", path)
        assert [await test.status_of(made["key"]) for made in (first, second, third)] == [401, 401, 200]
        fourth = await test.ok("POST", path, json={"overlap": 0.3})
        await eventually(lambda: test.status_of(third["key"]), 401)
        assert await test.status_of(fourth["key"]) == 200
        assert [caller.key_id for caller in await test.gateway.callers("ann")] == [first["id"]]


async def test_a_key_expires_and_can_be_given_a_later_expiry(database, eventually):
    async with database.gateway() as test:
        made = await test.create(expires_in="30d")
        path = f"/admin/keys/{made['id']}/expire"
        await test.ok("POST", path, json={"expires_in": 0.4})
        await eventually(lambda: test.gateway.callers("ann"), [])
        assert await test.status_of(made["key"]) == 401
        assert (await test.ok("GET", f"/admin/keys/{made['id']}"))["status"] == "expired"
        later = await test.ok("POST", path, json={"expires_at": "2100-01-01T02:00:00+02:00"})
        assert (later["expires_at"], await test.status_of(made["key"])) == ("2100-01-01T00:00:00Z", 200)
        assert await test.refusal("POST", path) == (400, "invalid_request")


async def test_each_change_is_logged_with_its_actor_and_no_secret_is_kept_or_shown(database, caplog):
    caplog.set_level(logging.DEBUG, "llmgate")
    async with database.gateway() as test:
        boss = await test.create("boss", role="admin")
        made = await test.ok("POST", "/admin/keys", boss["key"], json={"name": "o'neil; --"})
        rotated = await test.ok("POST", f"/admin/keys/{made['id']}/rotate")
        mistake = await test.ask("DELETE", f"/admin/keys/{rotated['key']}")
        await test.ok("DELETE", f"/admin/keys/{made['id']}")
        log = await test.ok("GET", "/admin/key_changes", params={"key_id": made["id"]})
        listing = await test.ok("GET", "/admin/keys?all=true")
        status = await test.ok("GET", "/admin/status")
    assert [(one["action"], one["actor"], one["actor_key_id"]) for one in log["data"]] == [
        ("revoke", "ops", None),
        ("rotate", "ops", None),
        ("create", "boss", boss["id"]),
    ]
    assert f"Key change 2: create {made['id']} of \"o'neil; --\" by 'boss'" in caplog.text
    assert mistake.status_code == 404
    shown = str([log, listing, status, mistake.text, caplog.text])
    stored = str([database.sql(f"SELECT * FROM keys_{table}") for table in ("keys", "changes")])
    assert not any(one["key"][-43:] in shown + stored for one in (boss, made, rotated))
    assert not any(hashed in shown for (hashed,) in database.sql("SELECT hash FROM keys_keys"))


async def test_listings_filter_and_page_and_all_of_a_callers_keys_can_be_revoked(database):
    async def ids(query):
        page = await test.ok("GET", f"/admin/keys?{query}")
        return [one["id"] for one in page["data"]], page["has_more"]

    async with database.gateway() as test:
        a, b, c = [(await test.create(name, team=team))["id"] for name, team in ("ax", "ay", "bx")]
        assert await ids("team=x") == ([c, a], False)
        assert await ids("limit=2") == ([c, b], True)
        assert await ids(f"limit=2&after={b}") == ([a], False)
        for query in ("", "?team=x", "?name=a&team=x", "?name=a&name=b"):
            assert await test.refusal("DELETE", f"/admin/keys{query}") == (400, "invalid_request")
        assert await test.refusal("DELETE", "/admin/keys?name=typo") == (404, "key_not_found")
        assert len((await test.ok("DELETE", "/admin/keys?name=a"))["data"]) == 2
        assert [await ids("name=a"), await ids("name=a&all=true")] == [([], False), ([b, a], False)]
        assert [caller.name for caller in await test.gateway.callers() if caller.key_id] == ["b"]
        changes = await test.ok("GET", "/admin/key_changes?after=4&limit=2")
        assert ([one["number"] for one in changes["data"]], changes["has_more"]) == ([3, 2], True)
        for query in ("limit=0", "limit=x", "all=1", "nmae=a", "name=%00"):
            assert await test.refusal("GET", f"/admin/keys?{query}") == (400, "invalid_request")


async def test_only_admins_use_the_admin_routes(sqlite):
    async with sqlite.gateway() as test:
        user, viewer = await test.create(), await test.create("grafana", role="viewer")
        one = f"/admin/keys/{user['id']}"
        routes = [(method, path) for method in ("GET", "DELETE") for path in ("/admin/keys", one)]
        routes += [("POST", path) for path in ("/admin/keys", f"{one}/rotate", f"{one}/expire")]
        for method, path in [*routes, ("GET", "/admin/key_changes")]:
            statuses = [(await test.ask(method, path, key)).status_code for key in (user["key"], viewer["key"], "x")]
            assert statuses == [403, 403, 401]
        assert (await test.ok("GET", "/admin/status", viewer["key"])) and await test.status_of(viewer["key"]) == 403


async def test_a_key_follows_its_teams_models(sqlite):
    async with sqlite.gateway(teams={"ml": {"models": ["other"]}}) as test:
        made = await test.create(team="ml")
        assert made["models"] is None and await test.status_of(made["key"]) in (403, 404)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"team": "ml"}', "name"),
        ('{"name": ""}', "name"),
        ('{"name": "a\\nb"}', "name must be printable"),
        ('{"name": "a", "tags": {"a": "\\u0000"}}', "tags must be printable"),
        ('{"name": "a", "admin": true}', "unknown field `admin`"),
        ('{"name": "a", "role": "root"}', "role"),
        ('{"name": "a", "models": "sim"}', "models"),
        ('{"name": "a", "weight": 0}', "weight"),
        ('{"name": "a", "limits": {"rpm": 1}}', "calls_per_minute"),
        ('{"name": "a", "monthly_budget": "NaN"}', "monthly_budget"),
        ('{"name": "a", "monthly_budget": "1e999999"}', "monthly_budget"),
        ('{"name": "a", "monthly_budget": 5}', "List `ledger`"),
        ('{"name": "a", "expires_in": "soon"}', "expires_in"),
        ('{"name": "a", "expires_in": 1e300}', "expires_in"),
        ('{"name": "a", "expires_at": "2001-01-01T00:00:00Z"}', "expired already"),
        ('{"name": "a", "expires_at": "2100-01-01T00:00:00"}', "timezone"),
        ('{"name": "a", "expires_at": null, "expires_in": 5}', "not both"),
        (f'{{"name": "a", "label": "{SHAPED_LIKE_A_KEY}"}}', "must not hold a key"),
        (f'{{"name": "a", "role": "{SHAPED_LIKE_A_KEY}"}}', "has a key"),
    ],
)
async def test_bad_input_is_a_400_that_names_the_cause(sqlite, body, cause):
    async with sqlite.gateway() as test:
        reply = await test.ask("POST", "/admin/keys", content=body)
    assert reply.status_code == 400 and SHAPED_LIKE_A_KEY not in reply.text
    assert cause in reply.json()["error"]["message"]
    assert sqlite.sql("SELECT * FROM keys_keys") == []
