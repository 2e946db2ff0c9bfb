"""No wrong answer goes out under a 200."""

import json

import pytest
from starlette.responses import Response

from llmgate import Claim
from llmgate.testing import Answer, SimulatedServer, chat_body, rig, serve
from tests.faults.mocks import DONE, USAGE, Mock, chunk, completion, error_of, mocked, said, stream
from tests.support import chunks_of, fronting, off, text_of

NO_RETRIES = off("failover")


@pytest.mark.parametrize(
    "answers",
    [
        ("", Answer("Paris.", delay=0.02), Answer("It is Paris.", delay=0.02)),
        ("Paris.", "Rome."),
        ("", "", ""),
        ("3.1", "3.10"),
    ],
)
async def test_a_vote_with_no_majority_is_an_error_that_names_the_remedies(answers):
    async with rig(*(SimulatedServer(answer=answer) for answer in answers), plugins=["vote"]) as test:
        reply = await test.chat(redundancy=len(answers))
        assert (*error_of(reply), reply.headers["x-should-retry"]) == (502, "no_majority", "false")
        assert all(remedy in reply.text for remedy in ("temperature 0", "extract", "require"))
        every = (await test.client.post("/v1/request", json=chat_body(redundancy=len(answers)))).json()
        assert (len(every["responses"]), every["majority_response"]) == (len(answers), None)


async def test_speed_breaks_no_tie_and_empty_answers_outvote_nothing():
    vote = {"use": "vote", "require": "plurality"}
    async with rig(
        SimulatedServer(answer="Rome."), SimulatedServer(answer=Answer("Paris.", delay=0.05)), plugins=[vote]
    ) as test:
        assert error_of(await test.chat(redundancy=2)) == (502, "no_majority")
    async with rig(*(SimulatedServer(answer=answer) for answer in ("", "", "Paris.")), plugins=[vote]) as test:
        assert said(await test.chat(redundancy=3)) == "Paris."


async def test_a_vote_that_cannot_be_held_is_refused():
    async with rig() as test:
        for reply in (await test.chat(redundancy=3), await test.chat(headers={"x-llmgate-redundancy": "3"})):
            assert (reply.status_code, "`vote` plugin" in reply.text) == (400, True)
        assert not test.servers[0].requests
        assert (await test.chat(redundancy=1)).status_code == 200
    async with rig(plugins=[{"use": "vote", "models": {"sim": 3}}]) as test:
        body = {"model": "sim", "prompt": "Hello"}
        reply = await test.client.post("/completion", json=body)
        assert (reply.status_code, "are votes here" in reply.text) == (400, True)
        assert (await test.client.post("/completion", json=body, headers={"x-llmgate-redundancy": "1"})).is_success
        assert (await test.client.post("/v1/embeddings", json={"model": "sim", "input": "x"})).is_success


async def test_an_aborted_answer_is_retried_resumed_or_an_error():
    async with mocked(Mock(completion("Par", "abort"), "vllm"), Mock(completion("Paris."), "vllm")) as test:
        assert said(await test.chat()) == "Paris."
    aborting = Mock(lambda body: stream(chunk("It is"), chunk("", "abort"), DONE), "vllm")
    async with mocked(aborting) as test:
        reply = await test.chat(stream=True)
        assert ("aborted" in chunks_of(reply.content)[-1]["error"]["message"], "[DONE]" in reply.text) == (True, False)
        assert test.records[0].outcome == "failed"
    other = Mock(lambda body: stream(chunk(" Paris."), chunk("", "stop"), DONE), "vllm")
    async with mocked(aborting, other, plugins=["resume"]) as test:
        assert text_of((await test.chat(stream=True)).content) == "It is Paris."


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("/v1/responses", {"id": "r", "object": "response", "status": "cancelled", "output": []}),
        ("/generate", {"text": "Par", "meta_info": {"finish_reason": {"type": "abort"}}}),
        ("/v1/chat/completions", completion("Par", "error")),
        ("/v1/chat/completions", {"object": "error", "message": "It broke."}),
    ],
)
async def test_every_other_way_to_say_that_an_answer_failed_is_a_failure(path, answer):
    async with mocked(Mock(answer, "sglang"), plugins=NO_RETRIES) as test:
        assert error_of(await test.client.post(path, json=chat_body())) == (502, "backend_server")


@pytest.mark.parametrize(
    ("event", "status", "words"),
    [
        (b'error: {"code":400,"message":"too long"}\n\n', 400, "too long"),
        (b'{"error":{"code":400,"message":"too long"}}\n\n', 400, "too long"),
        (b"", 502, "no answer"),
        (b'data: {"choices":[{"del\n\n', 502, "not JSON"),
    ],
)
async def test_a_stream_of_only_an_error_or_of_nothing_is_no_success(event, status, words):
    async with mocked(Mock(lambda body: stream(event, DONE)), plugins=NO_RETRIES) as test:
        reply = await test.chat(stream=True)
        assert (reply.status_code, words in reply.text) == (status, True)


@pytest.mark.parametrize("media", ["application/json", "application/octet-stream", "text/plain", None])
@pytest.mark.parametrize("body", [b"", json.dumps(completion()).encode()[:-9], b"\x00\xff\xfe", b"null"])
async def test_a_plain_answer_that_is_empty_cut_or_binary_is_the_servers_failure(body, media):
    async with mocked(Mock(Response(body, media_type=media)), Mock(completion("Whole."))) as test:
        assert said(await test.chat()) == "Whole."
        assert [(a.failure, a.usage.completion_tokens) for a in test.records[0].attempts] == [("server", 0), (None, 5)]


async def test_a_server_that_restarts_between_two_probes_is_relearned_before_its_next_call():
    current = [SimulatedServer(["old"], slots=4)]

    async def app(scope, receive, send):
        await current[0](scope, receive, send)

    never = {"use": "health", "interval": 3600}
    async with serve(app, lifespan="off") as socket, fronting(socket.url, plugins=[never]) as test:
        assert (await test.chat(model="old")).status_code == 200
        await socket.kill()
        current[0] = SimulatedServer(["new"], slots=1)
        await socket.start()
        assert error_of(await test.chat(model="old")) == (404, "model_not_found")
        assert (await test.chat(model="new")).status_code == 200
        assert ([backend.slots for backend in test.gateway.pool], len(current[0].requests)) == ([1], 1)


async def test_an_adapter_on_sglang_is_asked_for_with_its_parent():
    cards = [{"id": "base", "owned_by": "sglang"}, {"id": "sql", "owned_by": "sglang", "parent": "base"}]
    async with mocked(server := Mock(models=cards)) as test:
        assert [(await test.chat(model=model)).status_code for model in ("sql", "base")] == [200, 200]
        assert [body["model"] for body in server.bodies] == ["base:sql", "base"]


@pytest.mark.parametrize(
    ("plugins", "code"), [([], "previous_response_not_found"), (off("translate"), "unsupported_parameter")]
)
async def test_a_field_that_a_server_would_ignore_goes_to_another_or_is_refused(plugins, code):
    body = {"model": "sim", "input": "And then?", "previous_response_id": "resp_1"}
    async with rig(ollama := SimulatedServer(kind="ollama"), plugins=plugins) as test:
        reply = await test.client.post("/v1/responses", json=body)
        assert (*error_of(reply), len(ollama.requests)) == (400, code, 0)
    async with rig(SimulatedServer(kind="ollama"), SimulatedServer(kind="vllm"), plugins=plugins) as test:
        replies = [await test.client.post("/v1/responses", json=body) for _ in range(3)]
        assert {reply.headers["x-llmgate-backend"] for reply in replies} == {"b"}


async def test_a_prompt_that_ollama_would_cut_overflows_to_the_fallback():
    small, large = SimulatedServer(kind="ollama", context=50), SimulatedServer(["large"], answer="Read whole.")
    async with rig(small, large, plugins=[{"use": "failover", "fallbacks": {"sim": ["large"]}}]) as test:
        assert said(await test.chat("word " * 300)) == "Read whole."
        assert not small.requests
        assert (await test.chat("a" * 3000)).headers["x-llmgate-backend"] == "a"  # It is one token, by its count.


async def test_a_body_in_a_code_page_is_refused():
    async with rig() as test:
        body = json.dumps(chat_body("Привет"), ensure_ascii=False).encode("cp1251")
        reply = await test.client.post("/v1/chat/completions", content=body)
        assert (reply.status_code, "Use UTF-8" in reply.text) == (400, True)


@pytest.mark.parametrize("fields", [{"n": 2}, {"redundancy": 2}])
async def test_merged_answers_keep_what_the_servers_reported(fields):
    usage = USAGE | {"cost": 0.25, "completion_tokens_details": {"reasoning_tokens": 3}}
    servers = [Mock(completion(usage=usage, service_tier="flex"), slots=1) for _ in range(2)]
    async with mocked(*servers, plugins=["vote"]) as test:
        merged = (await test.chat(**fields)).json()
    assert (merged["usage"]["cost"], merged["usage"]["completion_tokens_details"]) == (0.5, {"reasoning_tokens": 6})
    assert (merged["service_tier"], merged["choices"][0]["logprobs"]) == ("flex", None)


async def test_a_vote_that_is_a_task_has_its_tally_in_the_body():
    async with rig(plugins=["vote"]) as test:
        async with test.gateway.submit("/v1/chat/completions", chat_body(redundancy=2), claim=Claim(task="t")) as reply:
            assert reply.json()["llmgate"]["vote"] == "2/2"


async def test_a_completions_vote_goes_only_where_completions_are_served():
    only_chat, both = SimulatedServer(), SimulatedServer()
    async with rig((only_chat, {"routes": ["chat"]}), both, plugins=["vote"]) as test:
        for body in (chat_body(), {"model": "sim", "prompt": "Hi"}):
            assert (await test.client.post("/v1/request", json=body)).status_code == 200
    paths = [[request.path for request in server.requests].count("/v1/completions") for server in (only_chat, both)]
    assert paths == [0, 3]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/messages"])
async def test_an_answer_that_vllm_aborts_is_retried_or_ends_in_an_error(path):
    servers = [SimulatedServer(kind="vllm", answer="one two three") for _ in range(2)]
    async with rig(*servers, plugins=off("affinity", "balance")) as test:
        servers[0].script(*[Answer("one two three", after=2, fault="abort")] * 2)
        assert "one two three" in (await test.client.post(path, json=chat_body())).text
        assert "it aborted the answer" in (await test.client.post(path, json=chat_body(stream=True))).text


@pytest.mark.parametrize("media", ["application/json", "application/x-ndjson", "text/event-stream", "audio/wav"])
@pytest.mark.parametrize("path", ["/v1/images/generations", "/v1/audio/speech"])
async def test_an_empty_answer_is_a_failure_on_every_route(path, media):
    async with mocked(Mock(Response(media_type=media)), plugins=NO_RETRIES) as test:
        assert error_of(await test.client.post(path, json={"model": "sim"})) == (502, "backend_server")


async def test_ollama_obeys_the_newer_cap_and_only_responses_can_ask_it_for_a_cut():
    async with rig(SimulatedServer(kind="ollama", context=20, answer="one two three")) as test:
        assert said(await test.chat(max_completion_tokens=2)) == "one two"
        assert (await test.chat("word " * 99, truncation="auto")).status_code == 400
    assert len(test.servers[0].requests) == 1


async def test_a_call_with_no_model_does_not_escape_a_vote():
    async with rig(plugins=[{"use": "vote", "models": {"sim": 3}}]) as test:
        assert (await test.client.post("/completion", json={"prompt": "Hi"})).status_code == 400
