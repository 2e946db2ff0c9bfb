import asyncio
import json
from contextlib import asynccontextmanager

import anthropic
import ollama
import openai
import pytest

from llmgate import GatewayError, Stage, hookimpl
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, chat_body, rig, until
from tests.support import (
    HELLO,
    SSE_HEAD,
    anthropic_client,
    chunked,
    chunks_of,
    delta,
    events_of,
    http_reply,
    off,
    openai_client,
    raw_rig,
    read_until,
    text_of,
)

FAST = {"use": "heartbeat", "interval": 0.02}
SLOW_START = Answer(delay=0.25)


async def beats_then_the_rest(test, hold, path, beat, **fields):
    """Lets the backend go on only after two beats."""
    async with test.client.stream("POST", path, json=chat_body(stream=True, **fields)) as reply:
        raw = b""
        async for piece in reply.aiter_raw():
            raw += piece
            if raw.count(beat) >= 2:
                hold.set()
    assert (reply.status_code, reply.headers["x-accel-buffering"]) == (200, "no")
    return raw


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize(
    ("path", "beat"),
    [
        ("/v1/chat/completions", b": batch pending\n\n"),
        ("/v1/messages", b"event: ping\n"),
        ("/api/chat", b'"content":""}'),
    ],
)
async def test_each_silence_gets_a_beat_in_the_routes_dialect(path, beat, after):
    hold = asyncio.Event()
    async with rig(
        SimulatedServer(kind="ollama", answer=Answer(after=after, hold=hold)),
        plugins=[FAST | {"text": "batch pending"}],
    ) as test:
        raw = await beats_then_the_rest(test, hold, path, beat)
    assert raw.index(beat) < raw.index(b"asked.")
    assert b"\nid:" not in raw


async def test_the_sdks_take_beats_in_their_stride():
    async with (
        rig(SimulatedServer(kind="ollama", answer=SLOW_START), plugins=[FAST]) as test,
        openai_client(test.url) as gpt,
        anthropic_client(test.url) as claude,
        ollama.AsyncClient(test.url) as native,
    ):
        async with gpt.chat.completions.stream(model="sim", messages=HELLO) as chat:
            assert (await chat.get_final_completion()).choices[0].message.content == DEFAULT_ANSWER
        async with gpt.responses.stream(model="sim", input="Hi") as response:
            assert (await response.get_final_response()).output_text == DEFAULT_ANSWER
        async with claude.messages.stream(model="sim", messages=HELLO, max_tokens=99) as message:
            assert await message.get_final_text() == DEFAULT_ANSWER
        assert (
            "".join([part.message.content async for part in await native.chat("sim", HELLO, stream=True)])
            == DEFAULT_ANSWER
        )
        assert (
            "".join([part.response async for part in await native.generate("sim", "Hi", stream=True)]) == DEFAULT_ANSWER
        )


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("kind", ["openai", "llama.cpp"])
async def test_a_responses_stream_has_one_created_one_id_and_rising_numbers(kind, after):
    hold, auth = asyncio.Event(), {"use": "auth", "keys": [{"name": name, "key": name} for name in "pq"]}
    server = SimulatedServer(kind=kind)
    server.script(Answer(after=after, hold=hold))
    async with rig(server, plugins=[FAST, auth]) as test:
        test.client.headers["x-api-key"] = "p"
        events = chunks_of(await beats_then_the_rest(test, hold, "/v1/responses", b"event: response.in_progress"))
        kinds = [event["type"] for event in events]
        assert (kinds[0], kinds.count("response.created"), kinds[-1]) == ("response.created", 1, "response.completed")
        numbers = [event.get("sequence_number", index) for index, event in enumerate(events)]
        assert numbers == list(range(len(events)))
        (shown,) = {event["response"]["id"] for event in events if "response" in event}

        # The simulated server gives a response and its message the same suffix.
        real = events[-1]["response"]["output"][0]["id"].replace("msg_", "resp_")
        follow_up = {"model": "sim", "previous_response_id": shown}
        for key, status in (("p", 200), ("q", 400)):
            reply = await test.client.post("/v1/responses", json=follow_up, headers={"x-api-key": key})
            assert reply.status_code == status
        (sent,) = [request.json for request in list(server.requests)[1:]]
        if kind == "openai":
            assert sent["previous_response_id"] == real
        else:
            assert sent["input"][-1] == events[-1]["response"]["output"][0]


async def test_a_beat_never_falls_inside_an_event():
    go_on, event = asyncio.Event(), delta("whole", "stop")

    async def handle(wire):
        await wire.request()
        await wire.send(SSE_HEAD, chunked(delta("a") + event[:20]))
        await go_on.wait()
        await wire.send(chunked(event[20:]), chunked(b""))

    async with raw_rig(handle, plugins=[FAST, *off("health")]) as test:
        raw = await beats_then_the_rest(test, go_on, "/v1/chat/completions", b": keep-alive\n\n")
    assert raw.replace(b": keep-alive\n\n", b"") == delta("a") + event


async def test_a_call_that_fails_before_the_first_beat_keeps_its_status():
    async with rig(SimulatedServer(answer=Refusal(422))) as test:
        assert (await test.chat(stream=True)).status_code == 422


async def test_after_a_beat_a_retry_is_still_invisible():
    hold = asyncio.Event()
    async with rig(SimulatedServer(answer=Refusal(500, hold=hold)), SimulatedServer(), plugins=[FAST]) as test:
        raw = await beats_then_the_rest(test, hold, "/v1/chat/completions", b": keep-alive")
    assert text_of(raw) == DEFAULT_ANSWER
    assert b"error" not in raw


async def test_after_a_beat_a_failure_is_an_error_that_each_sdk_raises():
    async def late():
        server.script(Refusal(400, "its own words", hold=(hold := asyncio.Event())))
        asyncio.get_running_loop().call_later(0.2, hold.set)

    server = SimulatedServer(kind="ollama")
    async with rig(server, plugins=[FAST | {"immediate": True}]) as test:
        async with (
            openai_client(test.url) as gpt,
            anthropic_client(test.url) as claude,
            ollama.AsyncClient(test.url) as native,
        ):
            starts = [
                lambda: gpt.chat.completions.create(model="sim", messages=HELLO, stream=True),
                lambda: gpt.responses.create(model="sim", input="Hi", stream=True),
                lambda: claude.messages.create(model="sim", messages=HELLO, max_tokens=9, stream=True),
                lambda: native.chat("sim", HELLO, stream=True),
            ]
            for start in starts:
                await late()
                stream = await start()
                with pytest.raises((openai.APIError, anthropic.APIError, ollama.ResponseError), match="its own words"):
                    [event async for event in stream]
        await until(lambda: len(test.records) == 4)
    assert {(record.status, record.outcome) for record in test.records} == {(400, "failed")}


async def test_a_queued_call_gets_beats_and_immediate_ones_by_model():
    hold = asyncio.Event()
    heartbeat = {"use": "heartbeat", "interval": 600, "models": {"batch-*": {"immediate": True, "text": "pending"}}}
    server = SimulatedServer(["sim", "batch-x"], slots=1, answer=Answer(after=1, hold=hold))
    async with rig(server, plugins=[heartbeat], limits={"queue_calls": 1}) as test, test.stream():
        async with test.stream(model="batch-x") as queued:
            lines = queued.aiter_lines()
            assert await anext(lines) == ": pending"
            assert (await test.chat(model="batch-x", stream=True)).status_code == 429
            hold.set()
            await read_until(lines, "[DONE]")


async def test_no_list_puts_a_beat_ahead_of_a_guards_refusal():
    class Guard:
        stage = Stage.GUARD

        @hookimpl
        @asynccontextmanager
        async def handle(self):
            await asyncio.sleep(0.2)
            raise GatewayError(429, "Over the limit.")
            yield

    async with rig(plugins=[FAST | {"immediate": True}, Guard()]) as test:
        assert (await test.chat(stream=True)).status_code == 429


async def test_audio_and_plain_calls_get_no_beats():
    async with rig(SimulatedServer(kind="vllm", answer=SLOW_START), plugins=[FAST]) as test:
        assert (await test.chat()).content.startswith(b"{")
    async with rig(SimulatedServer(kind="vllm", answer=SLOW_START), plugins=[FAST | {"pad_json": True}]) as test:
        reply = await test.client.post("/v1/audio/speech", json={"model": "sim", "input": "a", "stream": True})
        assert (reply.text, reply.headers["content-type"]) == (DEFAULT_ANSWER, "audio/wav")


async def test_pad_json_keeps_a_plain_call_alive_and_a_late_error_is_loud():
    server = SimulatedServer(answer=SLOW_START)
    async with rig(server, plugins=[FAST | {"pad_json": True}, *off("failover")]) as test:
        assert (await test.chat()).content.startswith(b"  ")
        async with openai_client(test.url) as gpt, anthropic_client(test.url) as claude:
            assert (await gpt.chat.completions.create(model="sim", messages=HELLO)).choices[
                0
            ].message.content == DEFAULT_ANSWER
            server.answer = Answer(delay=0.25, fault="error")
            for create in (gpt.chat.completions.create, claude.messages.create):
                with pytest.raises(json.JSONDecodeError) as caught:
                    await create(model="sim", messages=HELLO, max_tokens=9)
                assert "llmgate error 500" in caught.value.doc


async def test_a_plain_answer_after_beats_becomes_a_stream():
    go_on = asyncio.Event()

    async def handle(wire):
        await wire.request()
        await go_on.wait()
        await wire.send(http_reply(b'{"choices":[{"message":{"content":"plain"},"finish_reason":"stop"}]}'))

    async with raw_rig(handle, plugins=[FAST, *off("health")]) as test:
        raw = await beats_then_the_rest(test, go_on, "/v1/chat/completions", b": keep-alive")
    assert (text_of(raw), events_of(raw)[-1].data) == ("plain", b"[DONE]")


async def test_beats_are_safe_in_a_stream_that_has_ids_and_no_content_type():
    async def handle(wire):
        await wire.request()
        await wire.send(SSE_HEAD.replace(b"content-type: text/event-stream\r\n", b""), chunked(b"id: 1\n" + delta("a")))
        await asyncio.sleep(0.2)
        await wire.send(chunked(b"id: 2\n" + delta("b", "stop")), chunked(b""))

    async with raw_rig(handle, plugins=[FAST, *off("health")]) as test, openai_client(test.url) as sdk:
        chunks = await sdk.chat.completions.create(model="sim", messages=HELLO, stream=True)
        assert [chunk.choices[0].delta.content async for chunk in chunks] == ["a", "b"]
        raw = (await test.chat(stream=True)).content
        assert b": keep-alive" in raw
        assert b"id:" not in raw


async def test_a_plain_response_after_a_beat_becomes_a_stream_under_one_id():
    class Late:
        @hookimpl
        @asynccontextmanager
        async def handle(self, call, call_next):
            await until(lambda: call.client.started)
            async with call_next(call.without("stream")) as reply:
                yield reply

    async with rig(plugins=[{"use": "heartbeat", "interval": 0.01}, Late()]) as test:
        reply = await test.client.post("/v1/responses", json={"model": "sim", "input": "Hi", "stream": True})
    events = chunks_of(reply.content)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == DEFAULT_ANSWER
