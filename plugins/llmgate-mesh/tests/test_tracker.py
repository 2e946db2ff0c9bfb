import asyncio
import re
from pathlib import Path

import pytest
from llmgate_mesh import server
from llmgate_mesh.node.membership import Membership
from llmgate_mesh.tracker.app import Tracker
from llmgate_mesh.tracker.config import TrackerConfig

from llmgate import ConfigError, fan_out
from llmgate.testing import loopback_client, serve, until

from .support import KEY, bearer, running_tracker

# The tracker never connects to a node, so these need not listen.
A, B, C = (f"http://127.0.0.1:{port}" for port in (1001, 1002, 1003))
FILE = 'key = "k"\nmodels = { sim = 30 }\n[[nodes]]\nid = "a"\ntoken = "secret-a"\n'


async def coverage(tracker):
    return {m["id"]: m["shard_coverage_percentage"] for m in (await tracker.client.get("/v1/models")).json()["data"]}


async def test_the_four_answers():
    async with running_tracker("a", "b", "c", b={"score": 0.5}) as tracker:
        await tracker.register("a", A, 0, 19)
        assert await coverage(tracker) == {"sim": 66.7, "org/other": 0}
        missing = await tracker.client.get("/v1/route?model=sim")
        assert missing.status_code == 404
        assert "66.7%" in missing.text

        await tracker.register("b", B, 20, 29, wallet_address="mine", score=99, node_id="a")
        await tracker.register("c", C, 0, 3, "org/other")
        route = (await tracker.client.get("/v1/route?model=sim")).json()
        assert route["route"] == [A, B]
        second = {"endpoint": B, "shard_start": 20, "shard_end": 29, "wallet_address": "wallet-b", "score": 0.5}
        assert route["nodes"][1] == second | {"node_id": "b"}
        assert (await tracker.client.get("/v1/routes?model=sim&redundancy=3")).json() == {"routes": [route] * 3}
        assert (await tracker.client.get("/v1/routes?model=sim&avoid=b")).status_code == 404
        assert (await tracker.client.get("/v1/head-workers/sim")).json() == {"head_workers": []}
        workers = (await tracker.client.get("/v1/head-workers/org/other")).json()["head_workers"]
        assert [worker["endpoint"] for worker in workers] == [C]


async def test_a_node_stays_while_it_keeps_alive_and_goes_when_it_stops_or_leaves():
    async with running_tracker("a", "b") as tracker:
        await tracker.register("a", A, 0, 14)
        await tracker.register("b", B, 15, 29)
        tracker.clock.now += 29
        assert (await tracker.register("a", A, 0, 14)).json() == {"node_id": "a", "expires_in": 30}
        assert (await coverage(tracker))["sim"] == 100
        tracker.clock.now += 2
        assert (await coverage(tracker))["sim"] == 50
        await tracker.leave("a")
        assert (await coverage(tracker))["sim"] == 0


async def test_a_token_is_one_node_and_cannot_take_anothers_place():
    members = {"b": {"models": ["org/other"]}, "c": {"endpoint": C}, "d": {"score": 0}}
    async with running_tracker("a", "b", "c", "d", **members) as tracker:
        await tracker.register("a", A, 0, 29)
        await tracker.register("a", B, 0, 14)
        await tracker.register("d", A, 15, 29)
        assert (await coverage(tracker))["sim"] == 50
        for status, *registration in (
            (401, "nobody", A, 0, 29),
            (409, "d", B + "/v1/", 0, 29),
            (409, "d", C, 0, 29),
            (403, "c", A, 0, 29),
            (403, "b", A, 0, 29),
            (404, "a", A, 0, 29, "unlisted"),
            (400, "a", A, 0, 30),
            (400, "a", A, 9, 0),
            (400, "a", A + "/admin", 0, 29),
            (400, "a", "http://user:password@127.0.0.1:1", 0, 29),
            (400, "a", "ftp://127.0.0.1:1", 0, 29),
            (413, "a", "x" * 20_000, 0, 29),
        ):
            assert (await tracker.register(*registration)).status_code == status, registration
        assert (await tracker.client.post("/v1/nodes", json={})).status_code == 401


@pytest.mark.parametrize(
    ("encoding", "status", "message"),
    [("utf-8", 200, "expires_in"), ("utf-8-sig", 200, "expires_in"), ("cp1252", 400, "must be encoded as UTF-8")],
)
async def test_a_registration_must_be_utf_8(encoding, status, message):
    body = f'{{"endpoint": "{A}", "model": "sim", "shard_start": 0, "shard_end": 29, "note": "é"}}'
    async with running_tracker("a") as tracker:
        reply = await tracker.client.post("/v1/nodes", content=body.encode(encoding), headers=bearer("token-a"))
    assert reply.status_code == status
    assert message in reply.text


async def test_questions_need_the_key_and_make_sense():
    async with running_tracker("a") as tracker:
        for path in ("/v1/models", "/v1/head-workers/sim", "/v1/route?model=sim", "/v1/routes?model=sim"):
            assert (await tracker.client.get(path, headers=bearer("token-a"))).status_code == 401
        for query in ("", "model=sim&redundancy=0", "model=sim&redundancy=65", "model=sim&redundancy=two"):
            assert (await tracker.client.get(f"/v1/routes?{query}")).status_code == 400


async def test_a_tracker_that_has_just_started_does_not_say_that_there_are_no_routes():
    async with running_tracker("a") as old, serve(Tracker(old.config, old.clock).app) as new:
        async with loopback_client(new.url, headers=bearer(KEY)) as client:
            assert (await client.get("/v1/routes?model=sim")).status_code == 503
            old.clock.now += 15
            assert (await client.get("/v1/routes?model=sim")).status_code == 404


async def test_a_member_waits_for_the_tracker_keeps_alive_and_leaves(caplog):
    async def covered():
        async with asyncio.timeout(10):
            while (await coverage(tracker))["sim"] != 100:
                await asyncio.sleep(0.01)

    async with running_tracker("a") as tracker:
        tracker.config.expiry = 0.1
        await tracker.socket.kill()
        async with fan_out() as tasks:
            tasks.start_soon(Membership(tracker.url, "token-a", A, "sim", range(30)).keep_alive)
            await until(lambda: "Registering failed: it cannot be reached" in caplog.text)
            await tracker.socket.start()
            await covered()
            tracker.clock.now += 1
            await covered()
        assert (await coverage(tracker))["sim"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_in_the_docs_loads_however_it_was_saved(encoding, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/mesh.md").read_text()
    [text] = re.findall(r"(?ms)^```ini.*?\n(.*?)^```", page)
    for name in re.findall(r"\$\{(\w+)", text):
        monkeypatch.setenv(name, name.lower())
    (tmp_path / "tracker.toml").write_text(text, encoding, newline="\r\n")
    config = TrackerConfig.read(tmp_path / "tracker.toml")
    assert (config.key, config.models, config.nodes[0].token) == ("llmgate_mesh_key", {"smol": 30}, "a_token")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "scor = 1", "unknown field `scor`"),
        (FILE + "score = -1", r"nodes\[0\].score"),
        (FILE + 'models = ["x"]', "does not list"),
        (FILE + '[[nodes]]\nid = "a"\ntoken = "u"', "two nodes"),
        (FILE + '[[nodes]]\nid = "b"\ntoken = "secret-a"', "another node's token"),
        (FILE.replace('"k"', '"${NOT_SET_ANYWHERE}"'), "NOT_SET_ANYWHERE is not set"),
        (FILE.replace('"k"', '""'), "key must be"),
        ("version = 2\n" + FILE, "version"),
        (FILE + "[", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named_without_any_token(text, message, tmp_path):
    (tmp_path / "tracker.toml").write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        TrackerConfig.read(tmp_path / "tracker.toml")
    assert "secret-a" not in str(raised.value)


def test_a_port_that_was_taken_while_loading_is_a_clear_error():
    first, _ = server.bind("127.0.0.1", 0)
    second, _ = server.bind(*first.getsockname())
    with first, second:
        first.listen()
        with pytest.raises(ConfigError, match="Choose another --host or --port"):
            server.run(server.application([]), second, "")
