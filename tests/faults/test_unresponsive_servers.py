"""A server that cannot answer gets no calls."""

import asyncio
import signal
import sys

import pytest
from starlette.responses import JSONResponse

from benchmarks.processes import Process, free_port, running
from llmgate import State
from llmgate.testing import Answer, SimulatedServer, rig, until
from tests.faults.mocks import Mock, completion, mocked, refusal, said
from tests.support import fronting, hang_up

QUICK = {"use": "health", "interval": 0.05, "retry_interval": 0.05, "timeout": 0.5}
SIMULATED = """
import sys, uvicorn
from llmgate.testing import SimulatedServer
uvicorn.run(SimulatedServer(slots=64), port=int(sys.argv[1]), lifespan="off", log_level="error")
"""


async def test_new_calls_avoid_a_frozen_server_though_it_always_has_one():
    ports = free_port(), free_port()
    with (
        running(Process([sys.executable, "-c", SIMULATED, str(ports[0])], ports[0])) as frozen,
        running(Process([sys.executable, "-c", SIMULATED, str(ports[1])], ports[1])) as well,
    ):
        for server in (frozen, well):
            await asyncio.to_thread(server.wait_for, "/health")
        async with fronting(frozen.url, well.url, plugins=[QUICK]) as test:
            backend, _ = test.gateway.pool
            frozen.family[0].send_signal(signal.SIGSTOP)
            caught = [asyncio.create_task(test.chat(f"Early {number}")) for number in range(4)]
            await until(lambda: backend.in_flight and backend.state is not State.READY)
            later = await asyncio.gather(*(test.chat(f"Late {number}") for number in range(20)))
            assert {reply.headers["x-llmgate-backend"] for reply in later} == {"backend-2"}
            frozen.family[0].send_signal(signal.SIGCONT)
            assert [reply.status_code for reply in await asyncio.gather(*caught)] == [200] * 4  # None was cut.
            await until(lambda: backend.state is State.READY)


def stop_listening(socket):
    """As vLLM does on SIGTERM: it takes no new connection, and keeps those that have calls."""
    for listener in socket._server.servers:
        listener.close()
    for connection in list(socket._server.server_state.connections):
        connection.shutdown()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("winner", ["a", "b"])
async def test_a_call_on_a_server_that_went_down_is_also_tried_elsewhere(winner, stream):
    holds = {name: asyncio.Event() for name in "ab"}
    servers = [SimulatedServer(kind="vllm", answer=Answer(f"From{name}", hold=holds[name])) for name in "ab"]
    async with rig(*servers, plugins=[QUICK, {"use": "failover", "grace": 0.05}]) as test:
        call = asyncio.create_task(test.chat(stream=stream))
        await until(lambda: servers[0].active)
        stop_listening(test.sockets[0])
        await until(lambda: servers[1].active)
        holds[winner].set()
        assert f"From{winner}" in (await call).text
        await test.idle()
        (record,) = test.records
        assert {a.backend: a.outcome for a in record.attempts} == {n: "ok" if n == winner else "failed" for n in "ab"}
        assert (record.outcome, record.usage.estimated) == ("ok", False)


async def test_a_second_try_that_is_stuck_too_is_tried_again():
    servers = [SimulatedServer(kind="vllm", answer=Answer(hold=asyncio.Event())) for _ in range(2)]
    async with rig(*servers, SimulatedServer(), plugins=[QUICK, {"use": "failover", "grace": 0.05}]) as test:
        test.gateway.pool.set_state(last := test.gateway.pool.get("c"), State.DRAINING)
        call = asyncio.create_task(test.chat())
        for server in servers:
            await until(lambda server=server: server.active)
            server.loading = True
        test.gateway.pool.set_state(last, State.READY)
        assert (await call).headers["x-llmgate-backend"] == "c"
        await test.idle()
        assert [attempt.outcome for attempt in test.records[0].attempts] == ["failed", "failed", "ok"]


async def test_silence_alone_sends_no_call_to_an_overflow_backend():
    async with rig(SimulatedServer(), (SimulatedServer(), {"overflow_after": 60})) as test:
        test.gateway.pool.set_state(test.gateway.pool.get("a"), State.SILENT)
        assert (await test.chat()).headers["x-llmgate-backend"] == "a"


@pytest.mark.parametrize(
    ("status", "message"), [(429, "You exceeded your current quota."), (400, "Bad input: 'Invalid API key?'")]
)
async def test_geminis_rate_limit_and_a_quoted_prompt_are_no_failure_of_the_account(status, message):
    async with mocked(Mock(refusal(status, message)), plugins=[{"use": "failover", "retries": 0}]) as test:
        assert (await test.chat("Invalid API key?")).status_code == status


async def test_a_hang_up_ends_both_tries():
    servers = [SimulatedServer(kind="vllm", answer=Answer(hold=asyncio.Event())) for _ in range(2)]
    async with rig(*servers, plugins=[QUICK, {"use": "failover", "grace": 0.05}]) as test:
        call = asyncio.create_task(test.chat())
        await until(lambda: servers[0].active)
        stop_listening(test.sockets[0])
        await until(lambda: servers[1].active)
        await hang_up(call)
        await test.idle()
        assert [server.hang_ups for server in servers] == [1, 1]


@pytest.mark.parametrize(
    ("owner", "path", "unable", "able"),
    [
        ("vllm", "/health", JSONResponse({}, 503), {}),
        ("vllm", "/is_sleeping", {"is_sleeping": True}, {"is_sleeping": False}),
        ("vllm", "/is_paused", {"is_paused": True}, {"is_paused": False}),
        ("sglang", "/ready", JSONResponse({}, 503), {}),
    ],
)
async def test_a_server_is_out_until_it_can_serve(owner, path, unable, able):
    server, probes = Mock(owner=owner, pages={path: able}), []

    async def counting(scope, receive, send):
        probes.append(scope["path"])
        await server(scope, receive, send)

    counting.options = {}
    async with mocked(counting, plugins=[QUICK]) as test:
        (backend,), states = test.gateway.pool, []
        server.pages[path] = unable
        await until(lambda: not backend.live, 3)
        test.gateway.pool.watch(lambda changed: states.append(changed.state))
        seen = probes.count("/v1/models")
        await until(lambda: probes.count("/v1/models") >= seen + 3)
        assert (State.READY in states, (await test.chat()).status_code) == (False, 503)
        server.pages[path] = able
        await until(lambda: backend.live)


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [
        (400, "Your credit balance is too low to access the API (org-SECRET123).", None),
        (400, "API key not valid. Please pass a valid API key for org-SECRET123.", None),
        (403, "Project `proj_SECRET123` does not have access to model `sim`", "model_not_found"),
        (413, "Request too large for model `sim` in organization `org_SECRET123` on tokens per minute (TPM)", None),
        (429, "You exceeded your current quota, org-SECRET123.", "insufficient_quota"),
    ],
)
async def test_a_failure_of_the_gateways_account_is_not_the_callers(status, message, code, caplog):
    broke = Mock(refusal(status, message, code=code))
    async with mocked(broke, Mock()) as test:
        assert said(await test.chat()) == "Fine."
        assert "account" in test.gateway.pool.get("a").note
    async with mocked(broke) as test:
        reply = await test.chat()
        assert (reply.status_code, "SECRET" in reply.text + caplog.text) == (502, False)


async def test_a_refusal_of_the_callers_content_stays_the_callers():
    async with mocked(Mock(refusal(403, "Your input was flagged for violence.")), other := Mock()) as test:
        reply = await test.chat()
        assert (reply.status_code, "flagged" in reply.text, other.requests) == (403, True, [])


async def test_a_hosted_apis_limit_for_one_model_pauses_only_that_model():
    limited = JSONResponse(
        {"error": {"message": "Limit reached in organization org-SECRET123."}}, 429, {"retry-after": "3600"}
    )
    first = Mock(lambda body: limited if body["model"] == "busy" else completion(), models=["busy", "sim"])
    async with mocked(first, Mock(models=["busy", "sim"])) as test:
        await test.chat(model="busy")
        for model, backends in (("busy", {"b"}), ("sim", {"a", "b"})):
            replies = [await test.chat(f"Number {number}", model=model) for number in range(4)]
            assert {reply.headers["x-llmgate-backend"] for reply in replies} == backends
        assert [body["model"] for body in first.bodies].count("busy") == 1
    async with mocked(first) as test:
        reply = await test.chat(model="busy")
        assert (reply.status_code, "SECRET" in reply.text) == (429, False)


async def test_a_ballot_whose_server_is_drained_goes_on_elsewhere():
    hold = asyncio.Event()
    servers = [SimulatedServer(slots=1, answer=Answer("Same", hold=hold)) for _ in range(4)]
    async with rig(*servers, plugins=["vote"]) as test:
        call = asyncio.create_task(test.chat(n=2, redundancy=2))
        await until(lambda: sum(server.active for server in servers) == 2)
        for backend in [backend for backend in test.gateway.pool if backend.in_flight]:
            test.gateway.pool.set_state(backend, State.DRAINING)
        hold.set()
        reply = await call
        assert (said(reply), len(reply.json()["choices"]), reply.headers["x-llmgate-vote"]) == ("Same", 2, "2/2")
