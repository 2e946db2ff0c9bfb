"""Nothing that works directly fails through the gateway."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from llmgate import Backend, Gateway, GatewayMiddleware, State, hookimpl
from llmgate.testing import Answer, SimulatedServer, chat_body, loopback_client, rig, until
from tests.faults.mocks import DONE, Mock, chunk, completion, error_of, mocked, refusal, said, stream
from tests.support import LLMGATE, http_reply, off, raw_rig, read_until, serving, text_of

WEBSOCKET = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-key": "a2V5a2V5a2V5a2V5a2V5aw==",
    "sec-websocket-version": "13",
}
H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
# Those that OpenAI's schema requires of a response.
REQUIRED = {"id", "object", "created_at", "error", "incomplete_details", "instructions", "model", "tools", "output"}
REQUIRED |= {"parallel_tool_calls", "metadata", "tool_choice", "temperature", "top_p"}


async def test_an_offer_to_upgrade_is_passed_over_and_a_websocket_gets_a_426():
    async with serving(*LLMGATE, "demo") as demo, loopback_client(demo.url) as client:
        model = (await client.get("/v1/models", headers=H2C)).json()["data"][0]["id"]
        for text in ("Hello", "a" * 1_000_000):
            body = {"model": model, "input": text}
            assert (await client.post("/v1/embeddings", json=body, headers=H2C)).status_code == 200
        assert (await client.get("/v1/responses", headers=WEBSOCKET)).status_code == 426
        demo.process.terminate()
        assert b"upgrade" not in (await demo.process.stderr.read()).lower()


async def test_a_host_whose_server_drops_such_a_body_is_told_why():
    async with rig() as test:
        reply = await test.chat(headers=H2C)
        assert (reply.status_code, "HTTP_1_1" in reply.text) == (400, True)


async def test_a_mounted_gateway_refuses_a_websocket_with_a_426_and_leaves_the_hosts_root_alone():
    sent, gateway = [], Gateway([Backend(app=SimulatedServer())])
    app = GatewayMiddleware(PlainTextResponse("The host"), gateway)

    async def send(message):
        sent.append(message)

    await app({"type": "websocket", "path": "/v1/responses", "extensions": {"websocket.http.response": {}}}, None, send)
    assert sent[0]["status"] == 426
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        assert (await client.get("/")).text == "The host"


async def test_ollamas_command_gets_what_it_needs_even_while_a_server_is_off():
    async with rig(SimulatedServer(["x:latest"], kind="ollama")) as test:
        assert (await test.client.head("/")).status_code == 200
        assert (await test.client.post("/api/show", json={"model": "", "name": "x"})).status_code == 200
        assert (await test.client.post("/api/show", json={"model": "", "name": "y"})).status_code == 404
        assert (await test.client.get("/v1/models/x")).json()["id"] == "x"
        await test.sockets[0].kill()
        assert len((await test.client.get("/api/tags")).json()["models"][0]["digest"]) == 64


async def test_ollamas_cloud_models_wait_for_no_local_one():
    release, tags = asyncio.Event(), [{"name": "local"}, {"name": "big:cloud", "remote_host": "https://ollama.com"}]

    async def answer(body):
        await release.wait()
        return completion()

    pages = {"/api/version": {"version": "0.24.0"}, "/api/tags": {"models": tags}}
    async with mocked(server := Mock(answer, "library", ["local", "big:cloud"], pages)) as test:
        calls = [asyncio.create_task(test.chat(model=model)) for model in ("local", *["big:cloud"] * 3)]
        try:
            await until(lambda: len(server.requests) == 4, 3)
        finally:
            release.set()
        assert [reply.status_code for reply in await asyncio.gather(*calls)] == [200] * 4


@pytest.mark.parametrize(
    "answer",
    [
        PlainTextResponse("404 page not found", 404),
        JSONResponse({"detail": "Method Not Allowed"}, 405),
        refusal(501, "This server does not support that."),
        {"error": "Unexpected endpoint or method. (POST /v1/x). Returning 200 anyway"},
    ],
)
@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/responses"])
async def test_a_route_that_a_backend_lacks_is_served_by_another_or_finally_refused(path, answer):
    lacking = [Mock(answer) for _ in range(4)]
    async with mocked(*lacking, Mock({"input_tokens": 1}), plugins=off("translate")) as test:
        assert [(await test.client.post(path, json=chat_body())).status_code for _ in range(3)] == [200] * 3
        assert [len(server.requests) for server in lacking] == [1] * 4
    async with mocked(lacking[0], plugins=off("translate")) as test:
        assert (await test.client.post(path, json=chat_body())).status_code == 404


async def test_a_router_that_leaves_no_backend_is_final_unless_its_backend_is_only_down():
    rules = [{"match": f"{site}/", "tags": {"site": site}} for site in ("here", "nowhere")]
    async with rig(
        (SimulatedServer(), {"tags": {"site": "here"}}), SimulatedServer(), plugins=[{"use": "prefix", "rules": rules}]
    ) as test:
        test.gateway.pool.set_state(test.gateway.pool.get("a"), State.DRAINING)
        assert error_of(await test.chat(model="nowhere/sim")) == (403, "no_route")
        assert error_of(await test.chat(model="here/sim")) == (503, "no_route")


class Capping:
    @hookimpl
    def attempt(self, call, call_next):
        return call_next(call.with_metering().with_max_tokens(4096))


@pytest.mark.parametrize(
    ("refused", "words", "sent", "requests"),
    [
        (
            {"max_tokens"},
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            {"max_completion_tokens", "stream_options"},
            3,
        ),
        ({"stream_options"}, 'Unknown name "stream_options": Cannot find field.', {"max_tokens"}, 3),
    ],
)
async def test_a_field_that_the_gateway_adds_causes_no_refusal(refused, words, sent, requests):
    server = Mock(lambda body: refusal(400, words) if refused & body.keys() else stream(chunk("Fine.", "stop"), DONE))
    async with mocked(server, plugins=[Capping()]) as test:
        assert [text_of((await test.chat(stream=True)).content) for _ in range(2)] == ["Fine."] * 2
        assert (server.bodies[-1].keys() - {"model", "messages", "stream"}, len(server.bodies)) == (sent, requests)
        own = {"max_tokens": 9, "stream_options": {"include_usage": True}}
        assert (await test.chat(stream=True, **own)).status_code == 400  # The client's own fields are its own.


async def test_our_cap_is_lowered_to_the_models_own_limit():
    words = "max_tokens is too large: 4096. gpt-4-0613 supports at most 1024."
    server = Mock(lambda body: refusal(400, words) if body.get("max_tokens") != 1024 else completion())
    async with mocked(server, plugins=[Capping()]) as test:
        assert said(await test.chat()) == "Fine."


async def test_a_caller_cannot_provoke_the_removal_of_our_cap():
    server = Mock(refusal(400, "min_tokens must be less than or equal to max_tokens=4096, got 5000."))
    async with mocked(server, plugins=[Capping()]) as test:
        assert (await test.chat(min_tokens="+5000")).status_code == 400
    assert [body["max_tokens"] for body in server.bodies] == [4096]


async def test_a_server_that_closes_every_connection_is_not_probed_before_every_call():
    paths = []

    async def closing(wire):
        paths.append((await wire.request())[0].split()[1])
        await wire.send(http_reply(headers=b"content-type: application/json\r\nconnection: close\r\n"))

    async with raw_rig(closing, plugins=[], backend={"kind": "vllm"}) as test:
        for _ in range(20):
            assert (await test.chat()).status_code == 200
    assert paths.count(b"/v1/models") < 10


async def test_a_cap_is_never_dropped_for_being_too_small():
    server = Mock(refusal(400, "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."))
    async with mocked(server, plugins=[Capping()]) as test:
        assert (await test.client.post("/v1/responses", json={"model": "sim", "input": "Hi"})).status_code == 400
    assert all("max_output_tokens" in body for body in server.bodies)


async def test_parts_send_no_n_of_one_and_each_has_an_id_of_its_own():
    async with mocked(
        server := Mock(lambda body: refusal(400, "no n") if "n" in body else completion()), plugins=["vote"]
    ) as test:
        reply = await test.chat(n=2, redundancy=2)
        assert (reply.status_code, len(reply.json()["choices"])) == (200, 2)
    ids = [request.headers["x-request-id"] for request in server.requests]
    assert (len(set(ids)), {one[:28] for one in ids}) == (len(ids), {reply.headers["x-request-id"]})


async def test_a_lowered_cap_takes_the_minimum_with_it():
    dying, other = SimulatedServer(kind="vllm", answer=Answer(after=4, fault="die")), SimulatedServer(kind="vllm")
    async with rig(dying, other, plugins=["resume"]) as test:
        await test.chat(stream=True, max_tokens=8, min_tokens=7)
    sent = other.requests[-1].json
    assert sent["min_tokens"] == sent["max_tokens"] - 1
    async with mocked(server := Mock(), plugins=[Capping()]) as test:
        await test.chat(min_tokens=5000)
    assert server.bodies[0]["min_tokens"] == 4096


async def test_a_500_for_what_the_caller_sent_is_not_tried_again_on_that_server():
    blind = Mock(refusal(500, "image input is not supported - hint: you may need to provide the mmproj"), "llamacpp")
    async with mocked(blind) as test:
        reply = await test.chat()
        assert (reply.status_code, "image input" in reply.text, len(blind.requests)) == (400, True, 1)
    async with mocked(blind, Mock()) as test:
        assert said(await test.chat()) == "Fine."


OVERFLOWS = [
    {"error": "Trying to keep the first 9000 tokens when context the overflows."},
    {"error": "The number of tokens to keep from the initial prompt is greater than the context length."},
    [
        {
            "error": {
                "code": 400,
                "message": "The input token count (9000) exceeds the maximum number of tokens allowed (8).",
            }
        }
    ],
    {"type": "error", "error": {"message": "input length and `max_tokens` exceed context limit: 198 + 8 > 200"}},
    {"message": "Input is too long for requested model."},
    {"error": "This model's maximum prompt length is 131072 but the request contains 200000 tokens."},
    {"error": {"message": "Please reduce the length of the messages or completion."}},
]


@pytest.mark.parametrize("words", OVERFLOWS)
async def test_an_overflow_in_any_servers_words_goes_to_a_hosted_backend_of_unknown_context(words):
    async with mocked(Mock(JSONResponse(words, 400), context=4096), Mock()) as test:
        assert said(await test.chat()) == "Fine."
    if isinstance(words, dict) and "error" in words:
        async with mocked(server := Mock(lambda body: stream(words))) as test:
            assert (*error_of(await test.chat(stream=True)), len(server.requests)) == (
                400,
                "context_length_exceeded",
                1,
            )


@pytest.mark.parametrize(
    "answer",
    [
        JSONResponse([{"error": {"message": "The real cause."}}], 400),
        JSONResponse({"detail": [{"loc": ["body", "seed"], "msg": "The real cause."}]}, 422),
        JSONResponse({"errors": [{"message": "The real cause."}]}, 400),
        JSONResponse("The real cause.", 400),
        PlainTextResponse("The real cause. " * 30, 400),
        PlainTextResponse("The real cause.", 500),
    ],
)
async def test_an_error_of_any_shape_keeps_its_message(answer):
    async with mocked(Mock(answer), plugins=["compat", *off("failover")]) as test:
        assert "The real cause." in (await test.chat()).json()["error"]["message"]


async def test_the_responses_that_the_gateway_writes_itself_are_whole():
    hold = asyncio.Event()
    server = SimulatedServer(answer=Answer(hold=hold, fault="error"))
    async with rig(server, plugins=[{"use": "heartbeat", "interval": 0.05}, *off("failover")]) as test:
        async with test.client.stream(
            "POST", "/v1/responses", json={"model": "sim", "input": "Hi", "stream": True}
        ) as reply:
            lines = reply.aiter_lines()
            seen = await read_until(lines, '"response.created"')
            hold.set()
            seen += [line async for line in lines]
    created, *_, failed = [json.loads(line[6:]) for line in seen if line.startswith("data: ")]
    assert (created["response"].keys() >= REQUIRED, failed["response"].keys() >= REQUIRED) == (True, True)
    assert (failed["type"], failed["response"]["id"]) == ("response.failed", created["response"]["id"])


async def test_sglang_has_ollamas_chat_but_not_its_tools():
    body = chat_body(stream=False)
    async with mocked(Mock({"done": True}, "sglang")) as test:
        assert (await test.client.post("/api/chat", json=body)).status_code == 200
        assert (await test.client.post("/api/chat", json=body | {"tools": [{"type": "function"}]})).status_code == 400


async def test_a_list_of_models_that_is_an_error_under_a_200_is_noted():
    async with mocked(Mock(pages={"/v1/models": {"error": "Unexpected endpoint or method."}})) as test:
        assert "check its URL" in test.gateway.pool.get("a").note
        assert (await test.client.get("/ready")).status_code == 503
