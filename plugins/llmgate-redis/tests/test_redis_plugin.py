"""Options, starting, reloading and stopping."""

import asyncio
import json
import logging
import traceback
from pathlib import Path

import pytest
from llmgate_redis import Redis

from benchmarks.processes import free_port
from llmgate import ConfigError, Gateway
from llmgate.testing import Answer, check_plugin, until
from tests.support import queue_reaches

PASSWORD = "hunter2-hunter2"


def stores_of(gateway):
    return [getattr(gateway.stores, name) for name in ("slots", "hints", "rates", "memos")]


@pytest.fixture
def configure(cluster, tmp_path):
    def write(*plugins):
        tables = [("backends", backend) for backend in cluster.backends] + [("plugins", plugin) for plugin in plugins]
        lines = [[f"[[{kind}]]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())] for kind, table in tables]
        (path := tmp_path / "llmgate.toml").write_text("open = true\n" + "\n".join(map("\n".join, lines)))
        return path

    return write


async def test_it_keeps_the_plugin_contract(store):
    await check_plugin(Redis(store.url, timeout=20))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("url", "127.0.0.1:6379"),
        ("url", "redis://"),
        ("url", "redis://127.0.0.1:99999"),
        ("url", "redis://127.0.0.1/zero"),
        ("url", f"http://:{PASSWORD}@127.0.0.1"),
        ("url", f"redis://:{PASSWORD}/x@127.0.0.1"),
        ("url", f"redis://user:1/{PASSWORD}@127.0.0.1"),
        ("url", f"redis://user:1#{PASSWORD}@127.0.0.1"),
        ("url", f"redis://user:1?{PASSWORD}@127.0.0.1"),
        ("url", f"redis://127.0.0.1?{PASSWORD}=1"),
        ("url", f"unix://:x/{PASSWORD}@/socket"),
        ("namespace", ""),
        ("namespace", "a:1"),
        ("lease_seconds", 0),
        ("lease_seconds", 1e99),
        ("timeout", -1),
        ("timeout", "soon"),
        ("on_outage", "refuses"),
    ],
)
def test_a_bad_option_is_named_and_no_password_is_shown(option, value):
    with pytest.raises(ConfigError, match=option) as refusal:
        Gateway([], [{"use": "redis", option: value}])
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value)[-2:])


async def test_it_does_not_start_without_redis_and_says_why():
    port = free_port()
    gateway = Gateway([], [Redis(f"redis://127.0.0.1:{port}")], open=True)
    before = stores_of(gateway)
    with pytest.raises(ConfigError, match=f"Redis at 127.0.0.1:{port} cannot be used.*Start it, or correct `url`"):
        await gateway.start()
    await gateway.stop()
    assert stores_of(gateway) == before


async def test_the_password_is_used_and_never_shown(cluster, store, caplog):
    caplog.set_level(logging.DEBUG)
    await cluster.server(slots=1)
    url = store.url.replace("//", f"//:{PASSWORD}@")
    store.client.config_set("requirepass", PASSWORD)
    worker = await cluster.worker(url=url, on_outage="refuse")
    assert (await worker.chat()).status_code == 200
    store.client.config_set("requirepass", "another")
    store.client.client_kill_filter(_type="pubsub")
    await until(lambda: not worker.report["connected"])
    with pytest.raises(ConfigError, match="invalid username-password") as refusal:
        await Gateway([], [Redis(url, timeout=20)], open=True).start()
    shown = [(await worker.chat()).text, (await worker.client.get("/admin/status")).text, str(refusal.value)]
    assert "invalid username-password" in shown[1]
    assert "is away" in caplog.text
    assert PASSWORD not in "".join([*shown, caplog.text])


async def test_a_unix_socket_will_do(cluster, store):
    await cluster.server(slots=1)
    worker = await cluster.worker(url=f"unix://{store.socket}?db=2", on_outage="refuse")
    assert ((await worker.chat()).status_code, worker.report["address"]) == (200, str(store.socket))


async def test_the_manuals_file_works_as_written(cluster, store, tmp_path):
    await cluster.server()
    page = (Path(__file__).parents[3] / "docs/redis.md").read_text()
    text = page.partition('title="llmgate.toml"')[2].partition("```")[0]
    text = text.replace("http://gpu-a:8080", cluster.sockets[0].url).replace("redis://127.0.0.1:6379", store.url)
    (tmp_path / "llmgate.toml").write_text(text)
    worker = await cluster.serve(Gateway.from_toml(tmp_path / "llmgate.toml"))
    assert (await worker.chat()).status_code == 200
    report = (await worker.client.get("/admin/status")).json()["plugins"]["redis"]
    assert report["connected"] is True
    assert [name for name in report if f"`{name}`" not in page] == []


async def test_a_clean_stop_leaves_nothing_held_and_the_old_stores_back_and_it_can_start_again(store):
    gateway = Gateway([], [store.plugin()], open=True)
    before, heard = stores_of(gateway), {}
    gateway.stores.follow("", heard.__setitem__)
    async with gateway.lifespan():
        assert gateway.shares_state
        assert [kept for kept in stores_of(gateway) if id(kept) in map(id, before)] == []
        await gateway.stores.memos.put("drain", b"1")
        gateway.stores.hints = before[1] = type(before[1])()  # Another plugin's, which must stay.
    assert stores_of(gateway) == before
    assert store.client.keys() == ["llmgate:1:memos"]
    async with (other := Gateway([], [store.plugin()], open=True)).lifespan():
        await other.stores.memos.put("drain", None)
    async with gateway.lifespan():
        assert heard == {"drain": None}


@pytest.mark.parametrize("change", [{"lease_seconds": 30}, {"namespace": "moved"}], ids=str)
async def test_a_reload_with_new_options_keeps_running_calls_counted(cluster, store, configure, change):
    server, hold = await cluster.server(slots=1), asyncio.Event()
    worker = await cluster.serve(Gateway.from_toml(configure(store.plugin())))
    namespace = change.get("namespace", "llmgate")
    server.script(Answer(hold=hold))
    calls = [asyncio.create_task(worker.chat())]
    await until(lambda: server.active)
    configure(store.plugin(**change))
    await worker.gateway.reload()
    assert store.held(namespace) == 1
    other = await cluster.worker(**change)
    calls.append(asyncio.create_task(other.chat()))
    await queue_reaches(other.gateway, 1)
    hold.set()
    assert [(await call).status_code for call in calls] == [200, 200]
    assert (await worker.chat()).status_code == 200
    assert server.peak == 1
    assert worker.report["connected"] is True
    await until(lambda: store.held(namespace) == 0)


async def test_an_admins_reload_moves_every_worker_to_a_new_namespace(cluster, store, configure):
    await cluster.server(slots=1)
    auth = {"use": "auth", "keys": [{"name": "ops", "key": "ops", "admin": True}]}
    workers = [await cluster.serve(Gateway.from_toml(configure(store.plugin()), plugins=[auth])) for _ in range(2)]
    configure(store.plugin(namespace="moved"))
    assert (await workers[0].client.post("/admin/reload", headers={"x-api-key": "ops"})).status_code == 200
    await until(lambda: [worker.report["namespace"] for worker in workers] == ["moved"] * 2)


async def test_a_reload_with_a_wrong_url_changes_nothing(cluster, store, configure):
    await cluster.server(slots=1)
    worker = await cluster.serve(Gateway.from_toml(configure(store.plugin(on_outage="refuse"))))
    configure(store.plugin(url=f"redis://127.0.0.1:{free_port()}"))
    with pytest.raises(ConfigError, match="cannot be used"):
        await worker.gateway.reload()
    assert ((await worker.chat()).status_code, worker.report["outages"]) == (200, 0)


async def test_a_reload_can_add_it_and_take_it_away_and_drains_stay(cluster, store, configure):
    await cluster.server(slots=1), await cluster.server(slots=1)
    worker = await cluster.serve(gateway := Gateway.from_toml(configure()))
    before = stores_of(gateway)
    await gateway.stores.memos.put("admin/1/drained/a", b"1")
    configure(store.plugin(on_outage="refuse"))
    await gateway.reload()
    assert (await cluster.worker()).gateway.pool.get("a").state == "draining"
    await gateway.stores.memos.put("admin/1/drained/a", None)
    await gateway.stores.memos.put("admin/1/drained/b", b"1")
    configure()
    await gateway.reload()
    await until(lambda: stores_of(gateway) == before)
    assert (await worker.chat()).headers["x-llmgate-backend"] == "a"
    await gateway.stores.memos.put("admin/1/drained/b", None)
    await until(lambda: gateway.pool.get("b").state == "ready")
