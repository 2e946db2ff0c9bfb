"""All that translation writes fits the SDKs' own types. `ask` checks each answer and event against them."""

import json

import anthropic.types
import ollama
import pytest
from openai.types import ErrorObject
from openai.types.responses import InputTokenCountResponse

from llmgate.testing import Answer, Refusal
from tests.faults.mocks import stream
from tests.support import HELLO
from tests.translation.asking import GENERATE_WAYS, WAYS, ask, complaint, plain_and_streamed, post, send, tools
from tests.translation.backends import Says, anthropic_events, chat_chunks, scripted, sent, simulated
from tests.translation.hearing import Heard, valid
from tests.translation.samples import RESPONSES_TOOLS, SAMPLES

all_ways = pytest.mark.parametrize(("client", "backend"), WAYS + GENERATE_WAYS)
both_backends = pytest.mark.parametrize("backend", ["chat", "anthropic"])


@all_ways
async def test_an_answer_with_any_ending_is_valid(client, backend):
    for says in (Says(), Says("Yes.", "Hm."), Says("", "Hm", finish="length"), Says("No", finish="content_filter")):
        async with scripted(backend, says) as test:
            for streamed in (False, True):
                heard = await ask(test, client, streamed, **SAMPLES[client])
                assert heard == Heard(says.text, says.reasoning, [], says.finish, (100, 7))


@both_backends
@plain_and_streamed
async def test_every_kind_of_call_in_a_response_is_valid_whole_or_cut(backend, streamed):
    names = ("look", "notes__read", "patch", "tool_search")
    calls = [(f"call_{name}", name, '{"input": "x"}') for name in names]
    async with scripted(backend, Says("Yes.", "Hm.", calls, "tool_calls")) as test:
        heard = await ask(test, "responses", streamed, tools=RESPONSES_TOOLS)
        assert [item["type"] for item in heard.whole["output"]] == [
            *("reasoning", "message", "function_call", "function_call", "custom_tool_call", "tool_search_call")
        ]
    for name in names:
        async with scripted(backend, Says(calls=[("a", name, '{"input": "x')], finish="length")) as test:
            heard = await ask(test, "responses", streamed, tools=RESPONSES_TOOLS)
            assert (heard.finish, heard.whole["output"]) == ("length", [])


@plain_and_streamed
async def test_a_stop_sequence_that_the_backend_names_is_passed_on(streamed):
    choice = {"index": 0, "finish_reason": "stop", "stop_reason": "END"}

    def answer(body):
        whole = {"choices": [choice | {"delta" if streamed else "message": {"content": "Yes"}}]}
        return stream(whole) if streamed else whole

    async with scripted("chat", answer) as test:
        message = (await ask(test, "messages", streamed, stop_sequences=["END"])).whole
        assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


@all_ways
@pytest.mark.parametrize("fault", ["die", "error"])
async def test_an_error_in_a_stream_is_valid(client, backend, fault):
    answer = Answer("One two three four.", after=2, fault=fault)
    async with simulated(backend, answer=answer) as test:
        assert (await ask(test, client, True)).error


@both_backends
async def test_an_overflow_in_a_stream_fails_the_response_with_the_code_that_codex_reads(backend):
    if backend == "chat":
        error = {"message": "This model's maximum context length is 100 tokens.", "code": "context_length_exceeded"}
        events = [*chat_chunks([{"content": "So"}], finish=None), {"error": error}]
    else:
        error = {"type": "invalid_request_error", "message": "prompt is too long: 300 tokens > 100 maximum"}
        last = f"event: error\ndata: {json.dumps({'type': 'error', 'error': error})}\n\n".encode()
        events = [*anthropic_events(Says("So"))[:4], last]
    async with scripted(backend, lambda body: stream(*events)) as test:
        assert (await ask(test, "responses", True)).whole["error"]["code"] == "context_length_exceeded"


@all_ways
async def test_a_backends_refusal_is_written_in_the_clients_form(client, backend):
    async with simulated(backend, answer=Refusal(400, "Not like that.")) as test:
        reply = await post(test, client)
        assert reply.status_code == 400 and "Not like that." in complaint(reply)
        if client == "messages":
            valid(anthropic.types.ErrorResponse, reply.json())
        elif client in ("chat", "responses"):
            valid(ErrorObject, reply.json()["error"])
        else:
            assert reply.json() == {"error": complaint(reply)}


async def test_a_count_of_a_messages_tokens_is_valid():
    body = {"model": "sim", "messages": HELLO, "tools": tools("messages", "look")}
    async with simulated("chat") as test:
        reply = await send(test, "/v1/messages/count_tokens", body)
        assert valid(anthropic.types.MessageTokensCount, reply.json())["input_tokens"] > 0


@both_backends
async def test_a_count_of_a_responses_input_is_valid(backend):
    async with simulated(backend) as test:
        reply = await send(test, "/v1/responses/input_tokens", {"model": "sim", "input": "Hello"})
        assert valid(InputTokenCountResponse, reply.json())["input_tokens"] > 0


async def test_embeddings_are_valid_and_in_the_order_of_their_inputs():
    data = [{"index": 1, "embedding": [0.0, 1.0]}, {"index": 0, "embedding": [1.0, 0.0]}]
    async with scripted("chat", {"data": data, "usage": {"prompt_tokens": 2, "total_tokens": 2}}) as test:
        reply = await send(test, "/api/embed", {"model": "sim", "input": ["a", "b"], "dimensions": 2})
        answer = valid(ollama.EmbedResponse, reply.json())
        assert (answer["embeddings"], answer["prompt_eval_count"]) == ([[1.0, 0.0], [0.0, 1.0]], 2)
        assert sent(test) == {"model": "sim", "input": ["a", "b"], "dimensions": 2}
        reply = await send(test, "/api/embeddings", {"model": "sim", "prompt": "a"})
        assert valid(ollama.EmbeddingsResponse, reply.json()) == {"embedding": [1.0, 0.0]}


@pytest.mark.parametrize(
    ("path", "model"), [("/api/chat", ollama.ChatResponse), ("/api/generate", ollama.GenerateResponse)]
)
async def test_a_request_that_only_loads_a_model_gets_a_valid_answer(path, model):
    async with scripted("chat") as test:
        assert valid(model, (await send(test, path, {"model": "sim"})).json())["done_reason"] == "load"
        assert not test.mock.requests
