import openai
import pytest

from llmgate import Backend
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig
from tests.support import HELLO, SSE_HEAD, chunked, chunks_of, openai_client, raw_rig, text_of


def dying(after=4, text=None, **more):
    return SimulatedServer(answer=Answer(text, after=after, fault="die", **more))


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
@pytest.mark.parametrize("after", [1, 4, 9])
async def test_the_client_sees_one_stream_with_nothing_repeated_and_true_usage(kind, after):
    async with (
        rig(dying(after), SimulatedServer(kind=kind), plugins=["resume"]) as test,
        openai_client(test.url) as sdk,
    ):
        options = {"stream_options": {"include_usage": True}}
        async with sdk.chat.completions.stream(model="sim", messages=HELLO, **options) as stream:
            ids = {event.chunk.id async for event in stream if event.type == "chunk"}
            final = await stream.get_final_completion()
        await test.idle()
    message = final.choices[0].message
    assert (message.role, message.content, len(ids)) == ("assistant", DEFAULT_ANSWER, 1)
    # The simulated server counts a message's role as a token.
    assert (final.usage.completion_tokens, final.usage.prompt_tokens) == (9, 3)
    assert (test.records[0].outcome, test.records[0].notes) == ("ok", {"resumed_on": "b"})


@pytest.mark.parametrize(("limit", "text"), [(6, "This is a simulated answer. No"), (4, "This is a simulated")])
async def test_the_token_limit_covers_both_halves(limit, text):
    async with rig(dying(), SimulatedServer(), plugins=["resume"]) as test:
        raw = (await test.chat(stream=True, max_tokens=limit)).content
    assert (text_of(raw), chunks_of(raw)[-1]["choices"][0]["finish_reason"]) == (text, "length")


async def test_an_answer_that_the_client_began_is_continued_too():
    async with rig(dying(2), SimulatedServer(), plugins=["resume"]) as test:
        raw = (await test.chat(stream=True, messages=[*HELLO, {"role": "assistant", "content": "This is"}])).content
    assert "This is" + text_of(raw) == DEFAULT_ANSWER


async def test_a_space_at_the_break_is_neither_lost_nor_doubled():
    async with rig(dying(3, "one two\n"), SimulatedServer(answer="one two\nthree"), plugins=["resume"]) as test:
        assert text_of((await test.chat(stream=True)).content) == "one two\nthree"


@pytest.mark.parametrize(
    ("first", "second_kind", "fields"),
    [
        (dying, "ollama", {}),
        (dying, "llama.cpp", {"response_format": {"type": "json_object"}}),
        (dying, "llama.cpp", {"extra_body": {"grammar": "root ::= [a-z]+"}}),
        (dying, "llama.cpp", {"tool_choice": "required"}),
        (dying, "llama.cpp", {"n": 2}),
        (lambda: dying(reasoning="hmm"), "llama.cpp", {}),
    ],
)
async def test_where_it_is_unsafe_the_stream_ends_in_an_error(first, second_kind, fields):
    async with (
        rig(first(), SimulatedServer(kind=second_kind), plugins=["resume"]) as test,
        openai_client(test.url) as sdk,
    ):
        with pytest.raises(openai.APIError, match="closed before the answer was complete"):
            [
                chunk
                async for chunk in await sdk.chat.completions.create(model="sim", messages=HELLO, stream=True, **fields)
            ]
        await test.idle()
        assert all(request.json["messages"] == HELLO for request in test.servers[1].requests)


async def test_a_tool_call_that_has_begun_is_not_continued():
    async def handle(wire):
        await wire.request()
        await wire.send(SSE_HEAD, chunked(b'data: {"choices":[{"delta":{"tool_calls":[{"index":0,"id":"c"}]}}]}\n\n'))

    async with raw_rig(handle, plugins=["resume", {"use": "health", "enabled": False}]) as test:
        test.gateway.pool.add(Backend(app=(spare := SimulatedServer()), models=["sim"], kind="vllm"))
        assert "error" in chunks_of((await test.chat(stream=True)).content)[-1]
        assert not spare.requests


async def test_a_death_after_the_last_token_still_gives_usage():
    async with rig(dying(4), SimulatedServer(), plugins=["resume"]) as test:
        reply = await test.chat(stream=True, max_tokens=4, stream_options={"include_usage": True})
        usage = chunks_of(reply.content)[-1]["usage"]
        assert usage["completion_tokens"] == 4
        assert usage["prompt_tokens"] > 0
