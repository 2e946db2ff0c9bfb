import asyncio
import random
import time

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from llmgate import Backend, Gateway, GatewayMiddleware, Record, State
from llmgate.builtin.status.history import History
from llmgate.testing import Answer, Refusal, SimulatedServer, loopback_client, rig, serve, until
from tests.support import LLMGATE, off

BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def test_a_windows_percentiles_are_of_all_its_calls_to_within_a_hundredth():
    history, now, chance = History(), time.time(), random.Random(1)
    burst = [chance.lognormvariate(0, 1) for _ in range(5000)]
    for ago, seconds in [(1000, 500), *((200, seconds) for seconds in burst), (1, 0.158)]:
        history.add(Record("id", "/", now - ago, outcome="ok", first_event=seconds))
    found, exact = history.describe(now), sorted([*burst, 0.158])
    assert found["last_15_minutes"]["calls"] == 5001
    assert found["last_15_minutes"]["first_token_p50"] == pytest.approx(exact[2500], rel=0.0101)
    assert found["last_15_minutes"]["first_token_p95"] == pytest.approx(exact[4750], rel=0.0101)
    assert found["last_minute"]["first_token_p95"] == pytest.approx(0.158, rel=0.0101)


async def test_slots_are_counted_for_each_of_ollamas_models_under_any_of_its_names():
    held = Answer(hold=(release := asyncio.Event()))
    server = SimulatedServer(["one:latest", "two:latest"], kind="ollama", max_models=2, answer=held)
    async with rig((server, {"slots": 2, "max_models": 2})) as test:
        calls = asyncio.gather(*(test.chat(model=model) for model in ("one", "one:latest", "two")))
        (backend,) = test.gateway.pool
        await until(lambda: backend.in_flight == 3)
        assert [tuple(row.values()) for row in backend.describe()["slot_use"]] == [
            ("one:latest", 2, 2),
            ("two:latest", 1, 2),
        ]
        release.set()
        await calls
        await test.idle()
        assert not any(row["in_flight"] for row in backend.describe()["slot_use"])


def test_an_outage_lasts_until_the_backend_is_ready_and_only_the_latest_are_kept():
    pool = Gateway(["http://127.0.0.1:1"]).pool
    (backend,) = pool
    for state in (State.SILENT, State.DOWN, State.LOADING):
        pool.set_state(backend, state, f"it is {state}")
    assert [(o["state"], o["note"], o["ended"]) for o in backend.describe()["outages"]] == [
        ("down", "it is down", None)
    ]
    for state in (State.READY, State.DOWN) * 20:
        pool.set_state(backend, state)
    assert [outage["ended"] is None for outage in backend.describe()["outages"]] == [True] + [False] * 9


async def test_the_status_holds_no_error_text_and_an_account_holds_only_the_callers_own():
    keys = [
        {"name": "ann", "key": "ann", "team": "shop", "models": ["sim"]},
        {"name": "bob", "key": "bob"},
        {"name": "eye", "key": "eye", "role": "viewer"},
    ]
    server = SimulatedServer(["sim", "other"], answer=Refusal(500, "a secret of the prompt"))
    async with rig(server, plugins=[{"use": "auth", "keys": keys}, *off("failover")]) as test:
        assert "secret" in (await test.chat(headers={"x-api-key": "ann"})).text
        await test.chat(model="a secret name", headers={"x-api-key": "bob"})
        assert (await test.client.get("/v1/account")).status_code == 401
        status = await test.client.get("/admin/status", headers={"x-api-key": "eye"})
        ann, eye = [await test.client.get("/v1/account", headers={"x-api-key": key}) for key in ("ann", "eye")]
    assert (status.json()["last_minute"]["failed"], "secret" in status.text + ann.text + eye.text) == (2, False)
    assert (ann.json()["caller"], ann.json()["models"]) == ({"name": "ann", "team": "shop", "role": "user"}, ["sim"])
    assert ([call["status"] for call in ann.json()["calls"]], ann.headers["cache-control"]) == ([500], "no-store")
    assert (eye.json()["caller"]["role"], eye.json()["calls"], eye.json()["models"]) == ("viewer", [], [])


@pytest.mark.parametrize(
    ("host", "root", "page"),
    [
        (lambda gateway: gateway, "/", "/status"),
        (lambda gateway: Starlette(routes=[Mount("/a/llm", gateway)]), "/a/llm", "/a/llm/status"),
        (lambda gateway: GatewayMiddleware(PlainTextResponse("The host"), gateway, "/llm"), "/llm/", "/llm/status"),
        (lambda gateway: GatewayMiddleware(PlainTextResponse("The host"), gateway), "/", None),
    ],
)
async def test_the_root_leads_a_browser_to_the_page_and_answers_others_as_before(host, root, page):
    gateway = Gateway([Backend(app=SimulatedServer(kind="ollama"))], open=True)
    async with (
        gateway.lifespan(),
        serve(host(gateway), lifespan="off") as front,
        loopback_client(front.url, follow_redirects=True) as client,
    ):
        browsed = await client.get(root, headers=BROWSER)
        assert (browsed.url.path, "<title>llmgate" in browsed.text) == (page or root, page is not None)
        assert (await client.get(root)).text == ("Ollama is running" if page else "The host")


async def test_the_command_shows_each_models_slots_the_queue_by_model_and_an_outage():
    held = Answer(hold=(release := asyncio.Event()))
    async with rig((SimulatedServer(kind="ollama", answer=held), {"slots": 2}), plugins=off("calls")) as test:
        (backend,) = test.gateway.pool
        for state in (State.DOWN, State.READY):
            test.gateway.pool.set_state(backend, state)
        calls = asyncio.gather(*(test.chat() for _ in range(3)))
        await until(lambda: backend.in_flight == 2 and test.gateway.waiting)
        command = await asyncio.create_subprocess_exec(*LLMGATE, "status", test.url, stdout=asyncio.subprocess.PIPE)
        said = (await command.communicate())[0].decode()
        release.set()
        await calls
    for part in ("sim: 2 of 2 slots, full", "was down until", "sim  1 waiting (slot)", "calls plugin is disabled"):
        assert part in said
