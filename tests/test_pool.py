"""`pool.sync`, and the server kinds that a plugin adds."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from starlette.responses import JSONResponse

from llmgate import Backend, ConfigError, Gateway, ServerKind, State, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, serve, until
from tests.support import fronting

FILE = 'open = true\nbackends = [%s]\nplugins = [{ use = "health", enabled = false }, %s]'


def backend(name, port, **options):
    return Backend(f"127.0.0.1:{port}", name=name, models=["sim"], **options)


def ports(pool):
    return {member.name: member.address.port for member in pool}


class Lists:
    def __init__(self, ports: dict[str, int], fails: bool = False) -> None:
        self.ports, self.fails = ports, fails

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway):
        self.pool = gateway.pool
        self.sync()
        if self.fails:
            raise ConfigError("it was told to fail.")
        yield

    def sync(self):
        self.pool.sync(self, [backend(name, port) for name, port in self.ports.items()])


def lists(ports, more=""):
    return f'{{ use = "tests.test_pool:Lists", ports = {{ {ports} }} {more} }}'


def test_sync_adds_changes_and_removes_only_the_owners_backends():
    pool, owner = Gateway([backend("file", 1)]).pool, object()
    pool.sync(owner, [backend("a", 2), backend("b", 3)], State.COLD)
    a = pool.get("a")
    pool.sync(owner, [backend("renamed", 2, slots=7), backend("c", 4)])
    assert ports(pool) == {"file": 1, "renamed": 2, "c": 4}
    assert pool.owned(owner) == [a, pool.get("c")]
    assert (a.name, a.slots, a.state) == ("renamed", 7, State.COLD)
    pool.sync(owner, [])
    assert ports(pool) == {"file": 1}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (backend("file", 9), "two backends named 'file'"),
        (backend("b", 9), "two backends named 'b'"),
        (backend("x", 9, transport="pigeon"), "transport must be"),
        (backend("x", 9, kind="tgi"), "'tgi' is not one of"),
    ],
)
def test_a_sync_that_is_refused_changes_nothing(bad, cause):
    pool, owner = Gateway([backend("file", 1)]).pool, object()
    pool.sync(owner, [backend("a", 2)])
    with pytest.raises(ConfigError, match=cause):
        pool.sync(owner, [backend("b", 3), bad])
    assert ports(pool) == {"file": 1, "a": 2}


def test_a_sync_that_is_not_strict_logs_a_bad_backend_once_and_takes_the_rest(caplog):
    pool, owner = Gateway([backend("file", 1)]).pool, object()
    for _ in range(2):
        pool.sync(owner, [backend("file", 2), backend("b", 3)], strict=False)
    assert ports(pool) == {"file": 1, "b": 3}
    assert caplog.text.count("'file' cannot join") == 1


async def test_a_server_that_returns_while_it_holds_a_call_is_not_counted_twice():
    hold, owner = asyncio.Event(), object()
    server = SimulatedServer(slots=1, answer=Answer(hold=hold))
    async with serve(server, lifespan="off") as socket, fronting() as test:
        pool = test.gateway.pool
        pool.sync(owner, [backend("a", socket.port, slots=1)])
        first = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        pool.sync(owner, [])
        assert [member.name for member in pool.leaving] == ["a"]
        pool.sync(owner, [backend("a", socket.port, slots=1)])
        second = asyncio.create_task(test.chat())
        await until(lambda: test.gateway.waiting)
        hold.set()
        assert [reply.status_code for reply in await asyncio.gather(first, second)] == [200, 200]
        assert server.peak == 1


async def test_a_reload_swaps_a_plugins_backends_in_one_step_or_not_at_all(tmp_path):
    (path := tmp_path / "llmgate.toml").write_text(FILE % ("", lists("a = 1, b = 2")))
    gateway = Gateway.from_toml(path)
    async with gateway.lifespan():
        a, old, seen = gateway.pool.get("a"), next(p.instance for p in gateway.plugins if p.name == "Lists"), []
        gateway.pool.watch(seen.append)
        path.write_text(FILE % ("", lists("a = 1, c = 3", ", fails = true")))
        with pytest.raises(ConfigError, match="told to fail"):
            await gateway.reload()
        assert seen == []

        path.write_text(FILE % ('{ name = "b", url = "127.0.0.1:4" }', lists("a = 1, c = 3")))
        await gateway.reload()
        old.sync()  # It has been replaced, and has no say.
        assert ports(gateway.pool) == {"a": 1, "b": 4, "c": 3}
        assert gateway.pool.get("a") is a
        assert a not in seen

        path.write_text(FILE % ('{ name = "c", url = "127.0.0.1:4" }', lists("a = 1, c = 3")))
        with pytest.raises(ConfigError, match="two backends named 'c'"):
            await gateway.reload()
    assert ports(gateway.pool) == {"b": 4}


class Tiny(ServerKind):
    name = "tiny"
    paths = ("/v1/chat/completions",)
    ignored_fields = ("n",)
    overflow_wordings = ("too many words",)

    async def detect(self, probe):
        return "lanes" in await probe.get("/info")

    async def discover(self, probe, models):
        return {"slots": (await probe.get("/info"))["lanes"]}

    @hookimpl
    def server_kinds(self):
        return [self]


async def test_a_plugins_kind_is_detected_and_decides_slots_routes_fields_and_wordings():
    server = SimulatedServer(kind="openai")

    async def app(scope, receive, send):
        await (JSONResponse({"lanes": 3}) if scope["path"] == "/info" else server)(scope, receive, send)

    async with serve(app, lifespan="off") as socket, fronting(socket.url, plugins=[Tiny()]) as test:
        assert [(member.kind, member.slots) for member in test.gateway.pool] == [("tiny", 3)]
        assert (await test.client.post("/v1/embeddings", json={"model": "sim", "input": "x"})).status_code == 404
        assert len((await test.chat(n=2)).json()["choices"]) == 2
        assert [request.json.get("n") for request in server.requests] == [None, None]
        server.script(Refusal(400, "That is too many words."))
        await test.chat()
        assert test.records[-1].code == "context_length_exceeded"


def test_a_backend_may_state_a_plugins_kind():
    assert [member.server_kind.name for member in Gateway([backend("a", 1, kind="tiny")], [Tiny()]).pool] == ["tiny"]


async def test_a_reload_cannot_drop_a_kind_that_a_backend_states(tmp_path):
    tiny = '{ url = "127.0.0.1:1", kind = "tiny" }'
    (path := tmp_path / "llmgate.toml").write_text(FILE % (tiny, '"tests.test_pool:Tiny"'))
    gateway = Gateway.from_toml(path)
    async with gateway.lifespan():
        path.write_text(FILE % (tiny, ""))
        with pytest.raises(ConfigError, match="'tiny' is not one of"):
            await gateway.reload()
        assert [member.server_kind.name for member in gateway.pool] == ["tiny"]
