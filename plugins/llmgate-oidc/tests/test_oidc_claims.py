from decimal import Decimal

from llmgate import Gateway

RULES = [
    {"when": {"groups": ["ops", "sre-*"], "staff": True}, "role": "admin"},
    {"when": {"realm_access.roles": "ml"}, "team": "ml", "models": ["sim"], "limits": {"calls_per_minute": 1}},
    {"when": {"https://example.com/app.level": "3", "scope": "llm"}, "team": "web", "tags": {"region": "eu"}},
    {"when": {"groups": "monitors"}, "role": "viewer"},
    {"team": "guests", "monthly_budget": 5},
]


async def test_each_field_comes_from_the_first_rule_that_fits_and_sets_it(provider, gateway):
    async with gateway(provider.plugin(rules=RULES), "ledger") as test:
        for claims in ({}, {"groups": "ops"}, {"groups": ["devops"], "staff": True}, {"admin": True, "role": "admin"}):
            guest = await test.caller(provider.token("guest", **claims))
            assert (guest.team, guest.admin, guest.monthly_budget) == ("guests", False, Decimal(5))
        token = provider.token(groups=["x", {}, "sre-eu"], staff=True, realm_access={"roles": ["ml"]})
        ann = await test.caller(token)
        assert (ann.team, ann.admin, ann.models, ann.limits) == ("ml", True, ["sim"], {"calls_per_minute": 1})
        bob = await test.caller(provider.token("bob", scope="openid llm", **{"https://example.com/app": {"level": 3}}))
        assert (bob.team, bob.tags) == ("web", {"region": "eu"})
        assert "A viewer" in (await test.refusal(provider.token("eve", groups="monitors")))[1]


async def test_a_missing_team_or_models_claim_grants_nothing(provider, gateway):
    rules = [{"when": {"teams": "first"}, "team": "first"}]
    async with gateway(provider.plugin(team_claim="teams", models_claim="llm.models", rules=rules)) as test:
        allowed = {"models": ["si*"]}
        for teams, team in (("ml", "ml"), (["ml"], "ml"), (["ml", "first"], "first")):
            assert await test.status_of(provider.token(teams=teams, llm=allowed)) == 200
            assert (test.last.team, test.last.models) == (team, ["si*"])
        for teams in (None, "", ["a", "b"], {"a": 1}):
            status, message = await test.refusal(provider.token(teams=teams, llm=allowed))
            assert status == 403 and "'teams'" in message
        assert await test.status_of(provider.token(teams="ml")) in (403, 404)


async def test_an_email_is_a_name_only_if_it_is_verified_and_is_an_address(provider, gateway):
    async with gateway(provider.plugin(name_claim="email")) as test:
        for verified in (True, "true"):
            assert (await test.caller(provider.token(email_verified=verified))).name == "ann@example.com"
        refused = [{"email_verified": value} for value in (False, "false", None)]
        for claims in refused + [{"email": value} for value in ("web", None, "a@b\nc", "a@" + "b" * 300)]:
            assert await test.status_of(provider.token(**claims)) == 403
    async with gateway(provider.plugin(name_claim="email", trust_email=True)) as test:
        assert (await test.caller(provider.token(email_verified=None))).name == "ann@example.com"


async def test_an_unverified_email_fits_no_rule(provider, gateway):
    async with gateway(provider.plugin(rules=[{"when": {"email": "ann@example.com"}, "role": "admin"}])) as test:
        assert [(await test.caller(provider.token(email_verified=v))).admin for v in (True, False)] == [True, False]


async def test_require_keeps_others_out(provider, gateway):
    async with gateway(provider.plugin(require={"email": "*@example.com", "groups": ["a", "b"]})) as test:
        assert await test.status_of(provider.token(groups=["b"])) == 200
        for claims in ({}, {"groups": ["c"]}, {"groups": "a", "email": "ann@example.com.test"}):
            assert await test.status_of(provider.token(**claims)) == 403


async def test_a_name_cannot_be_an_api_keys_unless_the_operator_removes_the_prefix(provider, gateway):
    async with gateway(provider.plugin(name_claim="preferred_username")) as test:
        assert (await test.caller(provider.token(preferred_username="web"))).name == f"{provider.issuer}#web"
        assert not [warning for warning in await test.test.gateway.check() if warning.startswith("oidc")]
    warnings = "".join(await Gateway([], [provider.plugin(name_prefix="", rules=RULES)]).check())
    assert "the name of an API key" in warnings and "List `ledger`" in warnings


async def test_a_person_who_signs_in_can_issue_a_personal_key(provider, gateway):
    async with gateway(provider.plugin(name_claim="email", team_claim="team"), "keys") as test:
        reply = await test.test.client.post("/v1/keys", headers={"x-api-key": provider.token(team="ml")})
        caller = await test.caller(reply.json()["key"])
        assert (caller.name, caller.team, caller.signed_in) == ("ann@example.com", "ml", False)
