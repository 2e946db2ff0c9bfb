import asyncio
import contextlib
import socket
import sys
from contextlib import asynccontextmanager

import hypercorn.asyncio
import pytest
from fastapi import FastAPI
from fastapi.openapi.models import OpenAPI
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from llmgate import Backend, Caller, Gateway, GatewayMiddleware, hookimpl
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, chat_body, loopback_client, rig, serve, until
from tests.support import HELLO, configure_django, hang_up, openai_client, read_until


class Counting:
    starts = stops = 0

    @hookimpl
    @asynccontextmanager
    async def lifespan(self):
        self.starts += 1
        await asyncio.sleep(0.01)
        try:
            yield
        finally:
            self.stops += 1


def in_fastapi(gateway):
    app = FastAPI()
    app.mount("/llm", gateway)
    return app


def in_starlette(gateway):
    return Starlette(routes=[Mount("/llm", gateway)], lifespan=gateway.lifespan)


def in_litestar(gateway):
    from litestar import Litestar, asgi

    @asgi("/llm", is_mount=True, copy_scope=True)
    async def llm(scope: dict, receive: object, send: object) -> None:
        await gateway(scope, receive, send)

    return Litestar([llm], lifespan=[gateway.lifespan], logging_config=None)


def in_django(gateway):
    from django.core.asgi import get_asgi_application

    configure_django()
    return GatewayMiddleware(get_asgi_application(), gateway, prefix="/llm")


def as_middleware(gateway):
    app = FastAPI()
    app.add_middleware(GatewayMiddleware, gateway=gateway, prefix="/llm")
    return app


def under_base_http_middleware(gateway):
    middleware = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    return Starlette(routes=[Mount("/llm", gateway)], middleware=[middleware])


@asynccontextmanager
async def under_uvicorn(app):
    async with serve(app) as served:
        yield served.url


@asynccontextmanager
async def under_a_root_path(app):
    async with serve(app, root_path="/behind/proxy") as served:
        yield served.url


@asynccontextmanager
async def under_hypercorn(app):
    listener, stop, config = socket.create_server(("127.0.0.1", 0)), asyncio.Event(), hypercorn.Config()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], None
    task = asyncio.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=stop.wait))
    try:
        yield url
    finally:
        stop.set()
        await task


@pytest.mark.parametrize("server", [under_uvicorn, under_a_root_path, under_hypercorn])
@pytest.mark.parametrize(
    "host", [in_fastapi, in_starlette, in_litestar, in_django, as_middleware, under_base_http_middleware]
)
async def test_a_mounted_gateway_starts_once_serves_and_hears_hang_ups(host, server):
    model, counting = SimulatedServer(["org/sim"]), Counting()
    gateway = Gateway([Backend(app=model)], [counting, {"use": "auth", "keys": [{"name": "web", "key": "k"}]}])
    async with server(host(gateway)) as url, loopback_client(f"{url}/llm") as client:
        client.headers["x-api-key"] = "k"
        body = chat_body(model="org/sim")
        first = await asyncio.gather(*(client.post("/v1/chat/completions", json=body) for _ in range(20)))
        assert {reply.status_code for reply in first} == {200}
        assert counting.starts == 1
        assert model.peak <= 4
        assert {request.path for request in model.requests} == {"/v1/chat/completions"}
        assert (await client.get("/v1/models/org/sim")).json()["id"] == "org/sim"
        assert (await client.get("/v1/models", headers={"x-api-key": "wrong"})).status_code == 401
        assert (await client.get("/health/")).status_code == 200

        model.script(Answer(hold=asyncio.Event()), Answer(after=1, hold=asyncio.Event()))
        plain = asyncio.create_task(client.post("/v1/chat/completions", json=body))
        await until(lambda: model.active)
        await hang_up(plain)
        async with client.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as reply:
            await read_until(reply.aiter_lines(), "This")
        await until(lambda: model.hang_ups == 2)
    assert counting.stops == (host not in (in_fastapi, under_base_http_middleware))
    await gateway.stop()


async def test_the_middleware_passes_all_else_on_and_runs_inside_the_hosts_lifespan():
    counting, seen = Counting(), []

    @asynccontextmanager
    async def lifespan(app):
        seen.append(counting.starts)
        yield
        seen.append(counting.stops)

    gateway = Gateway([Backend(app=SimulatedServer())], [counting], open=True)
    host = Starlette(routes=[Route("/{path:path}", lambda request: PlainTextResponse("host"))], lifespan=lifespan)
    async with serve(GatewayMiddleware(host, gateway, "llm/")) as served, loopback_client(served.url) as client:
        assert {(await client.get(path)).text for path in ("/", "/v1/models", "/llm/page", "/llmx/v1/models")} == {
            "host"
        }
        assert (await client.get("/llm/v1/models")).json()["data"][0]["id"] == "sim"
    assert seen == [0, 1]


async def test_two_gateways_in_one_process_share_nothing():
    gateways = {
        name: Gateway([Backend(app=SimulatedServer([name], answer=name))], open=True) for name in ("one", "two")
    }
    async with contextlib.AsyncExitStack() as stack:
        for gateway in gateways.values():
            await stack.enter_async_context(gateway.lifespan())
        served = await stack.enter_async_context(
            serve(Starlette(routes=[Mount(f"/{n}", g) for n, g in gateways.items()]))
        )
        client = await stack.enter_async_context(loopback_client(served.url))
        assert (await client.post("/one/v1/chat/completions", json=chat_body(model="one"))).status_code == 200
        assert (await client.post("/two/v1/chat/completions", json=chat_body(model="one"))).status_code == 404
        assert 'status="200"' not in (await client.get("/two/metrics")).text


async def test_a_hosts_own_login_is_the_authenticator():
    class Login:
        @hookimpl
        def authenticate(self, call):
            user = call.scope.get("state", {}).get("user")
            return Caller(user, models=["sim"]) if user else None

    model = SimulatedServer(["sim", "other"])
    gateway = Gateway([Backend(app=model)], [Login()])
    app = FastAPI(lifespan=gateway.lifespan)
    app.mount("/llm", gateway)

    @app.middleware("http")
    async def session(request, call_next):
        request.state.user = {"s3cret": "ada"}.get(request.cookies.get("session"))
        return await call_next(request)

    async with serve(app) as served, loopback_client(served.url) as client:
        assert (await client.get("/llm/v1/models")).status_code == 401
        async with openai_client(f"{served.url}/llm", default_headers={"cookie": "session=s3cret"}) as sdk:
            assert [entry.id async for entry in sdk.models.list()] == ["sim"]
            assert (await sdk.chat.completions.create(model="sim", messages=HELLO)).choices[
                0
            ].message.content == DEFAULT_ANSWER
    assert "s3cret" not in repr(model.requests)


def test_a_gateway_with_no_lifespan_survives_a_new_loop_for_each_request():
    from starlette.testclient import TestClient

    client = TestClient(in_fastapi(Gateway([Backend(app=SimulatedServer())])))
    assert [client.post("/llm/v1/chat/completions", json=chat_body()).status_code for _ in range(3)] == [200] * 3


async def test_a_plugin_that_cannot_start_is_named_and_tried_again(caplog):
    class Flaky:
        broken = True

        @hookimpl
        @asynccontextmanager
        async def lifespan(self):
            if self.broken:
                raise OSError("no database")
            yield

    flaky = Flaky()
    gateway = Gateway([Backend(app=SimulatedServer())], [flaky], open=True)
    async with serve(in_fastapi(gateway)) as served, loopback_client(served.url) as client:
        assert (await client.get("/llm/health")).status_code == 503
        flaky.broken = False
        assert (await client.get("/llm/health")).status_code == 200
    await gateway.stop()
    assert "plugin 'Flaky' could not start: OSError('no database')" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="siblings are found through Linux's abstract sockets")
async def test_a_gateway_warns_when_it_is_one_of_several_workers(tmp_path):
    (tmp_path / "host.py").write_text(
        "import llmgate\napp = llmgate.Gateway(['127.0.0.1:1'], [{'use': 'health', 'enabled': False}], open=True)\n"
    )
    command = [sys.executable, "-m", "uvicorn", "host:app", "--port", "0", "--workers", "2"]
    host = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stderr=asyncio.subprocess.PIPE)
    try:
        said = b"".join([await host.stderr.readuntil(b"startup complete") for _ in range(2)])
    finally:
        host.terminate()
        await host.communicate()
    assert b"one of several workers" in said


async def test_the_worker_count_in_the_environment_is_believed(monkeypatch, caplog):
    for workers in ("1", "4"):
        monkeypatch.setenv("WEB_CONCURRENCY", workers)
        async with rig():
            assert ("one of several workers" in caplog.text) == (workers == "4")


@pytest.mark.parametrize("keys", [[], [{"use": "auth", "keys": [{"name": "a", "key": "a"}]}]])
def test_the_hosts_openapi_document_can_list_the_gateways_routes(keys):
    app, gateway = FastAPI(), Gateway([], ["vote", *keys])
    app.get("/own")(lambda: "")
    gateway.add_to_openapi(app, "llm/")
    document = app.openapi()
    assert OpenAPI.model_validate(document) and app.openapi() == document
    paths = document["paths"]
    assert {
        "/own",
        "/llm/v1/chat/completions",
        "/llm/v1/request",
        "/llm/v1/models/{id}",
        "/llm/metrics",
    } <= paths.keys()
    assert [bool(paths[f"/llm/v1/{name}"]["get"]["security"]) for name in ("models", "health")] == [bool(keys), False]
    assert paths["/llm/admin/backends/{name}/drain"]["delete"]["parameters"][0]["name"] == "name"
    names = [operation["operationId"] for methods in paths.values() for operation in methods.values()]
    assert len(set(names)) == len(names)
