"""Whatever the operator has not opened is closed."""

import asyncio
import contextlib

import httpx
import pytest
from starlette.testclient import TestClient

from llmgate import Backend, Caller, ConfigError, Gateway, hookimpl
from llmgate.testing import SimulatedServer, chat_body, loopback_client, rig, serve, until
from tests.faults.mocks import ANN, BOB, KEYS, Mock, completion, error_of, mocked
from tests.support import LLMGATE, serving

CHAT = "/v1/chat/completions"


def unguarded(**settings):
    return Gateway([Backend(app=SimulatedServer())], **settings)


@pytest.mark.parametrize(
    "headers", [{"x-forwarded-for": "203.0.113.9"}, {"forwarded": "for=203.0.113.9"}, {"host": "llm.example.com"}]
)
async def test_with_no_authenticator_a_proxied_or_rebound_request_is_refused(headers):
    async with serve(unguarded(), proxy_headers=False) as front, loopback_client(front.url) as client:
        assert (await client.post(CHAT, json=chat_body())).status_code == 200
        for reply in (
            await client.post(CHAT, json=chat_body(), headers=headers),
            await client.get("/admin/backends", headers=headers),
        ):
            assert (*error_of(reply), "`open = true`" in reply.text) == (403, "not_open", True)
        assert [(await client.get(path, headers=headers)).status_code for path in ("/health", "/ready")] == [200, 200]


@pytest.mark.parametrize(
    ("settings", "peer", "status"),
    [
        ({}, "203.0.113.9", 403),
        ({"open": True}, "203.0.113.9", 200),
        ({}, "127.0.0.1", 200),
        ({}, "::ffff:127.0.0.1", 200),
    ],
)
async def test_with_no_authenticator_only_loopback_is_served_unless_open(settings, peer, status):
    gateway = unguarded(**settings)
    transport = httpx.ASGITransport(gateway, client=(peer, 1234))
    async with gateway.lifespan(), httpx.AsyncClient(transport=transport, base_url="http://any-name") as client:
        assert (await client.post(CHAT, json=chat_body())).status_code == status


async def test_a_unix_socket_is_local(tmp_path):
    path = str(tmp_path / "socket")
    async with serve(unguarded(), uds=path), httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds=path)) as client:
        assert (await client.post(f"http://localhost{CHAT}", json=chat_body())).status_code == 200
        assert (await client.post(f"http://llm.example.com{CHAT}", json=chat_body())).status_code == 403


def test_starlettes_test_client_is_local():
    with TestClient(unguarded()) as client:
        assert client.post(CHAT, json=chat_body()).status_code == 200


async def test_the_command_on_loopback_refuses_a_proxy_unless_open():
    for flags, status in (([], 403), (["--open"], 200)):
        async with serving(*LLMGATE, "demo", *flags) as demo, loopback_client(demo.url) as client:
            assert (await client.get("/v1/models", headers={"x-forwarded-for": "203.0.113.9"})).status_code == status


async def test_a_reload_cannot_lose_its_authenticator_by_accident(tmp_path):
    path = tmp_path / "llmgate.toml"
    path.write_text('plugins = [{ use = "auth", keys = [{ name = "web", key = "k" }] }]')
    gateway = Gateway.from_toml(path)
    async with serve(gateway) as front, loopback_client(front.url) as client:
        path.write_text("plugins = []")
        with pytest.raises(ConfigError, match="open = true"):
            await gateway.reload()
        assert (await client.get("/v1/models")).status_code == 401
        path.write_text("open = true")
        await gateway.reload()
        assert (await client.get("/v1/models")).status_code == 200


def test_a_prefix_that_a_key_is_held_to_must_confine_it_or_say_that_it_does_not():
    auth = {"use": "auth", "keys": [{"name": "web", "key": "k", "models": ["local/*"]}]}
    with pytest.raises(ConfigError, match=r"'web' may use 'local/\*'.*all_backends"):
        Gateway([], [auth, {"use": "prefix", "rules": [{"match": "local/"}]}])
    for more in ({"tags": {"site": "here"}}, {"all_backends": True}):
        assert Gateway([], [auth, {"use": "prefix", "rules": [{"match": "local/", **more}]}]).plugins


async def test_a_caller_that_could_not_be_listed_gets_no_further_through_such_a_prefix():
    class Login:
        @hookimpl
        def authenticate(self):
            return Caller("web", models=["local/*"])

    async with rig(plugins=[Login(), {"use": "prefix", "rules": [{"match": "local/"}]}]) as test:
        assert error_of(await test.chat(model="local/sim")) == (403, "model_not_allowed")
        assert (await test.client.get("/v1/models")).json()["data"] == []


OPENED = ["/v1/responses/*", "/v1/conversations*", "/v1/files*", "/v1/vector_stores*"]
FILE = [{"role": "user", "content": [{"type": "input_file", "file_id": "it"}]}]


@pytest.mark.parametrize(
    ("made_at", "method", "path", "fields"),
    [
        ("/v1/conversations", "POST", "/v1/responses", {"conversation": "it"}),
        ("/v1/conversations", "POST", "/v1/responses", {"conversation": {"id": "it"}}),
        ("/v1/conversations", "GET", "/v1/conversations/it/items", {}),
        ("/v1/responses", "POST", "/v1/responses", {"input": [{"type": "item_reference", "id": "its-item"}]}),
        ("/v1/responses", "POST", "/v1/responses", {"input": [{"id": "its-item"}]}),
        ("/v1/responses", "GET", "/v1/responses/it", {}),
        ("/v1/responses", "POST", "/v1/responses/it/cancel", {}),
        ("/v1/files", "POST", "/v1/responses", {"input": FILE}),
        ("/v1/files", "POST", CHAT, {"messages": [{"role": "user", "content": [{"file": {"file_id": "it"}}]}]}),
        ("/v1/files", "POST", "/v1/messages", {"messages": [{"content": [{"source": {"file_id": "it"}}]}]}),
        ("/v1/files", "DELETE", "/v1/files/it", {}),
        (
            "/v1/vector_stores",
            "POST",
            "/v1/responses",
            {"tools": [{"type": "file_search", "vector_store_ids": ["it"]}]},
        ),
    ],
)
async def test_a_stored_object_is_only_its_makers_and_only_on_its_backend(made_at, method, path, fields):
    servers = [Mock({"id": "it", "output": [{"id": "its-item"}]}) for _ in range(2)]
    async with mocked(*servers, plugins=[KEYS], passthrough=OPENED) as test:
        home = (await test.client.post(made_at, json={"model": "sim"}, headers=ANN)).headers["x-llmgate-backend"]
        body = {"model": "sim", **fields} if method == "POST" else None
        refused = await test.client.request(method, path, json=body, headers=BOB)
        assert (refused.status_code, test.records[-1].code) == (404, "object_not_found")
        assert sum(len(server.requests) for server in servers) == 1
        replies = [await test.client.request(method, path, json=body, headers=ANN) for _ in range(2)]
        assert [(reply.status_code, reply.headers["x-llmgate-backend"]) for reply in replies] == [(200, home)] * 2


async def test_a_list_of_stored_objects_shows_only_the_callers_own_and_the_shared():
    listed = {
        "data": [{"id": name} for name in ("anns", "handbook", "others")],
        "first_id": "anns",
        "last_id": "others",
    }
    server, plugins = (
        Mock(lambda body: {"id": "anns"} if body else listed),
        [KEYS, {"use": "followups", "shared": {"hand*": "a"}}],
    )
    async with mocked(server, plugins=plugins, passthrough=OPENED) as test:
        await test.client.post("/v1/files", json={"purpose": "x"}, headers=ANN)
        for key, own in ((ANN, ["anns", "handbook"]), (BOB, ["handbook"])):
            reply = await test.client.get("/v1/files", headers=key)
            assert ([item["id"] for item in reply.json()["data"]], "others" in reply.text) == (own, False)


async def test_pages_of_others_objects_are_skipped():
    pages = iter([{"id": "anns"}, *({"data": [{"id": name}], "has_more": True} for name in ("x", "y", "anns"))])
    async with mocked(server := Mock(lambda body: next(pages)), plugins=[KEYS], passthrough=OPENED) as test:
        await test.client.post("/v1/files", json={"purpose": "x"}, headers=ANN)
        assert (await test.client.get("/v1/files?limit=1", headers=ANN)).json()["data"] == [{"id": "anns"}]
    assert server.requests[-1].url.query == "limit=1&after=y"


async def test_a_shared_object_is_used_where_it_is_and_no_caller_may_delete_it():
    plugins = [KEYS, {"use": "followups", "shared": {"handbook": "b"}}]
    async with mocked(Mock(), Mock({"id": "handbook"}), plugins=plugins, passthrough=OPENED) as test:
        replies = [await test.client.get("/v1/files/handbook", headers=ANN) for _ in range(2)]
        assert [reply.headers["x-llmgate-backend"] for reply in replies] == ["b", "b"]
        assert (await test.client.delete("/v1/files/handbook", headers=ANN)).status_code == 404


@pytest.mark.parametrize(
    ("path", "fields", "answer", "mine"),
    [
        ("/v1/messages", {"tools": [{"name": "code_execution"}]}, {"container": {"id": "it"}}, True),
        ("/v1/responses", {"store": False}, {"output": [{"id": "item", "container_id": "it"}]}, True),
        ("/v1/chat/completions", {"store": True}, completion(id="it"), True),
        ("/v1/files", {}, {"id": "upload", "file": {"id": "it"}}, True),
        ("/v1/messages", {"tools": [{"name": "code_execution"}]}, {"content": [{"input": {"file_id": "it"}}]}, False),
        ("/v1/responses", {}, {"metadata": {"file_id": "it"}}, False),
    ],
)
async def test_a_caller_owns_what_its_call_made_and_not_what_it_had_written(path, fields, answer, mine):
    async with mocked(Mock(answer), plugins=[KEYS], passthrough=OPENED) as test:
        assert (await test.client.post(path, json={"model": "sim", **fields}, headers=ANN)).is_success
        assert (await test.client.get("/v1/files/it", headers=ANN)).is_success == mine


async def test_an_id_inside_a_file_gives_no_ownership():
    answers = iter([{"id": "anns"}, {"id": "bobs"}])
    async with mocked(Mock(lambda body: next(answers)), plugins=[KEYS], passthrough=OPENED) as test:
        await test.client.post("/v1/files", json={}, headers=ANN)
        assert (await test.client.get("/v1/files/anns/content", headers=ANN)).json() == {"id": "bobs"}
        assert (await test.client.get("/v1/files/bobs", headers=ANN)).status_code == 404


async def test_one_callers_ids_do_not_push_out_anothers():
    answers = iter([{"id": "anns"}, {"output": [{"id": f"item-{n}"} for n in range(100_001)]}, {}])
    async with mocked(Mock(lambda body: next(answers)), plugins=[KEYS]) as test:
        for key, fields in ((ANN, {}), (BOB, {}), (ANN, {"previous_response_id": "anns"})):
            assert (await test.client.post("/v1/responses", json={"model": "sim", **fields}, headers=key)).is_success


async def test_open_from_outside_the_file_does_not_let_a_reload_lose_auth(tmp_path):
    (path := tmp_path / "llmgate.toml").write_text('plugins = [{ use = "auth", keys = [{ name = "a", key = "a" }] }]')
    async with (gateway := Gateway.from_toml(path, open=True)).lifespan():
        path.write_text("backends = []")
        with pytest.raises(ConfigError, match="no plugin authenticates any more"):
            await gateway.reload()


async def test_a_tools_own_file_id_is_no_reference():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"file_id": "x"}}}}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "input": {"file_id": "7"}}]}
    async with mocked(Mock(), plugins=[KEYS]) as test:
        assert (await test.chat(tools=[tool], messages=[used], headers=ANN)).status_code == 200


async def test_workers_share_out_the_slots_that_they_learned_but_not_stated_ones():
    async with contextlib.AsyncExitStack() as stack:
        sockets = [await stack.enter_async_context(serve(SimulatedServer(slots=n), lifespan="off")) for n in (6, 2, 8)]
        backends = [sockets[0].url, sockets[1].url, {"url": sockets[2].url, "slots": 3}]
        workers = [Gateway(backends, open=True) for _ in range(4)]
        for worker in workers:
            await stack.enter_async_context(worker.lifespan())

        def shares():
            return [[backend.slots for backend in worker.pool] for worker in workers]

        await until(lambda: shares() == [[2, 1, 3], [2, 1, 3], [1, 1, 3], [1, 1, 3]], 5)
        await asyncio.gather(workers.pop().stop(), workers.pop(0).stop())
        await until(lambda: shares() == [[3, 1, 3], [3, 1, 3]], 5)
