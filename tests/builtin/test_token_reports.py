"""What a server says of its load, and what the gateway then shows."""

import asyncio
import logging

import pytest
from starlette.responses import PlainTextResponse

from llmgate import Backend, Gateway, Load
from llmgate.backends.kinds.vllm_metrics import read_loads
from llmgate.testing import Answer, Hardware, Refusal, SimulatedServer, chat_body, rig, until
from tests.builtin.batching import pool, server, text, virtual

OLDER_PAGE = b"""# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{engine="1",model_name="a \\"b\\""} 3.0
vllm:num_requests_running{engine="0",model_name="a \\"b\\""} 2.0
vllm:num_requests_waiting{engine="0",model_name="a \\"b\\""} 1.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:gpu_cache_usage_perc{engine="0",model_name="a \\"b\\""} 0.25
vllm:gpu_cache_usage_perc{engine="1",model_name="a \\"b\\""} NaN
vllm:cache_config_info{block_size="16",enable_prefix_caching="False",kv_cache_size_tokens="None",num_gpu_blocks="200"} 1
"""


def test_an_older_vllms_blocks_are_shared_out_over_its_ranks():
    assert read_loads(OLDER_PAGE) == [
        Load(running=2, waiting=1, kv_tokens=1600, kv_used=0.25, caches=False),
        Load(running=3, waiting=0, kv_tokens=1600, caches=False),
    ]


@pytest.mark.parametrize(
    "page", [b"", b"<html>Sign in</html>", b"vllm:num_requests_running{ what", b"vllm:num_requests_running \xff"]
)
@virtual
async def test_a_page_of_metrics_that_cannot_be_read_stops_no_call(page, caplog):
    one = server()

    async def app(scope, receive, send):
        await (PlainTextResponse(page) if scope["path"] == "/metrics" else one)(scope, receive, send)

    async with pool(app) as test:
        assert all(call.attempt.outcome == "ok" for call in await test.flood(10))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("stream", [True, False])
@virtual
async def test_a_load_balancer_in_front_of_several_servers_is_kept_busy(stream):
    seconds = []
    for tokens in (False, True):
        behind, turns = [server(prefill_rate=10_000) for _ in range(4)], {}

        async def balancer(scope, receive, send, behind=behind, turns=turns):
            turns[scope["path"]] = turn = turns.get(scope["path"], 0) + 1
            await behind[turn % 4](scope, receive, send)

        async with pool(balancer, plugins=[{"use": "slots", "tokens": tokens}]) as test:
            seconds.append(max(call.whole for call in await test.flood(300, 3000, stream=stream, max_tokens=30)))
    assert seconds[1] < 1.25 * seconds[0]


@pytest.mark.parametrize("stream", [True, False])
@virtual
async def test_a_distant_server_is_kept_busy(stream):
    seconds = []
    for tokens in (False, True):
        one = server(prefill_rate=40_000, kv_tokens=900_000)

        async def distant(scope, receive, send, one=one):
            await asyncio.sleep(0.3)
            await one(scope, receive, send)

        async with pool(distant, plugins=[{"use": "slots", "tokens": tokens}]) as test:
            seconds.append(max(call.whole for call in await test.flood(200, 3000, stream=stream, max_tokens=30)))
    assert seconds[1] < 1.15 * seconds[0]


@virtual
async def test_a_reload_that_turns_tokens_off_sends_the_waiting_calls_on(tmp_path):
    (path := tmp_path / "llmgate.toml").write_text("")
    one = server()
    gateway = Gateway.from_toml(path, backends=[Backend(app=one)])

    async def ask(number):
        async with gateway.submit("/v1/chat/completions", chat_body(text(number, 2000))) as reply:
            return reply.status

    async with gateway.lifespan():
        calls = asyncio.gather(*map(ask, range(30)))
        for options, all_sent in (("patience = 2", False), ("tokens = false", True)):
            path.write_text(f'[[plugins]]\nuse = "slots"\n{options}')
            await gateway.reload()
            await asyncio.sleep(5)
            assert (len(one.requests) == 30) == all_sent
        assert set(await calls) == {200}


async def test_tokens_in_use_and_the_reason_for_a_wait_are_shown(caplog):
    caplog.set_level(logging.INFO, "llmgate.calls")
    hardware = Hardware(prefill_rate=1e6, step_seconds=0.01, kv_tokens=10_000)
    async with rig(SimulatedServer(kind="vllm", hardware=hardware, answer=Answer("word " * 3000))) as test:
        async with test.stream(text("first", 6000)):
            await until(lambda: any(load.kv_used for load in test.gateway.pool.get("a").loads))
            second = asyncio.ensure_future(test.chat(text("second", 6000), max_tokens=1))
            await until(lambda: test.gateway.waiting)
            steps = await test.gateway.explain("/v1/chat/completions", chat_body(text("third", 6000)))
            metrics = (await test.client.get("/metrics")).text
            (backend,) = (await test.client.get("/admin/status")).json()["backends"]
        await second
        await test.idle()
        listed, counted = (await test.client.get("/admin/calls")).json(), (await test.client.get("/metrics")).text
    assert "for memory" in next(effect for step, _, effect in steps if step == "predict")
    assert 'llmgate_kv_tokens_in_use{backend="a",rank="0"} 9008.0' in metrics
    assert (backend["tokens_in_use"], backend["kv_tokens"]) == (9008, 10_000)
    assert listed["data"][0]["waited_for"] == "memory"
    assert 'llmgate_waits_total{model="sim",reason="memory"} 1.0' in counted
    assert "waited_for=memory" in caplog.text


@pytest.mark.parametrize("seconds", [1, 60])
@virtual
async def test_the_ranks_caches_are_remembered_while_the_metrics_fail(seconds):
    one, failing = server(ranks=4), False

    async def app(scope, receive, send):
        await (PlainTextResponse("", 500) if failing and scope["path"] == "/metrics" else one)(scope, receive, send)

    async with pool(app) as test:
        first = await test.ask(document := text("document", 5000))
        failing = True
        await asyncio.sleep(seconds + 2)
        failing = False
        await asyncio.sleep(3)
        second = await test.ask(document, "Yes.", "Why?")
    assert second.attempt.rank == first.attempt.rank
    assert "cached" in second.attempt.reason


@virtual
async def test_a_vllm_that_refuses_the_salt_is_served_without_it(caplog):
    refusal = Refusal(400, "Parameter 'cache_salt' is not supported with this instance of vLLM, which uses engine V0.")
    one = SimulatedServer(kind="vllm", answer=lambda body: refusal if "cache_salt" in body else "Fine.")
    async with pool(one) as test:
        await test.ask("Hello"), await test.ask("Again")
    assert caplog.text.count("callers share its cache") == 1
    assert ["cache_salt" in request.json for request in one.requests] == [True, False, False]


@virtual
async def test_a_clients_salt_is_replaced_on_a_path_that_is_passed_through():
    async with pool(one := server()) as test:
        await test.ask("Hello")
        salt = one.requests[0].json["cache_salt"]
        await test.ask("Hello", caller="eve", path="/tokenize", stream=False, cache_salt=salt)
    assert one.requests[1].json["cache_salt"] != salt
