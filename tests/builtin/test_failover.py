"""The failure table, row by row, on real sockets."""

import asyncio
import errno
import socket

import openai
import pytest

from benchmarks.processes import free_port
from llmgate import Failure, State, hookimpl
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, rig, serve, until
from tests.support import HELLO, chunks_of, fronting, http_reply, off, raw_server, text_of

NO_PAUSE = {"use": "failover", "pause": 0}


class InOrder:
    @hookimpl
    def route(self, backends):
        return sorted(backends, key=lambda backend: backend.name)


def tried(record):
    return [(attempt.backend, attempt.failure) for attempt in record.attempts]


async def test_a_dead_server_is_evicted_once_loses_no_call_and_is_readmitted():
    doomed = SimulatedServer(slots=8, answer=Answer(hold=asyncio.Event()))
    async with rig(doomed, SimulatedServer(), plugins=[InOrder(), {"use": "health", "retry_interval": 0.02}]) as test:
        backend = test.gateway.pool.get("a")
        calls = asyncio.gather(*(test.chat(str(i), stream=i % 2 == 0) for i in range(8)))
        await until(lambda: doomed.active == 8)
        await test.sockets[0].kill()
        assert {(reply.status_code, reply.headers["x-llmgate-backend"]) for reply in await calls} == {(200, "b")}
        assert (backend.state, backend.evictions, list(backend.models)) == (State.DOWN, 1, ["sim"])

        doomed.answer = "back"
        await test.sockets[0].start()
        await until(lambda: backend.state is State.READY)
        assert (await test.chat("new")).headers["x-llmgate-backend"] == "a"


async def test_servers_that_were_already_dead_cost_no_retries():
    async with rig(*(SimulatedServer() for _ in range(5)), plugins=[InOrder()]) as test:
        for served in test.sockets[:4]:
            await served.kill()
        await asyncio.sleep(0.05)  # The gateway sees its idle sockets close.
        assert (await test.chat()).headers["x-llmgate-backend"] == "e"


async def test_with_no_prober_the_pool_readmits_a_backend_itself():
    async with rig((SimulatedServer(), {"models": ["sim"]}), plugins=off("health")) as test:
        test.servers[0].script(Answer(fault="die"))
        assert (await test.chat()).status_code == 502
        await until(lambda: test.gateway.pool.get("a").state is State.READY)


async def test_nothing_is_replayed_once_the_answer_has_begun():
    async with rig(SimulatedServer(answer=Answer(after=2, fault="die")), SimulatedServer()) as test:
        reply = await test.chat(stream=True)
        assert (text_of(reply.content), chunks_of(reply.content)[-1]["error"]["code"]) == ("This is", "backend_died")
        assert (test.gateway.pool.get("a").state, len(test.servers[1].requests)) == (State.DOWN, 0)


async def test_a_call_stops_once_two_backends_have_died_under_it():
    async with rig(
        *(SimulatedServer(answer=Answer(fault="die")) for _ in range(3)), plugins=[{"use": "failover", "retries": 9}]
    ) as test:
        for server in test.servers:  # On a reused socket, the first reset would be taken for staleness.
            server.script(Answer(fault="die"))
        reply = await test.chat()
        assert (reply.status_code, reply.headers["x-should-retry"]) == (502, "false")
        assert [backend.state for backend in test.gateway.pool] == [State.DOWN, State.DOWN, State.READY]


async def first_try_through(first, expected_state):
    async with serve(SimulatedServer(), lifespan="off") as spare:
        backends = [{"name": "a", "models": ["sim"], **first}, {"name": "b", "url": spare.url, "models": ["sim"]}]
        async with fronting(*backends, plugins=[InOrder(), *off("health")]) as test:
            assert (await test.chat()).status_code == 200
            backend = test.gateway.pool.get("a")
            assert (backend.state, backend.evictions) == (expected_state, expected_state is State.DOWN)
            return test.records[0].attempts[0].failure


@pytest.mark.parametrize("transport", ["direct", "httpx"])
async def test_a_name_that_does_not_resolve_is_our_paths_fault(transport, monkeypatch):
    def resolve(host, *arguments, **options):
        if host in ("gpu.test", b"gpu.test"):
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return real(host, *arguments, **options)

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert await first_try_through({"url": "gpu.test", "transport": transport}, State.BACKED_OFF) is Failure.PATH


@pytest.mark.parametrize("transport", ["direct", "httpx"])
async def test_our_own_file_limit_is_our_paths_fault(transport, monkeypatch):
    def connect(self, address):
        if address[1] == port:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(self, address)

    with socket.create_server(("127.0.0.1", 0)) as held:  # Or the other backend could be given the same port.
        port, real = held.getsockname()[1], socket.socket.connect
        monkeypatch.setattr(socket.socket, "connect", connect)
        first = {"url": f"127.0.0.1:{port}", "transport": transport}
        assert await first_try_through(first, State.BACKED_OFF) is Failure.PATH


async def test_a_proxy_that_is_down_is_our_paths_fault():
    first = {"url": f"127.0.0.1:{free_port()}", "proxy": f"127.0.0.1:{free_port()}"}
    assert await first_try_through(first, State.BACKED_OFF) is Failure.PATH


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("status", "header", "state"),
    [
        (502, b"", State.BACKED_OFF),
        (407, b"", State.BACKED_OFF),
        (503, b"x-squid-error: ERR_DNS_FAIL 0\r\n", State.BACKED_OFF),
        (503, b"x-squid-error: ERR_CONNECT_FAIL 111\r\n", State.DOWN),
        (502, b"proxy-status: p; error=connection_refused\r\n", State.DOWN),
    ],
)
async def test_a_server_behind_a_proxy_is_evicted_only_if_the_proxy_says_it_refused(scheme, status, header, state):
    async def proxy(wire):
        await wire.request()
        await wire.send(http_reply(b"", status, header))

    async with raw_server(proxy) as url:
        await first_try_through({"url": f"{scheme}://127.0.0.1:{free_port()}", "proxy": url}, state)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_backend_is_left_alone_for_as_long_as_it_asks(status):
    async with rig(SimulatedServer(), SimulatedServer(), plugins=[InOrder()]) as test:
        test.servers[0].script(Refusal(status, headers={"retry-after": "1"}))
        began = asyncio.get_running_loop().time()
        assert [(await test.chat(str(i))).headers["x-llmgate-backend"] for i in range(2)] == ["b", "b"]
        await until(lambda: test.gateway.pool.get("a").state is State.READY)
        assert asyncio.get_running_loop().time() - began > 0.99


async def test_the_last_backend_stays_usable_while_backed_off():
    async with rig() as test:
        test.servers[0].script(Refusal(429, "slow down", {"retry-after": "60"}))
        reply = await test.chat()
        assert reply.status_code == 429
        assert reply.headers["retry-after"] == "60"
        assert "slow down" in reply.text
        assert (await test.chat()).status_code == 200


async def test_a_backend_that_refuses_at_once_gets_rare_trials_and_comes_back():
    async with rig(SimulatedServer(answer=Refusal(503)), SimulatedServer()) as test:
        assert {(await test.chat(str(i))).status_code for i in range(50)} == {200}
        assert len(test.servers[0].requests) <= 4
        test.servers[0].answer = "back"
        await until(lambda: test.gateway.pool.get("a").state is State.READY)
        assert (await test.chat("new")).headers["x-llmgate-backend"] == "a"


@pytest.mark.parametrize("status", [401, 402, 404, 408])
async def test_a_fault_in_our_settings_is_tried_elsewhere_noted_and_at_last_502(status, caplog):
    async with rig(SimulatedServer(answer=Refusal(status)), SimulatedServer(), plugins=[InOrder()]) as test:
        assert (await test.chat()).status_code == 200
        backend = test.gateway.pool.get("a")
        assert backend.state == State.READY
        assert str(status) in backend.note
        assert backend.note in caplog.text
        test.servers[1].answer = Refusal(status)
        assert (await test.chat()).status_code == 502
        assert len(test.records[1].attempts) == 2


@pytest.mark.parametrize("count", [1, 2, 4])
async def test_two_retries_are_exactly_three_tries_even_through_an_sdk(count):
    async with rig(*(SimulatedServer(answer=Refusal(500, "boom")) for _ in range(count)), plugins=[NO_PAUSE]) as test:
        async with openai.AsyncOpenAI(base_url=test.url, api_key="k") as sdk:
            for _ in range(4):
                with pytest.raises(openai.InternalServerError, match="boom"):
                    await sdk.chat.completions.create(model="sim", messages=HELLO)
        assert sum(len(server.requests) for server in test.servers) == 4 * 3
        assert {backend.state for backend in test.gateway.pool} == {State.READY}


@pytest.mark.parametrize("step", [Refusal(500), Answer(delay=60)])
async def test_a_backend_is_suspect_only_when_others_succeed_where_it_fails(step):
    async with rig(
        (SimulatedServer(answer=step), {"first_byte_timeout": 0.1}), SimulatedServer(), plugins=[InOrder()]
    ) as test:
        states = []
        for number in range(3):
            assert (await test.chat(str(number))).status_code == 200
            states.append(test.gateway.pool.get("a").state)
        assert states == [State.READY, State.READY, State.BACKED_OFF]


async def test_oversized_prompts_are_not_retried_and_evict_nobody():
    async with rig(SimulatedServer(context=10), SimulatedServer(context=10)) as test:
        replies = [await test.chat("word " * 20) for _ in range(20)]
        assert {(reply.status_code, "exceeds the available context" in reply.text) for reply in replies} == {
            (400, True)
        }
        assert {len(record.attempts) for record in test.records} == {1}
        assert (await test.chat()).status_code == 200


async def test_an_oversized_prompt_goes_on_only_to_a_larger_context_or_a_fallback():
    servers = [SimulatedServer(context=size) for size in (10, 10, 50)] + [SimulatedServer(["long"], context=500)]
    async with rig(*servers, plugins=[InOrder(), {"use": "failover", "fallbacks": {"sim": ["long"]}}]) as test:
        assert [(await test.chat("word " * size)).json()["model"] for size in (20, 200)] == ["sim", "long"]
    assert tried(test.records[0]) == [("a", Failure.OVERFLOW), ("c", None)]
    assert [name for name, _ in tried(test.records[1])] == ["a", "c", "d"]


@pytest.mark.parametrize("status", [400, 409, 413, 422])
async def test_any_other_4xx_is_passed_on_as_it_is(status):
    async with rig(SimulatedServer(kind="sglang", answer=Refusal(status, "no")), SimulatedServer()) as test:
        reply = await test.chat()
        assert reply.json() == {"object": "error", "message": "no", "type": "invalid_request_error", "code": status}
        assert (reply.status_code, tried(test.records[0])) == (status, [("a", Failure.REJECTED)])


async def test_fallbacks_go_in_order_within_what_the_caller_may_use():
    auth = {"use": "auth", "keys": [{"name": "web", "key": "k", "models": ["sim", "absent", "small", "tiny"]}]}
    failover = {"use": "failover", "fallbacks": {"sim": ["secret", "absent", "small", "tiny"]}}
    async with rig(
        SimulatedServer(answer=Refusal(500)), SimulatedServer(["secret", "small", "tiny"]), plugins=[auth, failover]
    ) as test:
        for _ in range(2):
            reply = await test.chat(headers={"x-api-key": "k"})
            assert (reply.json()["model"], reply.json()["choices"][0]["message"]["content"]) == (
                "small",
                DEFAULT_ANSWER,
            )
            await test.sockets[0].kill()
    assert (test.records[0].requested_model, test.records[0].model) == ("sim", "small")


async def test_a_fallback_never_uses_what_a_router_dropped():
    prefix = {"use": "prefix", "rules": [{"match": "local/", "tags": {"site": "here"}}]}
    failover = NO_PAUSE | {"fallbacks": {"sim": ["hosted"]}}
    servers = (SimulatedServer(answer=Refusal(500)), {"tags": {"site": "here"}}), SimulatedServer(["hosted"])
    async with rig(*servers, plugins=[prefix, failover]) as test:
        assert ((await test.chat(model="local/sim")).status_code, len(test.servers[1].requests)) == (500, 0)


async def test_a_fallback_that_is_absent_does_not_hide_the_first_cause():
    async with rig(plugins=[{"use": "failover", "fallbacks": {"sim": ["absent"]}}]) as test:
        test.gateway.pool.set_state(test.gateway.pool.get("a"), State.DRAINING)
        reply = await test.chat()
        assert reply.status_code == 503
        assert "'sim' is live (draining)" in reply.text
        assert await test.gateway.check() == ["failover: no backend has the fallback 'absent'."]


async def test_a_fallback_that_is_down_does_not_cost_the_first_model_its_retry():
    (first := SimulatedServer()).script(Refusal(503))
    async with rig(first, SimulatedServer(["small"]), plugins=[NO_PAUSE | {"fallbacks": {"sim": ["small"]}}]) as test:
        await test.chat(model="small")
        await test.sockets[1].kill()
        assert (await test.chat()).json()["model"] == "sim"
        await test.idle()
        assert "fallback" not in test.records[-1].notes


async def test_small_contexts_do_not_use_up_the_retries():
    async with rig(*(SimulatedServer(context=size) for size in (10, 20, 30, 4000))) as test:
        assert (await test.chat("word " * 50)).headers["x-llmgate-backend"] == "d"
        assert [attempt.failure for attempt in test.records[0].attempts] == ["overflow"] * 3 + [None]
