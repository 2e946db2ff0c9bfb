import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from llmgate import Reply, hookimpl
from llmgate.protocol import DONE, Event
from llmgate.testing import Answer, Refusal, SimulatedServer
from tests.dialects import PATHS, with_tool_turn
from tests.support import read_until


def messages(span, side):
    return json.loads(span.attributes[f"gen_ai.{side}.messages"])


def text(content):
    return {"type": "text", "content": content}


@pytest.mark.parametrize("stream", [False, True])
async def test_every_dialect_gives_the_same_messages(collector, stream):
    answer = Answer("It is 18 °C.", reasoning="Let me see.", tool_calls=[("g", {"day": 2})])
    async with collector.rig(SimulatedServer(answer=answer, routes=["chat"]), content=True) as test:
        for dialect, path in PATHS.items():
            body = with_tool_turn(dialect, "Be brief.", "Weather?", {"city": "Oslo"}, "18") | {"stream": stream}
            body |= {"thinking": {"type": "adaptive"}} if dialect == "messages" else {}
            assert (await test.client.post(path, json=body)).status_code == 200
    calls = collector.named("llmgate")
    assert len(calls) == 4
    for call in calls:
        system, user, used, result = messages(call, "input")
        assert system == {"role": "system", "parts": [text("Be brief.")]}
        assert user == {"role": "user", "parts": [text("Weather?")]}
        assert (used["parts"][0]["name"], json.loads(used["parts"][0]["arguments"])) == ("f", {"city": "Oslo"})
        assert result["parts"] == [{"type": "tool_call_response", "response": "18"}]
        ((reasoning, said, tool),) = [message["parts"] for message in messages(call, "output")]
        assert (reasoning, said) == ({"type": "reasoning", "content": "Let me see."}, text("It is 18 °C."))
        assert (tool["type"], tool["name"], json.loads(tool["arguments"])) == ("tool_call", "g", {"day": 2})
        assert "llmgate.content.truncated" not in call.attributes


@pytest.mark.parametrize("stream", [False, True])
async def test_content_is_bounded_and_the_client_gets_it_all(collector, stream):
    history = [{"role": "user", "content": ""}] * 500 + [{"role": "user", "content": "Last " * 100}]
    async with collector.rig(SimulatedServer(answer="word " * 200 + "End"), content=True, content_chars=200) as test:
        assert "End" in (await test.chat(messages=history, stream=stream)).text
        await test.chat(messages=history[:-1])
    long, empty = collector.named("llmgate")
    assert messages(long, "input") == [{"role": "user", "parts": [text("Last " * 40)]}]
    assert 100 < len(messages(long, "output")[0]["parts"][0]["content"]) <= 200
    assert long.attributes["llmgate.content.truncated"] is True
    assert len(messages(empty, "input")) < 10


async def test_streamed_choices_are_kept_apart(collector):
    async with collector.rig(SimulatedServer(answer="a b c"), content=True) as test:
        await test.chat(n=2, stream=True)
    assert messages(collector.root(), "output")[0]["parts"] == [text("a b c")] * 2


async def test_a_stream_is_not_held_back_and_what_came_before_a_hang_up_is_kept(collector):
    server = SimulatedServer(answer=Answer("One two three four", after=3, hold=asyncio.Event()))
    async with collector.rig(server, content=True) as test, test.stream() as reply:
        await read_until(reply.aiter_lines(), "three")
    assert messages(collector.root(), "output")[0]["parts"][0]["content"].startswith("One two")


@pytest.mark.parametrize("content", [False, True])
async def test_a_backends_error_text_is_exported_only_with_content(collector, content):
    async with collector.rig(SimulatedServer(answer=Refusal(400, "Cannot read 'private'.")), content=content) as test:
        assert "private" in (await test.chat("private")).text
    assert ["private" in span.attributes.get("llmgate.error.text", "") for span in collector.spans] == [content] * 2
    assert (b"private" in collector.raw) == content


async def test_a_stream_that_cannot_be_read_reaches_the_client_as_it_is(collector):
    events = [Event.sse({"choices": [{"index": [], "delta": {"content": "Odd"}}]}), Event.sse({"choices": 1}), DONE]

    class Odd:
        @hookimpl
        @asynccontextmanager
        async def handle(self):
            yield Reply.of_events(events)

    async with collector.rig(SimulatedServer(), plugins=[Odd()], content=True) as test:
        assert (await test.chat(stream=True)).content == b"".join(event.raw for event in events)
    assert collector.root().attributes["llmgate.outcome"] == "ok"
