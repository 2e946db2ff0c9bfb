"""Bans and quarantines outlive the gateway."""

import asyncio
import shutil

import pytest

from llmgate import ConfigError, Gateway
from llmgate.testing import until

from .support import ADMIN, gateway_with, mesh, names, simulated_mesh

THREE = {"a": (0, 29), "b": (0, 29), "c": (0, 29)}
ALL = {"sim:a", "sim:b", "sim:c"}


@pytest.fixture
async def tracker():
    async with simulated_mesh(THREE) as tracker:
        yield tracker


def worker(tracker, folder, before=(), after=(), **options):
    return gateway_with(ADMIN, *before, mesh(tracker=tracker.url, **options), *after, directory=folder)


@pytest.mark.parametrize("ban", ["bans/nodes/a", "bans/wallets/wallet-a", "quarantine/sim:a"])
async def test_a_ban_and_its_lifting_each_outlive_a_restart(ban, tracker, tmp_path):
    async with worker(tracker, tmp_path, interval=600) as test:
        assert list(tmp_path.iterdir()) == []
        await test.client.post(f"/admin/mesh/{ban}")
    async with worker(tracker, tmp_path, interval=600) as test:
        assert names(test) == ALL - {"sim:a"}
        await test.client.delete(f"/admin/mesh/{ban}")
    async with worker(tracker, tmp_path, interval=600) as test:
        assert names(test) == ALL


async def test_workers_with_no_redis_follow_each_others_bans(tracker, tmp_path):
    async with worker(tracker, tmp_path) as one, worker(tracker, tmp_path) as two:
        await asyncio.gather(one.client.post("/admin/mesh/bans/nodes/a"), two.client.post("/admin/mesh/bans/nodes/b"))
        await until(lambda: names(one) == names(two) == {"sim:c"})
        await two.client.delete("/admin/mesh/bans/nodes/a")
        await until(lambda: names(one) == names(two) == {"sim:a", "sim:c"})


async def test_format_1_is_read_and_a_newer_one_stops_the_start(tracker, tmp_path):
    (file := tmp_path / "llmgate-mesh/ban-0.json").parent.mkdir()
    file.write_text('{"version":1,"key":"mesh/1/nodes/a"}')
    async with worker(tracker, tmp_path) as test:
        assert names(test) == ALL - {"sim:a"}
    file.write_text('{"version":2,"key":"mesh/1/nodes/a"}')
    gateway = Gateway([], [mesh(tracker=tracker.url)], open=True, directory=tmp_path)
    with pytest.raises(ConfigError, match=r"ban-0\.json cannot be read"):
        await gateway.start()
    await gateway.stop()


async def test_a_ban_that_cannot_be_stored_holds_and_says_so(tracker, tmp_path):
    (obstacle := tmp_path / "llmgate-mesh").touch()
    async with worker(tracker, tmp_path) as test:
        reply = await test.client.post("/admin/mesh/bans/nodes/a")
        assert (reply.status_code, reply.json()["error"]["code"]) == (507, "ban_not_stored")
        assert names(test) == ALL - {"sim:a"}
        obstacle.unlink()
        await until(lambda: list(tmp_path.glob("llmgate-mesh/ban-*")))


@pytest.fixture
async def redis(tmp_path_factory):
    pytest.importorskip("llmgate_redis")
    if shutil.which("redis-server") is None:
        pytest.skip("needs redis-server on PATH")
    path = tmp_path_factory.mktemp("redis") / "socket"
    flags = ["--port", "0", "--unixsocket", path, "--save", ""]
    server = await asyncio.create_subprocess_exec("redis-server", *flags, stdout=asyncio.subprocess.DEVNULL)
    try:
        await until(path.exists)
        yield {"use": "redis", "url": f"unix://{path}"}
    finally:
        server.kill()
        await server.wait()


@pytest.mark.parametrize("order", ["before", "after"])
async def test_with_redis_a_stale_folder_brings_no_ban_back_and_fills_an_empty_redis(order, redis, tracker, tmp_path):
    async with worker(tracker, tmp_path / "one", **{order: [redis]}) as test:
        for node in "ab":
            await test.client.post(f"/admin/mesh/bans/nodes/{node}")
    async with worker(tracker, tmp_path / "two", **{order: [redis]}) as test:
        await test.client.delete("/admin/mesh/bans/nodes/a")
    async with worker(tracker, tmp_path / "one", **{order: [redis]}) as test:
        await until(lambda: names(test) == ALL - {"sim:b"})
        await until(lambda: len(list(tmp_path.glob("one/llmgate-mesh/ban-*"))) == 1)
    async with worker(tracker, tmp_path / "one", **{order: [redis | {"namespace": "empty"}]}) as test:
        assert names(test) == ALL - {"sim:b"}
