import asyncio
import contextlib

import pytest

from llmgate import Gateway, State, hookimpl
from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, rig, serve, until
from tests.support import queue_reaches

KEYS = {"use": "auth", "keys": [{"name": "ops", "key": "ops", "admin": True}, {"name": "web", "key": "web"}]}
OPS = {"x-api-key": "ops"}
CHANGES = [
    ("POST", "/admin/backends"),
    ("POST", "/admin/backends/a/drain"),
    ("DELETE", "/admin/backends/a/drain"),
    ("DELETE", "/admin/backends/a"),
    ("POST", "/admin/reload"),
]
LOOKS = [("GET", "/admin/backends"), ("GET", "/admin/status"), ("GET", "/metrics")]


async def statuses(test, routes, headers=None):
    return {(await test.client.request(method, path, headers=headers)).status_code for method, path in routes}


async def test_only_admins_get_in_and_with_no_authenticator_nothing_changes():
    async with rig(plugins=[KEYS]) as test:
        assert await statuses(test, CHANGES + LOOKS) == {401}
        assert await statuses(test, CHANGES + LOOKS, {"x-api-key": "web"}) == {403}
        assert await statuses(test, LOOKS, OPS) == {200}
    async with rig() as test:
        assert (await statuses(test, CHANGES), await statuses(test, LOOKS)) == ({403}, {200})


async def test_adding_draining_and_removing_under_load_loses_nothing():
    first, second = (
        SimulatedServer(slots=2, decode_rate=500),
        SimulatedServer(slots=2, decode_rate=500, api_key="sk-secret"),
    )
    async with rig(first, plugins=[KEYS]) as test, serve(second, lifespan="off") as other:
        test.client.headers.update(OPS)
        results, stop = [], asyncio.Event()

        async def keep_calling():
            while not stop.is_set():
                results.append((await test.chat(stream=True)).content.endswith(b"[DONE]\n\n"))

        async def only(used, unused):
            await until(lambda: not unused.active)
            counts = len(used.requests), len(unused.requests)
            await until(lambda: len(used.requests) > counts[0] + 8)
            assert len(unused.requests) <= counts[1] + 2  # Those may have been on their way.

        load = asyncio.gather(*(keep_calling() for _ in range(8)))
        added = await test.client.post(
            "/admin/backends", json={"url": other.url, "name": "rack/2", "api_key": "sk-secret"}
        )
        assert (added.status_code, added.json()["slots"], added.json()["models"]) == (201, 2, ["sim"])
        assert (await test.client.post("/admin/backends/a/drain")).json()["state"] == "draining"
        await only(second, first)
        assert (
            "sk-secret"
            not in (await test.client.get("/admin/backends")).text + (await test.client.get("/admin/status")).text
        )
        assert (await test.client.delete("/admin/backends/a/drain")).json()["state"] == "ready"
        assert (await test.client.delete("/admin/backends/rack/2")).status_code == 200
        await only(first, second)
        stop.set()
        await load
        assert [backend["name"] for backend in (await test.client.get("/admin/backends")).json()["data"]] == ["a"]
    assert all(results)
    assert first.peak == 2
    assert second.peak == 2


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        ({"url": "127.0.0.1:1", "slot": 2}, 400, "Did you mean 'slots'"),
        ({"url": "127.0.0.1:1", "slots": 0}, 400, "slots"),
        ({"url": "127.0.0.1:1", "transport": "pigeon"}, 400, "transport"),
        ({"socket": "any.sock"}, 400, "only in the configuration"),
        ({"url": "127.0.0.1:1", "name": "x/drain"}, 400, "name"),
        ({}, 400, "url"),
        ([], 400, "JSON object"),
        ({"url": "127.0.0.1:1", "name": "a"}, 409, "same name"),
        ({"url": "x" * 2**21}, 413, "larger than"),
    ],
)
async def test_a_bad_backend_is_refused_with_the_cause(body, status, says):
    async with rig(plugins=[KEYS]) as test:
        reply = await test.client.post("/admin/backends", json=body, headers=OPS)
        assert reply.status_code == status
        assert says in reply.json()["error"]["message"]
        assert len(test.gateway.pool) == 1


async def test_a_server_cannot_come_back_while_it_still_holds_calls():
    server = SimulatedServer(answer=Answer(hold=(release := asyncio.Event())))
    async with rig(server, plugins=[KEYS]) as test:
        test.client.headers.update(OPS)
        held = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        await test.client.delete("/admin/backends/a")
        again = {"url": test.sockets[0].url, "name": "a"}
        assert (await test.client.post("/admin/backends", json=again)).status_code == 409
        release.set()
        assert (await held).status_code == 200
        assert (await test.client.post("/admin/backends", json=again)).status_code == 201
        assert (await test.client.delete("/admin/backends/b")).status_code == 404


async def test_a_reload_keeps_drains_and_additions_and_undoes_removals(tmp_path):
    path = tmp_path / "llmgate.toml"
    backends = 'backends = [{ name = "a", url = "127.0.0.1:1" }, { name = "b", url = "127.0.0.1:2" }]'
    path.write_text(backends)
    gateway = Gateway.from_toml(path, plugins=[KEYS, {"use": "health", "enabled": False}])
    async with serve(gateway) as front, loopback_client(front.url, headers=OPS) as client:
        await client.post("/admin/backends", json={"url": "127.0.0.1:3"})
        await client.post("/admin/backends/a/drain")
        await client.delete("/admin/backends/b")
        path.write_text("backend = 1")
        refused = await client.post("/admin/reload")
        assert refused.status_code == 400
        assert "Did you mean 'backends'" in refused.text
        assert len(gateway.pool) == 2
        path.write_text(backends.replace(":1", ":4"))
        assert (await client.post("/admin/reload")).status_code == 200
        assert {b.name: b.state for b in gateway.pool} == {
            "a": State.DRAINING,
            "b": State.READY,
            "127.0.0.1:3": State.READY,
        }


@contextlib.asynccontextmanager
async def filed(path, *backends):
    """Yields a client, and a function that lists other backends in the file and reloads."""
    path.write_text(f"backends = [{', '.join(backends)}]")
    gateway = Gateway.from_toml(path, plugins=[KEYS])

    async def relist(*backends):
        path.write_text(f"backends = [{', '.join(backends)}]")
        await gateway.reload()

    async with serve(gateway) as front, loopback_client(front.url, headers=OPS) as client:
        yield gateway, client, relist


async def test_a_drain_stays_with_its_server_when_a_reload_renames_backends(tmp_path):
    async with serve(SimulatedServer(), lifespan="off") as one, serve(SimulatedServer(), lifespan="off") as two:
        async with filed(tmp_path / "llmgate.toml", repr(one.url), repr(two.url)) as (gateway, client, relist):
            await client.post("/admin/backends/backend-1/drain")
            for listed in ((repr(two.url), repr(one.url)), (repr(two.url), f'{{ name = "z", url = "{one.url}" }}')):
                await relist(*listed)
                assert [b.address.port for b in gateway.pool if b.state is State.DRAINING] == [one.port]
            await client.delete("/admin/backends/z/drain")
            await until(lambda: all(backend.live for backend in gateway.pool))


async def test_a_server_that_changed_while_it_was_drained_is_looked_at_first():
    async with rig(SimulatedServer(slots=4), plugins=[KEYS]) as test:
        await test.client.post("/admin/backends/a/drain", headers=OPS)
        test.servers[0].slots = 1
        await test.client.delete("/admin/backends/a/drain", headers=OPS)
        await until(lambda: test.gateway.pool.get("a").live)
        assert test.gateway.pool.get("a").slots == 1


@pytest.mark.parametrize("way", ["added", "removed", "left the file"])
async def test_no_slot_is_counted_twice_when_a_reload_lists_a_server_that_holds_a_call(tmp_path, way):
    server = SimulatedServer(slots=1, answer=Answer(hold=(release := asyncio.Event())))
    async with serve(server, lifespan="off") as served:
        listed = [] if way == "added" else [repr(served.url)]
        async with filed(tmp_path / "llmgate.toml", *listed) as (gateway, client, relist):
            if way == "added":
                await client.post("/admin/backends", json={"url": served.url})
            calls = [asyncio.create_task(client.post("/v1/chat/completions", json=chat_body()))]
            await until(lambda: server.active)
            if way == "removed":
                await client.delete("/admin/backends/backend-1")
            elif way == "left the file":
                await relist()
            await relist(repr(served.url))
            calls.append(asyncio.create_task(client.post("/v1/chat/completions", json=chat_body())))
            await queue_reaches(gateway, 1)
            release.set()
            assert ([reply.status_code for reply in await asyncio.gather(*calls)], server.peak) == ([200, 200], 1)


async def test_a_vote_that_is_waiting_outlasts_a_drain():
    servers = [SimulatedServer(slots=1, answer=Answer(hold=(release := asyncio.Event()))), SimulatedServer(slots=1)]
    servers[1].answer = servers[0].answer
    async with rig(*servers, plugins=[KEYS, {"use": "vote", "require": "majority"}]) as test:
        test.client.headers.update(OPS)
        running = asyncio.gather(test.chat("one"), test.chat("two"))
        await until(lambda: all(server.active for server in servers))
        voting = asyncio.create_task(test.chat(redundancy=2))
        await queue_reaches(test.gateway, 2)
        await test.client.post("/admin/backends/a/drain")
        release.set()
        await running
        assert (await voting).headers["x-llmgate-vote"] == "2/2"


async def test_a_plugin_whose_report_raises_does_not_hide_the_others():
    class Faulty:
        @hookimpl
        def status(self):
            raise KeyError

        @hookimpl
        def check(self):
            raise KeyError

    async with rig(plugins=[Faulty()]) as test:
        assert await statuses(test, LOOKS) == {200}
        assert await test.gateway.check() == ["Faulty: its hook raised; the log has the cause."]
