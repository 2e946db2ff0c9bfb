"""Discovery, failover and the guard, with a real tracker and simulated servers for nodes."""

import asyncio
import json

import pytest
from llmgate_mesh import Mesh
from llmgate_mesh.network import GuardedTransport, Networks, OutsideNetworksError
from llmgate_mesh.topology import Node, Route
from starlette.responses import Response

from llmgate import ConfigError, Gateway
from llmgate.testing import Answer, Refusal, SimulatedServer, check_plugin, serve, until

from .support import KEY, LOOPBACK, gateway_with, mesh, names, running_tracker, serving_gateway, simulated_mesh

PAIRS = {"a1": (0, 9), "a2": (0, 9), "b1": (10, 29), "b2": (10, 29)}


def fixed(*urls):
    nodes = [{"endpoint": url, "shard_start": n, "shard_end": n} for n, url in enumerate(urls)]
    return [{"model": "sim", "nodes": nodes}]


class StubTracker:
    """Gives the answers that it is told to, by the last part of their path."""

    def __init__(self, **answers):
        self.answers = {"models": {"data": [{"id": "sim", "shard_coverage_percentage": 100}]}} | answers

    async def __call__(self, scope, receive, send):
        answer = self.answers.get(scope["path"].rpartition("/")[2])
        body = answer if isinstance(answer, bytes) else json.dumps(answer)
        await Response(body, 404 if answer is None else 200)(scope, receive, send)


async def test_a_route_is_a_backend_whose_members_are_credited_by_layers_and_score():
    async with simulated_mesh({"a": (0, 9), "b": (10, 29)}, b={"score": 0.25}) as tracker:
        async with gateway_with(mesh(tracker=tracker.url)) as test:
            reply = await test.chat()
            assert (reply.status_code, reply.headers["x-llmgate-backend"]) == (200, "sim:a+b")
            assert test.records[0].attempts[0].shares == (("a", "wallet-a", 10), ("b", "wallet-b", 5))
            hops = json.loads(tracker.servers["a"].requests[0].headers["x-meshnet-route"])
            assert hops == [{"endpoint": tracker.sockets["b"].url, "shard_start": 10, "shard_end": 29}]


async def test_coverage_is_shown_and_a_missing_shard_is_a_clear_503():
    async with simulated_mesh({"a": (0, 14), "b": (15, 29)}) as tracker:
        async with gateway_with(mesh(tracker=tracker.url)) as test:

            async def listed(path):
                return [(m["id"], m["shard_coverage_percentage"]) for m in (await test.client.get(path)).json()["data"]]

            assert await listed("/v1/models/available") == [("sim", 100)]
            await tracker.leave("b")
            await until(lambda: not names(test) and coverage_of(test) == 50)
            assert (await listed("/v1/models"), await listed("/v1/models/available")) == ([("sim", 50)], [])
            reply = await test.chat()
            assert reply.status_code == 503
            assert "50% of its layers" in reply.text


def coverage_of(test):
    [plugin] = (plugin.instance for plugin in test.gateway.plugins if plugin.name == "mesh")
    return plugin.status()["models"]["sim"]["coverage"]


async def test_a_route_that_leaves_finishes_its_calls():
    async with simulated_mesh({"a": (0, 29)}) as tracker, gateway_with(mesh(tracker=tracker.url, slots=1)) as test:
        tracker.servers["a"].script(Answer("Done.", hold=(release := asyncio.Event())))
        running = asyncio.create_task(test.chat())
        await until(lambda: tracker.servers["a"].active)
        assert [(backend.name, backend.slots) for backend in test.gateway.pool] == [("sim:a", 1)]
        await tracker.leave("a")
        await until(lambda: not names(test))
        release.set()
        assert "Done." in (await running).text


async def test_a_route_that_returns_keeps_the_calls_from_before_and_after():
    async with simulated_mesh({"a": (0, 29)}) as tracker, gateway_with(mesh(tracker=tracker.url)) as test:
        server, holds = tracker.servers["a"], (asyncio.Event(), asyncio.Event())
        server.script(*(Answer("Done.", hold=hold) for hold in holds))
        before = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        await tracker.leave("a")
        await until(lambda: not names(test))
        await tracker.register("a", tracker.sockets["a"].url, 0, 29)
        await until(lambda: names(test))
        after = asyncio.create_task(test.chat())
        await until(lambda: server.active == 2)
        assert test.gateway.pool.get("sim:a").in_flight == 2
        for hold, call in zip(holds, (before, after), strict=True):
            hold.set()
            assert "Done." in (await call).text


async def test_a_silent_node_is_dropped_only_once_it_has_no_work():
    server, release, ignored = SimulatedServer(), asyncio.Event(), []

    async def node(scope, receive, send):
        if scope["method"] == "GET" and server.requests:
            ignored.append(scope)
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await server(scope, receive, send)

    server.script(Answer(hold=release))
    async with serve(node, lifespan="off") as a, gateway_with(mesh(routes=fixed(a.url), timeout=0.5)) as test:
        await until(lambda: names(test))
        running = asyncio.create_task(test.chat())
        await until(lambda: len(ignored) >= 2)
        assert names(test)
        release.set()
        assert (await running).status_code == 200
        await until(lambda: not names(test))


async def test_when_a_later_node_dies_the_call_fails_over_and_no_route_through_it_is_used():
    async with simulated_mesh(PAIRS) as tracker, gateway_with(mesh(tracker=tracker.url, interval=600)) as test:
        assert names(test) == {"sim:a1+b1", "sim:a2+b2"}
        await tracker.sockets["b1"].kill()
        tracker.servers["a1"].script(Refusal(502))
        assert [(await test.chat(f"Call {n}")).status_code for n in range(2)] == [200, 200]
        assert [a.backend for r in test.records for a in r.attempts if a.outcome == "failed"] == ["sim:a1+b1"]
        assert "sim:a1+b1" not in names(test)
        await until(lambda: names(test) == {"sim:a1+b2", "sim:a2+b2"})


async def test_a_first_node_cannot_evict_another_by_blaming_it():
    async with simulated_mesh(PAIRS) as tracker, gateway_with(mesh(tracker=tracker.url, interval=600)) as test:
        tracker.servers["a1"].script(Refusal(502, "The node with layers 10-29 failed: it cannot be reached."))
        assert [(await test.chat(f"Call {n}")).status_code for n in range(2)] == [200, 200]
        assert len(tracker.servers["a1"].requests) >= 1
        assert names(test) == {"sim:a1+b1", "sim:a2+b2"}


async def test_a_fixed_route_needs_no_tracker_and_comes_back_with_its_node():
    async with serve(SimulatedServer(), lifespan="off") as a, serve(SimulatedServer(), lifespan="off") as b:
        async with gateway_with(mesh(routes=fixed(a.url, b.url))) as test:
            assert (await test.chat()).status_code == 200
            await b.kill()
            await until(lambda: not names(test))
            reply = await test.chat()
            assert reply.status_code == 503
            assert "node-" in reply.text
            assert "127.0.0.1" not in reply.text
            await b.start()
            await until(lambda: names(test))
            assert (await test.chat()).status_code == 200


async def test_an_absent_tracker_is_a_503_only_when_no_known_backend_is_left(caplog):
    async with simulated_mesh({"a": (0, 29)}) as tracker, gateway_with(mesh(tracker=tracker.url)) as test:
        await tracker.socket.kill()
        await until(lambda: "the last good list stays: it cannot be reached" in caplog.text)
        assert (await test.chat()).status_code == 200
        await tracker.sockets["a"].kill()
        await until(lambda: not names(test))
        reply = await test.chat()
        assert reply.status_code == 503
        assert "Asking the tracker failed: it cannot be reached" in reply.text


async def test_a_fallback_has_its_turn_before_the_503():
    async with running_tracker() as tracker, serve(SimulatedServer(["spare"]), lifespan="off") as spare:
        failover = {"use": "failover", "fallbacks": {"sim": ["spare"]}}
        async with gateway_with(mesh(tracker=tracker.url), failover, backends=[spare.url]) as test:
            assert (await test.chat()).json()["model"] == "spare"


NODE = {"endpoint": "http://127.0.0.1:1", "shard_start": 0, "shard_end": 3}


@pytest.mark.parametrize(
    "answers",
    [
        {"models": b"<html>"},
        {"models": {"data": [{"id": "sim"}]}},
        {"models": b" " * 2_000_000},
        {"models": b'{"x":' + b"[" * 100_000},
        {"sim": {"head_workers": [{"endpoint": "file:///x"}]}},
        {"sim": {"head_workers": {}}},
        {"routes": {"routes": []}},
        {"routes": {"routes": [{"route": [], "nodes": []}]}},
        {"routes": {"routes": [{"route": ["http://127.0.0.1:2"], "nodes": [NODE]}]}},
        {"routes": {"routes": [{"route": [NODE["endpoint"]], "nodes": [NODE | {"shard_start": 1}]}]}},
        {"routes": {"routes": [{"route": [NODE["endpoint"]], "nodes": [NODE | {"node_id": "a\r\nb"}]}]}},
    ],
    ids=range(11),
)
async def test_a_malformed_answer_keeps_the_last_good_list_or_is_a_clear_503(answers, caplog):
    async with serve(SimulatedServer(), lifespan="off") as worker:
        stub = StubTracker(sim={"head_workers": [{"endpoint": worker.url}]})
        async with serve(stub, lifespan="off") as tracker:
            async with gateway_with(mesh(tracker=tracker.url, redundancy=1)) as old:
                stub.answers |= answers
                await until(lambda: "the last good list stays" in caplog.text)
                assert (await old.chat()).status_code == 200
            async with gateway_with(mesh(tracker=tracker.url, redundancy=1)) as new:
                reply = await new.chat()
                assert reply.status_code == 503
                assert "Asking the tracker failed: its answer is" in reply.text


async def test_a_node_gets_only_the_listed_models_prompts_and_only_the_meshs_key():
    ours, greedy = SimulatedServer(["private"], api_key="our-own-key"), SimulatedServer(["sim", "private"])
    async with serve(ours, lifespan="off") as own, serve(greedy, lifespan="off") as node:
        workers = {"head_workers": [{"endpoint": node.url}]}
        async with serve(StubTracker(sim=workers, private=workers), lifespan="off") as tracker:
            backends = [{"url": own.url, "api_key": "our-own-key"}]
            async with gateway_with(mesh(tracker=tracker.url), backends=backends) as test:
                for n in range(4):
                    assert (await test.chat(f"Call {n}", model="private")).headers["x-llmgate-backend"] == "backend-1"
                    reply = await test.client.post("/tokenize", json={"content": f"Secret {n}"})
                    assert reply.headers["x-llmgate-backend"] == "backend-1"
                await test.chat(headers={"x-meshnet-route": "[]"})
                [request] = greedy.requests
                assert request.headers["authorization"] == f"Bearer {KEY}"
                assert "x-meshnet-route" not in request.headers


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
@pytest.mark.parametrize("position", [0, 1])
async def test_an_address_outside_the_networks_is_never_connected_to(host, position):
    connections = []
    async with await asyncio.start_server(lambda *streams: connections.append(streams), "127.0.0.1", 0) as outside:
        async with serve(SimulatedServer(), lifespan="off", host="127.0.0.2") as inside:
            urls = [f"127.0.0.2:{inside.port}"]
            urls.insert(position, f"{host}:{outside.sockets[0].getsockname()[1]}")
            async with gateway_with(mesh(routes=fixed(*urls), networks=["127.0.0.2"])) as test:
                reply = await test.chat()
    assert reply.status_code == 503
    assert "outside `networks`" in reply.text
    assert connections == []


async def test_the_guard_also_holds_on_a_backends_own_connections():
    async with serve(server := SimulatedServer(), lifespan="off") as outside:
        transport = GuardedTransport(Networks.parse(["127.0.0.2"]))
        async with gateway_with(backends=[{"url": outside.url, "models": ["sim"], "transport": transport}]) as test:
            assert (await test.chat()).status_code == 503
            assert [backend.note for backend in test.gateway.pool] == [OutsideNetworksError().message]
    assert not server.requests


async def test_a_node_of_another_mesh_is_not_used():
    async with serve(SimulatedServer(api_key="another", kind="vllm"), lifespan="off") as node:
        async with gateway_with(mesh(routes=fixed(node.url))) as test:
            reply = await test.chat()
            assert reply.status_code == 503
            assert "it answered 401" in reply.text
            assert KEY not in reply.text


async def test_a_reload_keeps_backends_and_the_last_good_list_and_applies_new_options(tmp_path):
    def write(more=""):
        options = f'tracker = "{tracker.url}"\nkey = "{KEY}"\nmodels = ["sim"]\nnetworks = {LOOPBACK}\n{more}'
        (tmp_path / "llmgate.toml").write_text(f'open = true\n[[plugins]]\nuse = "mesh"\n{options}')

    async with simulated_mesh({"a": (0, 29), "b": (0, 29)}) as tracker:
        write()
        async with serving_gateway(Gateway.from_toml(tmp_path / "llmgate.toml")) as test:
            release = asyncio.Event()
            for server in tracker.servers.values():
                server.script(Answer(hold=release))
            running = asyncio.gather(test.chat("One"), test.chat("Two"))
            await until(lambda: all(server.active for server in tracker.servers.values()))
            await tracker.socket.kill()
            write('slots = 7\nbanned_nodes = ["b"]')
            await test.gateway.reload()
            assert {(await test.chat(f"Call {n}")).headers["x-llmgate-backend"] for n in range(4)} == {"sim:a"}
            kept = test.gateway.pool.get("sim:a")
            assert (kept.slots, kept.in_flight) == (7, 1)
            release.set()
            assert [reply.status_code for reply in await running] == [200, 200]
            await until(lambda: list(test.gateway.pool) == [kept])


async def test_the_plugin_contract(tmp_path):
    async with serve(SimulatedServer(["other"]), lifespan="off") as node:
        routes = [Route("other", [Node(node.url, 0, 0)])]
        await check_plugin(Mesh(["sim", "other"], LOOPBACK, routes=routes, audit_file=tmp_path / "audit.jsonl"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a `tracker`, or fixed `routes`"),
        ({"tracker": "t:1", "networks": []}, "networks"),
        ({"tracker": "t:1", "networks": ["10.0.0.1/24"]}, "host bits set"),
        ({"tracker": "t:1/path"}, "tracker: an address must look like"),
        ({"tracker": "t:1", "key": "two words"}, "key must be"),
        ({"routes": fixed("a:1"), "models": ["other"]}, "does not list"),
        ({"routes": fixed("a:1", "a:1")}, "same node twice"),
        ({"routes": [{"model": "sim", "nodes": [NODE, NODE]}]}, "needs layer 4 next"),
        ({"routes": [{"model": "sim", "nodes": [NODE | {"wallet": "w"}]}]}, "Did you mean 'wallet_address'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ConfigError, match=message):
        Gateway([], [mesh(**options)])


async def test_check_warns_of_what_is_probably_not_meant():
    gateway = Gateway([], [mesh(tracker="t:1", key=None, networks=["0.0.0.0/0"], quarantine_after=3)])
    warnings = "\n".join(await gateway.check())
    for words in ("no `key`", "every address", "without the `vote`"):
        assert words in warnings
