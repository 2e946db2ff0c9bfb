import asyncio
import codecs
import json
import stat

import pytest

from llmgate import ConfigError, Gateway, cli
from llmgate.testing import Answer, until

from .support import ADMIN, bearer, gateway_with, mesh, names, simulated_mesh

PAIRS = {"a1": (0, 9), "a2": (0, 9), "b1": (10, 29), "b2": (10, 29)}
THREE = {"a": (0, 29), "b": (0, 29), "c": (0, 29)}
VOTE = {"use": "vote", "wait": "all"}


@pytest.mark.parametrize("ban", ["nodes/b1", "wallets/wallet-b1", "nodes/127.0.0.1:{port}"])
async def test_a_ban_takes_out_every_route_through_a_node_at_once_until_it_is_lifted(ban):
    async with simulated_mesh(PAIRS) as tracker:
        async with gateway_with(ADMIN, mesh(tracker=tracker.url, interval=600)) as test:
            path = "/admin/mesh/bans/" + ban.format(port=tracker.sockets["b1"].port)
            assert (await test.client.post(path, headers=bearer("wrong"))).status_code == 401
            assert (await test.client.post(path)).status_code == 200
            assert [name for name in names(test) if "b1" in name] == []
            await until(lambda: names(test) == {"sim:a1+b2", "sim:a2+b2"})
            await test.client.delete(path)
            await until(lambda: names(test) == {"sim:a1+b1", "sim:a2+b2"})


async def test_bans_in_the_file_hold_from_the_start_and_cannot_be_lifted_by_the_api():
    async with simulated_mesh(PAIRS) as tracker:
        bans = {"banned_nodes": [tracker.sockets["b1"].url + "/"], "banned_wallets": ["wallet-b2"]}
        async with gateway_with(ADMIN, mesh(tracker=tracker.url, **bans)) as test:
            assert (await test.client.delete("/admin/mesh/bans/wallets/wallet-b2")).status_code == 409
            reply = await test.chat()
            assert reply.status_code == 503
            assert "it is banned" in reply.text
            assert (await test.client.get("/admin/mesh")).json()["banned_wallets"] == ["wallet-b2"]
            assert tracker.sockets["b1"].connections == tracker.sockets["b2"].connections == 0


async def test_a_wallets_ban_reaches_a_fixed_route_through_the_same_node():
    async with simulated_mesh({"a": (0, 29)}) as tracker:
        node = {"endpoint": tracker.sockets["a"].url, "shard_start": 0, "shard_end": 29}
        async with gateway_with(ADMIN, mesh(tracker=tracker.url, routes=[{"model": "sim", "nodes": [node]}])) as test:
            assert (await test.chat()).status_code == 200
            await test.client.post("/admin/mesh/bans/wallets/wallet-a")
            assert "it is banned" in (await test.chat()).text


async def test_a_quarantined_route_is_replaced():
    async with simulated_mesh(PAIRS) as tracker, gateway_with(ADMIN, mesh(tracker=tracker.url, redundancy=1)) as test:
        assert names(test) == {"sim:a1+b1"}
        await test.client.post("/admin/mesh/quarantine/sim:a1+b1")
        await until(lambda: names(test) == {"sim:a2+b2"})


async def test_a_node_cannot_register_a_name_that_no_request_can_be_made_to():
    async with simulated_mesh({"a": (0, 29)}) as tracker:
        reply = await tracker.register("a", "http://xn--a:80", 0, 29)
        assert reply.status_code == 400
        assert "an address must look like" in reply.text


async def test_a_ban_that_another_worker_stored_is_obeyed():
    async with simulated_mesh(THREE) as tracker, gateway_with(mesh(tracker=tracker.url)) as test:
        await test.gateway.stores.memos.put("mesh/1/nodes/a", b"1")
        assert names(test) == {"sim:b", "sim:c"}


async def test_routes_that_share_a_node_are_not_independent_ballots():
    async with simulated_mesh({"a1": (0, 9), "a2": (0, 9), "b": (10, 29)}) as tracker:
        async with gateway_with(mesh(tracker=tracker.url), VOTE | {"distinct": True}) as test:
            assert names(test) == {"sim:a1+b", "sim:a2+b"}
            assert (await test.chat(redundancy=2)).headers["x-llmgate-vote"] == "1/2"


async def test_a_backend_that_keeps_losing_deterministic_votes_is_quarantined():
    async with simulated_mesh(THREE) as tracker:
        async with gateway_with(ADMIN, VOTE, mesh(tracker=tracker.url, quarantine_after=2)) as test:

            async def vote(answer, temperature=0):
                tracker.servers["c"].script(answer)
                assert "Fine." in (await test.chat(redundancy=3, temperature=temperature)).text
                return (await test.client.get("/admin/mesh")).json()["quarantined"]

            for step in (["Wrong."], ["Fine."], ["Wrong."], ["Other.", 1], ["Other.", 1]):
                assert await vote(*step) == []
            await vote("Wrong.")
            await until(lambda: names(test) == {"sim:a", "sim:b"})
            shown = (await test.client.get("/admin/mesh")).json()
            assert (shown["quarantined"], shown["models"]["sim"]["routes"]["sim:c"]) == (["sim:c"], "it is quarantined")
            await test.client.delete("/admin/mesh/quarantine/sim:c")
            assert "sim:c" in names(test)


async def test_winners_that_share_a_node_cannot_get_an_honest_route_quarantined():
    shards = {"a1": (0, 9), "a2": (0, 9), "b1": (10, 29), "b2": (10, 29), "b3": (10, 29)}
    async with simulated_mesh(shards) as tracker:
        async with gateway_with(ADMIN, VOTE, mesh(tracker=tracker.url, quarantine_after=1)) as test:
            tracker.servers["a1"].answer = "Wrong."
            for _ in range(2):
                await test.chat(redundancy=3, temperature=0)
            assert test.records[0].notes["vote"]["dissenters"] == ["sim:a2+b2"]
            assert (await test.client.get("/admin/mesh")).json()["quarantined"] == []


async def audit(test, path, *more):
    return await asyncio.to_thread(cli.main, ["mesh", "audit", str(path), "--gateway", test.url, *more])


async def test_an_audit_replays_samples_on_other_nodes_and_points_at_the_cheat(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLMGATE_KEY", "admin-key")
    (path := tmp_path / "audit.jsonl").touch(0o644)
    async with simulated_mesh(THREE) as tracker:
        async with gateway_with(ADMIN, mesh(tracker=tracker.url, audit_file=path, audit_rate=1)) as test:
            tracker.servers["c"].script("Wrong.")
            for n in range(3):
                await test.chat(f"Call {n}", temperature=0, stream=n != 1)
            await test.chat("Sampled, so no two answers need agree")
            for server in tracker.servers.values():
                server.answer = Answer(after=1, fault="stop")
            await test.chat("Never finished", temperature=0, stream=True)
            for server in tracker.servers.values():
                server.answer = "Fine."
            samples = [json.loads(line) for line in path.read_text().splitlines()]
            assert {s["backend"]: s["answer"] for s in samples} == {
                "sim:a": ["Fine."],
                "sim:b": ["Fine."],
                "sim:c": ["Wrong."],
            }
            assert (len(samples), stat.S_IMODE(path.stat().st_mode)) == (3, 0o600)

            cut_in_a_character = '{"version": 1, "id": "é'.encode()[:-1]
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes() + cut_in_a_character)
            before = path.read_bytes()
            assert await audit(test, path) == 1
            message = capsys.readouterr().out
            assert "Node c: 1 differed, 0 agreed" in message
            assert "In all: 1 differed, 2 agreed, 1 skipped" in message
            replays = [record for record in test.records if record.caller == "mesh-audit"]
            for replay, sample in zip(replays, samples, strict=True):
                assert replay.backend != sample["backend"]
            assert path.read_bytes() == before

            monkeypatch.setenv("LLMGATE_KEY", "wrong")
            assert await audit(test, path) == 2
            assert "it answered 401" in capsys.readouterr().err


async def test_an_audit_does_not_let_a_node_vouch_for_itself(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLMGATE_KEY", "admin-key")
    path = tmp_path / "audit.jsonl"
    async with simulated_mesh({"a1": (0, 9), "a2": (0, 9), "b": (10, 29)}) as tracker:
        async with gateway_with(ADMIN, mesh(tracker=tracker.url, audit_file=path, audit_rate=1)) as test:
            for n in range(2):
                await test.chat(f"Call {n}", seed=1)
            assert await audit(test, path, "--last", "1") == 1
            assert "In all: 0 differed, 0 agreed, 1 skipped" in capsys.readouterr().out
            assert (await test.client.post("/admin/mesh/audit", json={"version": 2})).status_code == 400


async def test_the_audit_file_is_bounded(tmp_path):
    options = {"audit_file": tmp_path / "audit.jsonl", "audit_rate": 1, "audit_bytes": 700}
    async with simulated_mesh(THREE) as tracker, gateway_with(mesh(tracker=tracker.url, **options)) as test:
        for n in range(12):
            await test.chat(f"Call {n}", temperature=0)
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("audit*")}
    assert sizes.keys() == {"audit.jsonl", "audit.jsonl.1"}
    for size in sizes.values():
        assert 0 < size <= 700


async def test_an_audit_file_that_cannot_be_written_stops_the_start(tmp_path):
    gateway = Gateway([], [mesh(tracker="t:1", audit_file=tmp_path / "no/such/folder")], open=True)
    with pytest.raises(ConfigError, match="audit_file cannot be written"):
        await gateway.start()
    await gateway.stop()
