"""Teams and roles."""

import asyncio
from collections import Counter

import pytest

from llmgate import Caller, ConfigError, Gateway, hookimpl
from llmgate.testing import SimulatedServer, chat_body, rig
from tests.builtin.batching import pool, server, virtual
from tests.builtin.test_scheduler import Bench
from tests.faults.mocks import error_of

KEYS = [
    {"name": "ann", "team": "ml", "models": ["a*", "c", "sim"]},
    {"name": "bob", "team": "ml"},
    {"name": "cy", "team": "web"},
    {"name": "bot-1"},
    {"name": "prom", "role": "viewer"},
    {"name": "ops", "role": "admin"},
]
AUTH = {"use": "auth", "keys": [key | {"key": key["name"]} for key in KEYS]}


def by(name):
    return {"x-api-key": name}


async def statuses(test, *names, **fields):
    return [(await test.chat(headers=by(name), **fields)).status_code for name in names]


class Login:
    def __init__(self, caller):
        self.caller = caller

    @hookimpl
    def authenticate(self, call):
        return self.caller


async def test_a_member_may_use_only_the_models_that_both_it_and_its_team_may():
    teams, fallback = {"ml": {"models": ["a1", "b"]}}, {"use": "failover", "fallbacks": {"b": ["c"]}}
    async with rig(SimulatedServer(["a1", "a2", "c"], kind="vllm"), plugins=[AUTH, fallback], teams=teams) as test:
        listed = {
            name: (await test.client.get("/v1/models", headers=by(name))).json()["data"] for name in ("ann", "cy")
        }
        assert {name: [m["id"] for m in data] for name, data in listed.items()} == {
            "ann": ["a1"],
            "cy": ["a1", "a2", "c"],
        }
        assert [await statuses(test, "ann", "bob", model=model) for model in ("a1", "a2", "c")] == [
            [200] * 2,
            *[[403] * 2] * 2,
        ]
        assert await statuses(test, "bob", model="b") == [404]
        assert (await test.client.post("/tokenize", json={}, headers=by("bob"))).status_code == 403
    assert test.records[0].team == "ml"


async def test_a_call_must_fit_the_limits_of_its_caller_and_of_its_team():
    callers = {"bot-*": {"calls_per_minute": 1}, "bob": {"unlimited": True}}
    limits = {"use": "limits", "calls_per_minute": 2, "callers": callers, "teams": {"*": {"calls_per_minute": 3}}}
    async with rig(plugins=[AUTH, limits]) as test:
        assert await statuses(test, "ann", "ann", "ann", "bob") == [200, 200, 429, 200]
        assert "The team 'ml' is at its limit of 3" in (await test.chat(headers=by("bob"))).text
        assert await statuses(test, "cy", "cy", "bot-1", "bot-1") == [200, 200, 200, 429]
        assert await test.gateway.check() == []


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        (None, 2),
        ({"calls_per_minute": 1}, 2),
        ({"callers": {"ann": {"calls_per_minute": 1}}}, 1),
        ({"callers": {"a*": {"calls_per_minute": 3}}}, 2),
    ],
)
async def test_an_authenticators_limit_replaces_the_default_and_never_loosens_the_callers_own(options, allowed):
    plugins = [
        Login(Caller("ann", limits={"calls_per_minute": 2})),
        *([{"use": "limits", **options}] if options else []),
    ]
    async with rig(plugins=plugins) as test:
        assert (await statuses(test, *"abcd")).count(200) == allowed


async def test_a_budget_that_nothing_enforces_is_refused():
    with pytest.raises(ConfigError, match="List `ledger`"):
        Gateway([], [{"use": "auth", "keys": [{"name": "a", "key": "a", "monthly_budget": 5}]}])
    async with rig(plugins=[Login(Caller("ann", monthly_budget=0.1))]) as test:
        assert error_of(await test.chat()) == (403, "no_ledger")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"role": "viewer", "admin": True}, "cannot be a viewer"),
        ({"role": "veiwer"}, "Did you mean 'viewer'"),
        ({"limits": {"calls": 1}}, "calls_per_minute"),
        ({"limits": {"calls_at_once": 0}}, "positive"),
        ({"monthly_budget": -1}, "0 or more"),
    ],
)
def test_a_mistake_in_a_key_is_named(fields, cause):
    with pytest.raises(ConfigError, match=rf"keys\[0\].*{cause}"):
        Gateway([], [{"use": "auth", "keys": [{"name": "a", "key": "a", **fields}]}])


async def test_a_viewer_reads_status_and_metrics_and_does_nothing_else():
    async with rig(plugins=[AUTH]) as test:
        for path in ("/metrics", "/admin/status", "/admin/backends"):
            replies = [await test.client.get(path, headers=by(name)) for name in ("prom", "ops", "ann")]
            assert [reply.status_code for reply in replies] == [200, 200, 403]
        changes = ["/admin/backends", "/admin/backends/a/drain", "/admin/reload", "/v1/chat/completions", "/tokenize"]
        for method, path in (*(("POST", path) for path in changes), ("DELETE", "/admin/backends/a")):
            assert error_of(await test.client.request(method, path, json=chat_body(), headers=by("prom"))) == (
                403,
                "read_only",
            )
        assert (test.gateway.pool.get("a").live, len(test.servers[0].requests)) == (True, 0)
        assert (await test.client.post("/admin/backends/a/drain", headers=by("ann"))).status_code == 403
        assert (await test.client.post("/admin/backends/a/drain", headers=by("ops"))).status_code == 200


@pytest.mark.parametrize(("scope", "salts"), [("caller", 4), ("team", 3)])
async def test_a_team_may_share_its_prompt_cache(scope, salts):
    async with rig(SimulatedServer(kind="vllm"), plugins=[AUTH, {"use": "affinity", "scope": scope}]) as test:
        await statuses(test, "ann", "bob", "cy", "bot-1")
    assert len({request.json["cache_salt"] for request in test.servers[0].requests}) == salts


def flood(bench, caller, team=None, count=60, **options):
    return [bench.submit(caller=caller, team=team, **options) for _ in range(count)]


def shares(waiters):
    return Counter(waiter.caller for waiter in waiters)


def test_slots_are_shared_between_teams_and_then_within_each():
    bench = Bench(a=1)
    bench.submit()
    flood(bench, "ann", "ml"), flood(bench, "cy", "web", team_weight=2), flood(bench, "alone")
    bench.serve(2)  # The first to come starts a turn ahead.
    assert shares(bench.serve(12)) == {"ann": 3, "cy": 6, "alone": 3}
    flood(bench, "bob", "ml", weight=2), flood(bench, "dee", "ml")
    assert shares(bench.serve(48)) == pytest.approx({"ann": 3, "bob": 6, "dee": 3, "cy": 24, "alone": 12}, abs=1)


def test_a_newcomer_does_not_wait_behind_its_own_teams_flood_or_another():
    bench = Bench(a=1)
    bench.submit()
    flood(bench, "ann", "ml"), flood(bench, "cy", "web")
    bench.serve(20)
    newcomers = {bench.submit(caller="bob", team="ml"), bench.submit(caller="eve", team="new")}
    assert newcomers <= set(bench.serve(5))


def test_a_slot_that_the_store_refuses_does_not_cost_a_team_its_turn():
    bench = Bench(a=1)
    bench.submit()
    flood(bench, "ann", "ml"), flood(bench, "cy", "web")
    served = []
    for _ in range(20):
        (waiter,) = bench.serve(1)
        if waiter.team == "ml":
            bench.scheduler.refuse(waiter, until_woken=False)
        served.append(bench.bound[-1])
    assert shares(served) == {"ann": 10, "cy": 10}


def test_a_full_queue_costs_the_team_that_has_the_most():
    bench = Bench({"queue_calls": 10}, a=1)
    bench.submit()
    team = [waiter for name in "pqr" for waiter in flood(bench, name, "ml", count=2)]
    alone = flood(bench, "alone", count=5)
    assert ([waiter.error for waiter in alone], sum(waiter.error is not None for waiter in team)) == ([None] * 5, 1)


@virtual
async def test_tokens_are_shared_between_teams_and_then_within_each():
    callers = [*(Caller(name, team="ml") for name in "pqr"), Caller("cy", team="web"), Caller("dee", team="ops")]
    async with pool(server(), teams={"ops": {"weight": 2}}) as test:
        await asyncio.gather(*(test.flood(60, topic=caller.name, caller=caller, max_tokens=1) for caller in callers))
    first = Counter(record.caller for record in test.records[10:106])
    assert [first[caller.name] for caller in callers] == pytest.approx([8, 8, 8, 24, 48], abs=2)
