"""The chain, as a plugin's author meets it."""

import asyncio
import gc
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import pytest
from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

from llmgate import (
    Backend,
    Caller,
    Claim,
    ConfigError,
    Endpoint,
    Gateway,
    GatewayError,
    Lease,
    ModelRoute,
    Reply,
    Stage,
    State,
    hookimpl,
)
from llmgate.builtin.heartbeat import Heartbeat
from llmgate.protocol import Event
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, chat_body, rig, until
from tests.support import chunks_of, fronting, off, queue_reaches, read_until, text_of


def plugin(name="mine", stage=Stage.DEFAULT, **hooks):
    return type(name, (), {"stage": stage, **{hook: hookimpl(function) for hook, function in hooks.items()}})()


async def test_hooks_run_in_the_order_of_a_calls_life():
    trail = []

    class Everything:
        @hookimpl
        async def authenticate(self, call):
            trail.append(("authenticate", call.body.raw))
            return Caller("me")

        @hookimpl
        async def rewrite(self, call):
            trail.append(("rewrite", call.caller.name))
            return call.with_notes(seen=True).with_fields(seed=7).with_backend_headers({"X-Mine": "1"})

        @hookimpl
        @asynccontextmanager
        async def handle(self, call_next, call):
            trail.append(("handle", call.notes["seen"]))
            async with call_next(call) as reply:
                yield reply.with_headers({"x-note": "é\r\nx: y"})

        @hookimpl
        async def route(self, backends):
            trail.append(("route", len(backends)))
            return backends

        @hookimpl
        def attempt(self, call, backend, call_next):
            trail.append(("attempt", backend.in_flight))
            return call_next(call)

        @hookimpl
        async def observe(self, record):
            trail.append(("observe", record.status))

    async with rig(plugins=[Everything()]) as test:
        assert (await test.chat()).headers["x-note"] == "%C3%A9%0D%0Ax: y"
        received = test.servers[0].requests[0]
        assert (received.json["seed"], received.headers["x-mine"]) == (7, "1")
    assert trail == [
        ("authenticate", b""),
        ("rewrite", "me"),
        ("handle", True),
        ("route", 1),
        ("attempt", 1),
        ("observe", 200),
    ]


def test_stages_outrank_the_list_and_default_routers_run_first():
    hooks = {"handle": lambda self, call, call_next: call_next(call), "route": lambda self, backends: backends}
    listed = ["resume", "vote", plugin("second", **hooks), "heartbeat", plugin("third", **hooks), "balance"]
    gateway = Gateway(plugins=[*listed, plugin("guard", Stage.GUARD, **hooks)])
    assert gateway.providers("handle") == [
        "responses",
        "limits",
        "guard",
        "heartbeat",
        "second",
        "third",
        "vote",
        "fanout",
        "followups",
        "resume",
        "failover",
    ]
    assert gateway.providers("route") == [
        "balance",
        "affinity",
        "slots",
        "fanout",
        "followups",
        "translate",
        "ollama",
        "guard",
        "second",
        "third",
        "resume",
    ]


def test_an_instance_replaces_its_default_and_equal_plugins_are_both_kept():
    @dataclass
    class Twin:
        @hookimpl
        def rewrite(self, call):
            return call

    heartbeat = Heartbeat(interval=1)
    gateway = Gateway(plugins=[heartbeat, Twin(), Twin()])
    assert [p.instance for p in gateway.plugins if p.name == "heartbeat"] == [heartbeat]
    assert gateway.providers("rewrite") == ["responses", "slots", "Twin", "Twin-3"]


async def bare_generator(self, call):
    yield call


@pytest.mark.parametrize(
    ("hooks", "fix"),
    [
        ({"rout": lambda self, call: call}, "there is no hook 'rout'. Did you mean 'route'?"),
        ({"route": lambda self, backend: backend}, "route has no argument 'backend'. Did you mean 'backends'?"),
        ({"route": lambda self, backends=None: backends}, "with no default"),
        ({"handle": bare_generator}, "@asynccontextmanager"),
        ({"admit": lambda self: None}, "only one may"),
        ({"endpoints": lambda self: ["/path"]}, "must return a list of Route"),
        ({"endpoints": lambda self: {}["path"]}, "endpoints raised KeyError('path'), at line "),
        ({"endpoints": lambda self: [APIRoute("/path", lambda: 1)]}, "a Mount of a FastAPI app"),
        ({}, "has no hooks"),
    ],
)
def test_a_wrong_declaration_names_the_plugin_and_the_fix(hooks, fix):
    with pytest.raises(ConfigError) as caught:
        Gateway(plugins=[plugin(**hooks)])
    assert "'mine'" in str(caught.value)
    assert fix in str(caught.value)


@pytest.mark.parametrize("hook", ["authenticate", "rewrite", "handle", "route", "attempt"])
async def test_a_wrong_result_is_a_500_that_names_the_plugin(hook, caplog):
    async with rig(plugins=[plugin(**{hook: lambda self: "wrong"})]) as test:
        assert (await test.chat()).status_code == 500
        await test.idle()
    assert f"plugin 'mine': {hook} must" in caplog.text


class Raiser:
    def __init__(self, where):
        self.where = where

    def at(self, place):
        if place == self.where:
            raise RuntimeError("a private detail")

    @hookimpl
    def authenticate(self):
        self.at("authenticate")
        return Caller("me")

    @hookimpl
    def route(self, backends):
        self.at("route")
        return backends

    @hookimpl
    @asynccontextmanager
    async def attempt(self, call, call_next):
        self.at("before")
        async with call_next(call) as reply:
            self.at("inside")
            yield reply
        self.at("after")


@pytest.mark.parametrize("where", ["authenticate", "route", "before", "inside", "after"])
async def test_a_plugin_that_raises_fails_only_its_own_call_and_frees_its_slot(where, caplog):
    raiser = Raiser(where)
    gc.disable()
    try:
        async with rig(SimulatedServer(slots=1), plugins=[raiser]) as test:
            reply = await test.chat()
            assert reply.status_code == 500
            assert "a private detail" not in reply.text
            await test.idle()
            raiser.where = None
            assert (await test.chat()).status_code == 200
    finally:
        gc.enable()
    assert f"Plugin 'Raiser' failed on call {reply.headers['x-request-id']}" in caplog.text
    assert "a private detail" in caplog.text


async def test_a_plugin_that_raises_in_a_stream_ends_it_with_an_error_event(caplog):
    class Editor:
        @hookimpl
        @asynccontextmanager
        async def handle(self, call, call_next):
            async def edited():
                async for event in reply.events():
                    yield event
                    raise ValueError

            async with call_next(call) as reply:
                yield reply.with_events(edited())

    async with rig(SimulatedServer(answer=Answer(after=2, hold=asyncio.Event())), plugins=[Editor()]) as test:
        assert "Plugin 'Editor' failed" in chunks_of((await test.chat(stream=True)).content)[-1]["error"]["message"]
        await test.idle()


async def test_an_observer_that_raises_harms_nothing(caplog):
    async def later(self):
        raise ValueError

    async with rig(plugins=[plugin("now", observe=lambda self: 1 / 0), plugin("later", observe=later)]) as test:
        assert (await test.chat()).status_code == 200
    assert len(test.records) == 1
    assert all(f"Plugin '{name}' failed to observe" in caplog.text for name in ("now", "later"))


async def test_a_backends_400_survives_a_plugins_task_group():
    @asynccontextmanager
    async def handle(self, call, call_next):
        async with anyio.create_task_group(), call_next(call) as reply:
            yield reply

    async with rig(SimulatedServer(answer=Refusal(400, "no")), plugins=[plugin(handle=handle)]) as test:
        assert (await test.chat()).status_code == 400


async def test_a_plugin_may_answer_with_no_backend():
    @asynccontextmanager
    async def handle(self, call):
        yield Reply.of_events([Event.sse({"a": 1})]) if call.stream else Reply.of_json({"a": 1})

    async with fronting(plugins=[plugin(handle=handle)]) as test:
        assert (await test.chat()).json() == {"a": 1}
        assert (await test.chat(stream=True)).text == 'data: {"a":1}\n\n'


async def test_a_router_cannot_bring_back_what_another_dropped():
    narrow = plugin("narrow", route=lambda self, backends: backends[:1])
    widen = plugin("widen", route=lambda self, call: list(call.gateway.pool))
    async with rig(SimulatedServer(), SimulatedServer(), plugins=[narrow, widen]) as test:
        assert "Plugin 'widen' failed" in (await test.chat()).text


async def test_a_plugin_may_provide_admit():
    @asynccontextmanager
    async def admit(self, backends):
        yield Lease(backends[-1], reason="last")

    async with rig(SimulatedServer(), SimulatedServer(), plugins=[*off("slots"), plugin(admit=admit)]) as test:
        assert (await test.chat()).headers["x-llmgate-backend"] == "b"
        assert test.records[0].attempts[0].reason == "last"


def routes(self):
    async def who(request):
        return JSONResponse(request.user.name)

    return [
        Route("/who", who),
        Endpoint(Route("/admin", who, methods=["GET", "POST"]), "admins"),
        Endpoint(Route("/public", who), "anyone"),
        ModelRoute("/v1/classify", "classify", upstream="/v1/score"),
    ]


async def test_endpoints_are_for_callers_admins_or_anyone():
    auth = {"use": "auth", "keys": [{"name": "web", "key": "w"}, {"name": "root", "key": "r", "admin": True}]}
    async with rig(plugins=[auth, plugin(endpoints=routes)]) as test:
        for key, expected in {"": [401, 401, 200], "w": [200, 403, 200], "r": [200, 200, 200]}.items():
            replies = [
                await test.client.get(path, headers={"x-api-key": key}) for path in ("/who", "/admin", "/public")
            ]
            assert [reply.status_code for reply in replies] == expected
        assert replies[0].json() == "root"
    async with rig(plugins=[plugin(endpoints=routes)]) as test:
        assert [(await test.client.request(method, "/admin")).status_code for method in ("GET", "POST")] == [200, 403]
        assert (await test.client.post("/classify", json={"model": "sim"})).status_code == 200
        assert test.records[0].attempts[0].backend == "a"


async def test_a_record_has_attempts_timings_and_usage():
    first, second = SimulatedServer(answer=Refusal(500)), SimulatedServer(prefill_rate=1000)
    async with rig(first, second) as test:
        await test.chat("one two three")
        record = test.records[0]
    assert [(a.backend, a.status, a.outcome) for a in record.attempts] == [("a", 500, "failed"), ("b", 200, "ok")]
    assert (record.caller, record.model, record.backend, record.status) == ("anonymous", "sim", "b", 200)
    assert record.usage.prompt_tokens == 4
    assert record.usage.completion_tokens == 9
    assert record.usage.estimated is False
    assert 0 < record.attempts[1].prefill <= record.first_event <= record.duration


async def test_usage_that_a_backend_does_not_give_is_estimated_even_after_a_hang_up():
    server = SimulatedServer(kind="vllm")
    async with rig(server) as test:
        await test.chat(stream=True)
        server.script(Answer(" ".join(map(str, range(20))), after=10, hold=asyncio.Event()))
        async with test.stream() as reply:
            await read_until(reply.aiter_lines(), '" 9"')
        await until(lambda: len(test.records) == 2)
        await test.idle()
    assert [(r.outcome, r.usage.estimated) for r in test.records] == [("ok", False), ("cancelled", True)]
    assert test.records[1].usage.completion_tokens == 10


async def test_code_in_the_process_submits_calls_as_a_caller():
    auth = {"use": "auth", "keys": [{"name": "job", "key": "k", "models": ["sim"]}]}
    async with rig(SimulatedServer(["sim", "other"]), plugins=[auth]) as test:
        (caller,) = await test.gateway.callers("job")
        assert await test.gateway.callers("revoked") == []
        body, claim = chat_body(stream=True), Claim(background=True)
        async with test.gateway.submit("/v1/chat/completions", body, caller=caller, claim=claim) as reply:
            assert text_of(b"".join([event.raw async for event in reply.events()])) == DEFAULT_ANSWER
        with pytest.raises(GatewayError, match="may not use"):
            async with test.gateway.submit("/v1/chat/completions", chat_body(model="other"), caller=caller):
                pass
        with pytest.raises(KeyError):
            async with test.gateway.submit("/v1/chat/completions", body):
                raise KeyError
        await test.idle()
    assert [(r.caller, r.status) for r in test.records] == [("job", 200), ("job", 403), ("anonymous", 499)]


async def test_a_drain_takes_no_more_background_work():
    hold = asyncio.Event()

    async def work(gateway):
        async with gateway.submit("/v1/chat/completions", chat_body(), claim=Claim(background=True)) as reply:
            return reply.status

    async with rig(SimulatedServer(answer=Answer(hold=hold))) as test:
        running = asyncio.create_task(work(test.gateway))
        await until(lambda: test.servers[0].active)
        draining = asyncio.create_task(test.gateway.drain(60))
        with pytest.raises(GatewayError, match="shutting down"):
            await asyncio.create_task(work(test.gateway))
        hold.set()
        await draining
        assert (await running, await work(test.gateway)) == (200, 200)


async def test_backends_must_be_a_list_of_them():
    class Careless:
        @hookimpl
        def backends(self):
            return ["http://localhost:8080"]

    with pytest.raises(ConfigError, match="backends must return a list of Backend"):
        await Gateway(plugins=[Careless()]).foresee()
    with pytest.raises(ConfigError, match=r"'mine': backends raised KeyError\('url'\), at line \d+ of .*test_plugins"):
        await Gateway(plugins=[plugin(backends=lambda self: {}["url"])]).foresee()


async def test_a_waiting_call_takes_a_backend_that_a_plugin_adds():
    hold = asyncio.Event()
    async with rig(SimulatedServer(slots=1, answer=Answer(hold=hold))) as test:
        first, second = (asyncio.create_task(test.chat(text)) for text in "ab")
        await queue_reaches(test.gateway, 1)
        test.gateway.pool.add(Backend(name="new", app=SimulatedServer()))
        done, running = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        assert done.pop().result().headers["x-llmgate-backend"] == "new"
        test.gateway.pool.remove(test.gateway.pool.get("a"))
        hold.set()
        assert (await running.pop()).status_code == 200
        await until(lambda: not test.sockets[0].connections)


async def test_a_cold_backend_is_listed_and_started_in_attempt():
    def attempt(self, call, backend, call_next):
        call.gateway.pool.set_state(backend, State.READY)
        return call_next(call)

    async with fronting(plugins=[plugin(attempt=attempt)]) as test:
        backend = test.gateway.pool.add(Backend(app=SimulatedServer(slots=3), models=["sim"]), State.COLD)
        assert len((await test.client.get("/v1/models/available")).json()["data"]) == 1
        assert backend.slots is None
        assert (await test.chat()).status_code == 200
        await until(lambda: backend.slots == 3)


def test_an_authenticate_that_lacks_its_mark_does_not_leave_the_gateway_open():
    class Login:
        @hookimpl
        def status(self):
            return {}

        def authenticate(self, call):
            return None

    with pytest.raises(ConfigError, match=r"Put @hookimpl above its authenticate\(\)"):
        Gateway(plugins=[Login()])


@pytest.mark.parametrize("wrong", ["a warning", True])
async def test_a_hook_that_owes_a_list_is_named_when_it_gives_none(wrong):
    class Login:
        @hookimpl
        def authenticate(self):
            return None

        @hookimpl
        def callers(self):
            return wrong

        @hookimpl
        def check(self):
            return wrong

    gateway = Gateway(plugins=[Login()])
    assert await gateway.check() == ["Login: check must return a list of strings."]
    with pytest.raises(ConfigError, match="'Login': callers must return a list of Caller"):
        await gateway.callers()


async def test_an_endpoint_may_be_a_mounted_fastapi_app():
    def double(number: int):
        return 2 * number

    mount = Mount("/mine", FastAPI(routes=[APIRoute("/double", double)]))
    async with rig(plugins=[plugin(endpoints=lambda self: [mount])]) as test:
        assert (await test.client.get("/mine/double?number=21")).json() == 42
