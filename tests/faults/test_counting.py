"""Work is counted once, and truly. What is charged for it is tested with the ledger."""

import asyncio
import json

import pytest

from llmgate import ModelRoute, hookimpl
from llmgate.testing import Answer, SimulatedServer, chat_body, rig, until
from tests.faults.mocks import Mock, completion, error_of, mocked, refusal, stream, tokens
from tests.support import hang_up, queue_reaches, read_until

BASE64 = "iVBORw0KGgo" * 140_000


class Capping:
    """As a plugin that charges would."""

    def __init__(self):
        self.estimates = []

    @hookimpl
    def attempt(self, call, call_next):
        self.estimates.append(call.estimate(1))
        return call_next(call.with_max_tokens(5))

    @hookimpl
    def endpoints(self):
        return [ModelRoute("/my/chat", "mine", upstream="/v1/chat/completions"), ModelRoute("/my/own", "mine")]


async def estimate(body, path="/v1/chat/completions"):
    async with mocked(Mock(routes=["chat", "messages", "responses", "ollama"]), plugins=[capping := Capping()]) as test:
        assert (await test.client.post(path, content=body if isinstance(body, str) else json.dumps(body))).is_success
    return capping.estimates[0].prompt_tokens


@pytest.mark.parametrize("name", ["max_completion_tokens", "MAX_TOKENS", "max_to\u212aens"])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses", "/completion"])
async def test_every_spelling_of_a_cap_is_capped(path, name):
    async with mocked(server := Mock(owner="llamacpp"), plugins=[Capping()]) as test:
        await test.client.post(path, json={"model": "sim", "max_tokens": 1, name: 300})
    assert server.bodies[0][name] <= 5


@pytest.mark.parametrize("seed", [2**31 - 2, 2**63 - 2, -3])
async def test_the_seeds_of_a_calls_parts_are_distinct_and_never_overflow(seed):
    def answer(body):
        return (
            refusal(400, "bad seed")
            if body["seed"] >= 2 ** seed.bit_length() > 4 or body["seed"] == -1
            else completion()
        )

    async with mocked(server := Mock(answer, slots=1)) as test:
        assert len((await test.chat(n=8, seed=seed)).json()["choices"]) == 8
    assert len({body["seed"] for body in server.bodies}) == 8


async def test_a_generated_image_is_not_text():
    async with mocked(
        Mock(
            lambda body: (
                completion(f"![](data:image/png;base64,{BASE64})", usage=None)
                if "messages" in body
                else {"data": [{"b64_json": BASE64}]}
            )
        )
    ) as test:
        await test.client.post("/v1/images/generations", json={"model": "sim", "prompt": "A cat"})
        await test.chat()
    assert [record.usage.completion_tokens // 1000 for record in test.records] == [0, 2]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/chat", {"stream": False, "messages": [{"role": "user", "content": "What?", "images": [BASE64]}]}),
        ("/api/generate", {"stream": False, "images": [BASE64]}),
        (
            "/v1/chat/completions",
            {"messages": [{"content": [{"image_url": {"url": f"data:image/png;base64,{BASE64}"}}]}]},
        ),
        ("/v1/responses", {"input": [{"content": [{"image_url": f"data:image/png;base64,{BASE64}"}]}]}),
        ("/v1/messages", {"messages": [{"content": [{"content": [{"source": {"type": "base64", "data": BASE64}}]}]}]}),
    ],
)
async def test_an_image_in_a_prompt_is_not_text(path, fields):
    assert 2000 < await estimate({"model": "sim", **fields}, path) < 2100


@pytest.mark.parametrize(
    "content",
    [
        "data:text/plain;base64,WORDS",
        "data:image/png;base64,WORDS",
        [{"type": "image_url", "image_url": {"url": "data:text/plain;base64,WORDS"}}],
        [{"type": "document", "source": {"type": "text", "media_type": "base64", "data": "WORDS"}}],
        [{"type": "tool_use", "name": "base64", "input": {"data": "WORDS"}}],
    ],
)
async def test_text_is_not_an_image(content):
    assert await estimate(json.dumps(chat_body(content)).replace("WORDS", "word\\u0020" * 100_000)) > 100_000


@pytest.mark.parametrize(
    ("path", "usage", "counted"),
    [
        ("/v1/chat/completions", {"prompt_tokens": 10, "completion_tokens": 600, "total_tokens": 2010}, (10, 2000)),
        ("/v1/messages", {"input_tokens": 0, "cache_read_input_tokens": 4096, "output_tokens": 7}, (4096, 7)),
    ],
)
async def test_usage_is_read_whole(path, usage, counted):
    async with mocked(Mock(completion(usage=usage))) as test:
        await test.client.post(path, json=chat_body())
    assert (tokens(test.records[0]), test.records[0].usage.estimated) == (counted, False)


async def test_usage_is_always_asked_for_and_an_estimate_is_marked():
    async with rig(server := SimulatedServer(kind="vllm", answer="one two three")) as test:
        assert "usage" not in (await test.chat(stream=True)).text
        assert (tokens(test.records[0]), test.records[0].usage.estimated) == ((2, 3), False)
        server.script(Answer("one two three", after=2, hold=asyncio.Event()))
        async with test.stream() as reply:
            await read_until(reply.aiter_lines(), "two")
        await until(lambda: len(test.records) == 2)
        metrics = (await test.client.get("/metrics")).text
    assert 'llmgate_estimated_completion_tokens_total{backend="a",model="sim"} 2.0' in metrics


async def test_zeros_in_each_chunk_are_no_count():
    zeros = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    events = [{"choices": [{"index": 0, "text": text}], "usage": zeros} for text in ("one", "two", "three")]
    async with mocked(Mock(lambda body: stream(*events, hold=asyncio.Event()))) as test:
        async with test.client.stream(
            "POST", "/v1/completions", json={"model": "sim", "prompt": "Hi", "stream": True}
        ) as reply:
            await read_until(reply.aiter_lines(), "three")
        await until(lambda: test.records)
    usage = test.records[0].usage
    assert (usage.prompt_tokens > 0, usage.completion_tokens, usage.estimated) == (True, 3, True)


@pytest.mark.parametrize(
    ("path", "asking"),
    [
        ("/generate", lambda n: {"text": "Hi", "sampling_params": {"n": n, "max_new_tokens": 9}}),
        ("/generate", lambda n: {"text": ["Hi"], "sampling_params": [{"n": n, "max_new_tokens": 9}]}),
        *((path, lambda n: {"n": n, "max_tokens": 9}) for path in ("/invocations", "/v1/responses", "/my/own")),
        ("/my/chat", lambda n: {"n": n, "max_tokens": 9, "best_of": n}),
    ],
)
async def test_choices_are_counted_and_capped_on_every_route(path, asking):
    async with mocked(server := Mock(owner="sglang"), plugins=[capping := Capping()]) as test:
        assert error_of(await test.client.post(path, json={"model": "sim", **asking(500)})) == (400, "limit_exceeded")
        await test.client.post(path, json={"model": "sim", **asking(3)})
    assert capping.estimates[0].completion_tokens == 27
    assert "9" not in json.dumps(server.bodies[0])


async def test_a_call_that_never_gets_a_slot_has_its_true_wait():
    async with rig(SimulatedServer(slots=1, answer=Answer(hold=asyncio.Event())), limits={"wait_seconds": 0.2}) as test:
        running = asyncio.create_task(test.chat())
        await until(lambda: test.servers[0].active)
        assert (await test.chat()).status_code == 503
        leaving = asyncio.create_task(test.chat())
        await queue_reaches(test.gateway, 1)
        await hang_up(leaving)
        await until(lambda: len(test.records) == 2)
        assert (test.records[0].waited >= 0.19, test.records[1].waited > 0) == (True, True)
        assert 'llmgate_queue_wait_seconds_count{model="sim"} 2.0' in (await test.client.get("/metrics")).text
        await hang_up(running)
