"""What the core does for a plugin that is written from the docs."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from llmgate import BackendError, Failure, Gateway, GatewayError, Lease, ModelRoute, Retry, Stage, hookimpl
from llmgate.protocol import OPENAI
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, check_plugin, rig, until
from tests.support import off, text_of


class TakesTheFirst:
    @hookimpl
    @asynccontextmanager
    async def admit(self, backends):
        yield Lease(backends[0])


async def test_an_admit_that_takes_the_first_backend_does_not_overflow():
    spare = SimulatedServer()
    async with rig(
        (spare, {"overflow_after": 60}), SimulatedServer(), plugins=[*off("slots"), TakesTheFirst()]
    ) as test:
        assert [(await test.chat(f"Call {n}")).headers["x-llmgate-backend"] for n in range(4)] == ["b"] * 4


async def test_the_contract_check_finds_an_admit_that_overfills():
    with pytest.raises(AssertionError, match="more calls than it has slots"):
        await check_plugin(TakesTheFirst())


async def test_the_queue_is_reported_whichever_plugin_admits():
    class Holds:
        name, go = "slots", asyncio.Event()

        @hookimpl
        @asynccontextmanager
        async def admit(self, backends):
            await self.go.wait()
            yield Lease(backends[0])

    async with rig(plugins=[Holds()]) as test:
        call = asyncio.create_task(test.chat())
        await until(lambda: test.gateway.waiting)
        assert "llmgate_queue_calls 1.0" in (await test.client.get("/metrics")).text
        assert (await test.client.get("/admin/status")).json()["queue"] == {"anonymous": 1}
        Holds.go.set()
        await call
        assert test.gateway.waiting == set()


@pytest.mark.parametrize("note", [{"dissenters": ["a"]}, "yes", {"asked": "3", "agreed": None, "dissenters": 1}])
async def test_no_note_breaks_the_metrics(note, caplog):
    class Notes:
        @hookimpl
        def rewrite(self, call):
            call.record.notes["vote"] = note
            return call

    async with rig(plugins=[Notes()]) as test:
        await test.chat()
        assert 'status="200"} 1.0' in (await test.client.get("/metrics")).text
    assert [entry for entry in caplog.records if entry.exc_info] == []


@pytest.mark.parametrize("hook", ["handle", "attempt"])
async def test_handle_and_attempt_may_both_suppress_an_error(hook):
    class Suppresses:
        @hookimpl(specname=hook)
        @asynccontextmanager
        async def wrap(self, call, call_next):
            with suppress(BackendError):
                async with call_next(call) as reply:
                    yield reply

    async with rig(
        SimulatedServer(answer=Answer("One two three", after=2, fault="stop")), plugins=[Suppresses()]
    ) as test:
        reply = await test.chat(stream=True)
        assert text_of(reply.content) == "One two"
        assert "error" not in reply.text
    with pytest.raises(AssertionError, match="an error was swallowed"):
        await check_plugin(Suppresses())


async def test_an_attempt_hooks_own_backend_error_is_retried_elsewhere():
    class Distrusts:
        @hookimpl
        def attempt(self, call, backend, call_next):
            if backend.name == "a":
                raise BackendError(Failure.SERVER, "It is not trusted.")
            return call_next(call)

    async with rig(SimulatedServer(), SimulatedServer(), plugins=[Distrusts()]) as test:
        assert (await test.chat()).headers["x-llmgate-backend"] == "b"


async def test_the_contract_check_finds_an_admit_that_ignores_groups():
    class OnlyTheFirst:
        lock = asyncio.Lock()

        @hookimpl
        @asynccontextmanager
        async def admit(self, backends):
            async with self.lock:
                yield Lease(min(backends, key=lambda backend: backend.name))

    with pytest.raises(AssertionError, match="ballots shared a backend"):
        await check_plugin(OnlyTheFirst())


async def test_a_call_that_times_out_in_a_fallbacks_queue_is_not_sent_back_to_the_first_model():
    busy = SimulatedServer(["small"], slots=1, answer=Answer(hold=(hold := asyncio.Event())))
    failover = {"use": "failover", "fallbacks": {"sim": ["small"]}}
    async with rig(
        SimulatedServer(answer=Refusal(500)), busy, plugins=[failover], limits={"wait_seconds": 0.05}
    ) as test:
        running = asyncio.create_task(test.chat(model="small"))
        await until(lambda: busy.active)
        assert (await test.chat()).json()["error"]["code"] == "queue_timeout"
        assert len(test.servers[0].requests) == 1
        hold.set()
        await running


@pytest.mark.parametrize(
    ("retry", "tried"),
    [
        (Retry.NEVER, ["sim"]),
        (Retry.LATER, ["sim"]),
        (Retry.OTHER_MODEL, ["sim", "small"]),
        (Retry.OTHER_BACKEND, ["sim", "sim"]),
        (Retry.OTHER_BACKEND | Retry.OTHER_MODEL, ["sim", "sim", "small"]),
    ],
)
async def test_failover_does_what_an_errors_flags_allow(retry, tried):
    class Relabels:
        @hookimpl
        @asynccontextmanager
        async def attempt(self, call, call_next):
            try:
                async with call_next(call) as reply:
                    yield reply
            except BackendError as error:
                error.retry = retry
                raise

    servers = [SimulatedServer(answer=Refusal(500)), SimulatedServer(answer=Refusal(500)), SimulatedServer(["small"])]
    async with rig(*servers, plugins=[Relabels(), {"use": "failover", "fallbacks": {"sim": ["small"]}}]) as test:
        await test.chat()
        assert [attempt.model for attempt in test.records[0].attempts] == tried


@pytest.mark.parametrize(("retry", "status"), [(None, 429), (Retry.OTHER_MODEL, 200)])
async def test_a_plugins_own_refusal_can_ask_for_a_fallback(retry, status):
    class Rations:
        @hookimpl
        def route(self, call, backends):
            if call.model == "sim":
                raise GatewayError(429, "Not today.", code="rationed", retry=retry)
            return backends

    failover = {"use": "failover", "fallbacks": {"sim": ["small"]}}
    async with rig(SimulatedServer(["sim", "small"]), plugins=[Rations(), failover]) as test:
        assert (await test.chat()).status_code == status


def test_a_plugin_can_sit_just_outside_or_inside_any_stage():
    class Placed:
        def __init__(self, name, stage):
            self.name, self.stage = name, stage

        @hookimpl
        def handle(self, call, call_next):
            return call_next(call)

    plugins = [Placed("inside", Stage.VOTE.after), "vote", Placed("outside", Stage.VOTE.before)]
    assert Gateway([], plugins).providers("handle")[2:7] == ["heartbeat", "outside", "vote", "inside", "fanout"]


async def test_a_plugins_own_route_gets_its_dialects_cap_and_choices():
    class Own:
        @hookimpl
        def endpoints(self):
            return [ModelRoute("/v1/ask", "ask", OPENAI, upstream="/v1/chat/completions")]

        @hookimpl
        def attempt(self, call, call_next):
            return call_next(call.with_max_tokens(2))

    async with rig(plugins=[Own()]) as test:
        assert (await test.client.post("/v1/ask", json=chat_body(n=1000))).status_code == 400
        reply = await test.client.post("/v1/ask", json=chat_body(n=2, max_tokens=50))
        assert reply.json()["usage"]["completion_tokens"] == 4


async def test_a_call_from_before_a_reload_does_not_bring_back_the_old_policy(tmp_path):
    class Pauses:
        go = asyncio.Event()

        @hookimpl
        async def rewrite(self, call):
            await self.go.wait()
            return call

    async def chat():
        async with gateway.submit("/v1/chat/completions", chat_body()) as reply:
            return reply.status

    (path := tmp_path / "llmgate.toml").write_text('plugins = [{ use = "slots", patience = 1 }]')
    gateway = Gateway.from_toml(path, backends=[{"app": SimulatedServer()}], plugins=[Pauses()], open=True)
    async with gateway.lifespan():
        early = asyncio.create_task(chat())
        await asyncio.sleep(0)
        path.write_text('plugins = [{ use = "slots", patience = 9 }]')
        await gateway.reload()
        Pauses.go.set()
        assert await asyncio.gather(chat(), early) == [200, 200]
        assert gateway.stores.kept["slots"].scheduler.policy.patience == 9
