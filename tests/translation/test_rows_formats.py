"""The known faults of translation, 25 to 30: state, formats and Ollama."""

import json
from base64 import b64encode

import pytest
from openai.types.responses import CompactedResponse

from llmgate.testing import Answer
from tests.faults.mocks import refusal
from tests.support import HELLO
from tests.translation.asking import (
    GENERATE_WAYS,
    WAYS,
    ask,
    called,
    plain_and_streamed,
    post,
    results,
    returned,
    send,
    tools,
    user,
    with_schema,
)
from tests.translation.backends import PNG, SCHEMA, Says, anthropic_saying, left_out, scripted, sent, simulated
from tests.translation.hearing import of_ollama, valid

LOOKS = Answer("", tool_calls=[("look", {"city": "Oslo"}), ("book", {"city": "Rome"})])


@plain_and_streamed
async def test_25_a_previous_response_is_replayed_before_its_tools_output(streamed):
    given = tools("responses", "look", "book")
    async with simulated("chat", answer=LOOKS) as test:
        heard = await ask(test, "responses", streamed, tools=given)
        outputs = results("responses", *((call_id, "Done.") for call_id in heard.ids))
        await ask(test, "responses", streamed, tools=given, input=outputs, previous_response_id=heard.whole["id"])
        first, assistant, *answers = sent(test)["messages"]
        assert [first] == HELLO
        assert [call["id"] for call in assistant["tool_calls"]] == [m["tool_call_id"] for m in answers] == heard.ids


@plain_and_streamed
async def test_25_an_unknown_previous_response_is_refused_and_never_answered_without_it(streamed):
    async with simulated("chat") as test:
        unstored = (await ask(test, "responses", streamed, store=False)).whole["id"]
        reply = await post(test, "responses", streamed, previous_response_id=unstored)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "previous_response_not_found")
        assert len(test.servers[0].requests) == 1


@pytest.mark.parametrize("backend", ["chat", "anthropic"])
@pytest.mark.parametrize("how", ["route", "plain trigger", "streamed trigger"])
async def test_26_compaction_uses_no_tools_and_gives_one_item_that_is_unpacked_later(backend, how):
    items = HELLO + called("responses", "a") + results("responses", ("a", "Cold."))
    fields = {"tools": tools("responses", "look"), "parallel_tool_calls": True}
    async with simulated(backend, answer="Oslo is cold.") as test:
        if how == "route":
            reply = await send(test, "/v1/responses/compact", {"model": "sim", "input": items} | fields)
            answer = valid(CompactedResponse, reply.json())
        else:
            items.append({"type": "compaction_trigger"})
            answer = (await ask(test, "responses", "streamed" in how, input=items, **fields)).whole
        assert [item["type"] for item in answer["output"]] == ["compaction"]
        assert "tools" not in sent(test) and "Cold." in json.dumps(sent(test))
        await ask(test, "responses", input=[*answer["output"], user("And Rome?")])
        assert "Oslo is cold." in json.dumps(sent(test)["messages"])


@pytest.mark.parametrize("says", [Says("Oslo is", finish="length"), Says(" ")], ids=["cut", "blank"])
async def test_26_a_summary_that_is_not_whole_is_an_error(says):
    async with scripted("chat", says) as test:
        assert (await ask(test, "responses", True, input=[*HELLO, {"type": "compaction_trigger"}])).error
        assert (await send(test, "/v1/responses/compact", {"model": "sim", "input": HELLO})).status_code == 502


@pytest.mark.parametrize(("client", "backend"), WAYS + GENERATE_WAYS)
async def test_27_a_schema_reaches_the_backend_in_its_own_field(client, backend):
    schema = SCHEMA | {"additionalProperties": False}
    async with simulated(backend, answer='{"city": "Oslo"}') as test:
        for streamed in (False, True):
            assert (await ask(test, client, streamed, **with_schema(client, schema))).text == '{"city": "Oslo"}'
            if backend == "anthropic":
                assert sent(test)["output_config"]["format"] == {"type": "json_schema", "schema": schema}
            else:
                shape = sent(test)["response_format"]
                assert (shape["type"], shape["json_schema"]["schema"]) == ("json_schema", schema)
                assert shape["json_schema"]["name"]


@pytest.mark.parametrize("client", ["chat", "responses", "ollama"])
@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', ""], ids=["an object", "an empty object"])
async def test_27_a_forced_tool_that_stands_in_for_a_schema_comes_back_as_text(client, arguments):
    def answer(body):
        if "output_config" in body:
            return refusal(400, "This model does not support output format.", type="invalid_request_error")
        [tool] = body["tools"]
        assert (tool["input_schema"], body["tool_choice"]["name"]) == (SCHEMA, tool["name"])
        return anthropic_saying(Says(calls=[("toolu_1", tool["name"], arguments)], finish="tool_calls"))(body)

    async with scripted("anthropic", answer) as test:
        for streamed in (False, True):
            heard = await ask(test, client, streamed, **with_schema(client))
            assert (json.loads(heard.text), heard.calls, heard.finish) == (json.loads(arguments or "{}"), [], "stop")


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
async def test_28_ollamas_options_are_lifted_and_it_streams_unless_told_not_to(path):
    options = {"num_predict": -1, "num_ctx": 8192, "temperature": 0, "seed": 0}
    body = {"model": "sim", "options": options} | ({"messages": HELLO} if "chat" in path else {"prompt": "Hello"})
    async with scripted("chat", Says("Yes.", "Hm.")) as test:
        heard = of_ollama(await send(test, path, body), streamed=True)
        assert (heard.text, heard.reasoning, left_out(test)) == ("Yes.", "Hm.", ["options.num_ctx"])
        assert sent(test).keys() == {"model", "messages", "stream", "stream_options", "temperature", "seed"}
        assert (sent(test)["temperature"], sent(test)["seed"]) == (0, 0)
        await send(test, path, body | {"options": {"num_predict": 5}})
        assert sent(test).get("max_tokens", sent(test).get("max_completion_tokens")) == 5


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("openai", {"reasoning_effort": "none"}),
        *((kind, {"enable_thinking": False}) for kind in ("llama.cpp", "vllm", "sglang")),
    ],
)
async def test_28_think_false_is_written_as_each_kind_of_backend_reads_it(kind, expected):
    async with scripted("chat", kind=kind, pages={"/health": {}}) as test:
        await ask(test, "ollama", think=False)
        assert sent(test).get("chat_template_kwargs", sent(test)).items() >= expected.items()


@plain_and_streamed
async def test_29_calls_come_whole_and_those_with_no_ids_are_paired_by_name_and_order(streamed):
    given = tools("ollama", "look", "book")
    async with simulated("chat", answer=LOOKS) as test:
        heard = await ask(test, "ollama", streamed, tools=given)
        assert (heard.calls, heard.whole["done_reason"]) == (LOOKS.tool_calls, "stop")
        [said] = returned("ollama", heard)
        look, book = ({"function": call["function"]} for call in said["tool_calls"])
        named = [("book", "Booked."), ("look", "First."), ("look", "Second.")]
        turn = [said | {"tool_calls": [look, look, book]}]
        turn += [{"role": "tool", "tool_name": name, "content": content} for name, content in named]
        await ask(test, "ollama", tools=given, messages=HELLO + turn)
        _, assistant, *answers = earlier = sent(test)["messages"]
        by_id = {message["tool_call_id"]: message["content"] for message in answers}
        assert [by_id[call["id"]] for call in assistant["tool_calls"]] == ["First.", "Second.", "Booked."]
        await ask(test, "ollama", tools=given, messages=HELLO + turn + turn)
        assert sent(test)["messages"][: len(earlier)] == earlier


@pytest.mark.parametrize("client", ["ollama", "generate"])
async def test_30_an_images_type_is_read_from_its_first_bytes(client):
    starts = {"jpeg": b"\xff\xd8\xff\xe0\0\x10JFIF", "gif": b"GIF89a", "webp": b"RIFF\0\0\0\0WEBPVP8 "}
    images = {"png": PNG} | {name: b64encode(start + bytes(500)).decode() for name, start in starts.items()}
    given = {"images": list(images.values())}
    async with simulated("chat") as test:
        await ask(test, client, **(given if client == "generate" else {"messages": [HELLO[0] | given]}))
        urls = [part["image_url"]["url"] for part in sent(test)["messages"][0]["content"] if "image_url" in part]
        assert urls == [f"data:image/{name};base64,{data}" for name, data in images.items()]
