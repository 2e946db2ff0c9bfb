import json
import re

import anthropic
import pytest

from llmgate.builtin.compat import Compat
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, check_plugin, rig
from tests.support import HELLO, SSE_HEAD, anthropic_client, chunked, chunks_of, off, openai_client, raw_rig


@pytest.mark.parametrize(
    ("kind", "plugins", "kept"), [("vllm", [], False), ("llama.cpp", [], True), ("llama.cpp", ["compat"], False)]
)
async def test_a_plain_call_loses_its_stream_options(kind, plugins, kept):
    async with rig(SimulatedServer(kind=kind), plugins=plugins) as test:
        await test.chat(stream_options={"include_usage": True})
    assert ("stream_options" in test.servers[0].requests[0].json) == kept


@pytest.mark.parametrize("plugins", [[], ["compat"]])
async def test_the_sdks_response_helper_works_on_llama_cpps_events(plugins):
    server = SimulatedServer(answer=Answer(DEFAULT_ANSWER, tool_calls=[("add", {"a": 1})]))
    async with rig(server, plugins=plugins) as test, openai_client(test.url) as sdk:
        async with sdk.responses.stream(model="sim", input="Hello") as stream:
            events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    snapshots = {event.type: event.snapshot for event in events if hasattr(event, "snapshot")}
    assert list(snapshots.values()) == [DEFAULT_ANSWER, '{"a": 1}']


async def test_two_tool_calls_at_index_0_stay_two():
    async def fusing(wire):
        await wire.request()
        pieces = [{"id": "a", "function": {"name": "f", "arguments": "{"}}, {"function": {"arguments": "}"}}]
        pieces += [pieces[0] | {"id": "b"}, pieces[1]]
        deltas = [{"role": "assistant"}, *({"tool_calls": [{"index": 0, "type": "function", **p}]} for p in pieces)]
        chunks = [{"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        await wire.send(SSE_HEAD, chunked(stream.encode()), chunked(b""))

    async with raw_rig(fusing, plugins=[*off("health"), "compat"]) as test, openai_client(test.url) as sdk:
        async with sdk.chat.completions.stream(model="sim", messages=HELLO) as stream:
            calls = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert [(call.id, call.function.arguments) for call in calls] == [("a", "{}"), ("b", "{}")]


async def test_reasoning_comes_under_one_name():
    server = SimulatedServer(answer=Answer(reasoning="Hm."))
    async with rig(server, plugins=[Compat(reasoning_field="reasoning")]) as test:
        assert (await test.chat()).json()["choices"][0]["message"]["reasoning"] == "Hm."
        assert chunks_of((await test.chat(stream=True)).content)[0]["choices"][0]["delta"]["reasoning"] == "Hm."


@pytest.mark.parametrize("kind", ["llama.cpp", "sglang"])
async def test_errors_come_in_the_routes_own_shape(kind):
    server = SimulatedServer(kind=kind, context=10)
    server.script(Refusal(422, "temperature is too high"))
    async with rig(server, plugins=["compat"]) as test, anthropic_client(test.url) as claude:
        reply = await test.chat()
        error = reply.json()["error"]
        assert (reply.status_code, type(error["code"]), error["param"]) == (422, str, None)
        assert "temperature is too high" in error["message"]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
            await claude.messages.create(
                model="sim", max_tokens=1, messages=[{"role": "user", "content": "word " * 20}]
            )
    assert refused.value.body["type"] == "error"


async def test_it_keeps_the_contract():
    await check_plugin(Compat())


async def test_a_kind_that_writes_its_errors_well_still_has_its_responses_repaired(monkeypatch):
    monkeypatch.setattr("llmgate.backends.kinds.ollama.Ollama.writes_errors_in_dialect", True)
    async with rig(SimulatedServer(kind="ollama")) as test:
        reply = await test.client.post("/v1/responses", json={"model": "sim", "input": "Hello"})
    assert re.search(r"_[0-9a-f]{24}$", reply.json()["id"].removeprefix("resp_"))
