"""The known faults of translation, 1 to 12: tool calls, and kinds of tool."""

import json
import re

import pytest

from llmgate.testing import Answer
from tests.support import HELLO
from tests.translation.asking import (
    IMAGE_BLOCK,
    ask,
    both_agents,
    called,
    complaint,
    history,
    plain_and_streamed,
    post,
    results,
    returned,
    text,
    tools,
)
from tests.translation.backends import (
    PNG,
    PNG_URL,
    SCHEMA,
    Says,
    calling,
    chat_streaming,
    left_out,
    piece,
    scripted,
    sent,
    simulated,
    unmarked,
)

OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "Notes.", "tools": tools("responses", "look")}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR}


def offered(test):
    return [tool["function"]["name"] for tool in sent(test).get("tools", ())]


@plain_and_streamed
@pytest.mark.parametrize("given", ["call_0", None])
async def test_01_a_call_whose_id_is_absent_or_used_gets_a_new_one(given, streamed):
    async with scripted("chat", Says(calls=[(given, "look", OSLO), (given, "look", ROME)])) as test:
        messages, ids = list(HELLO), []
        for _ in range(3):
            heard = await ask(test, "messages", streamed, messages=messages, tools=tools("messages", "look"))
            messages += returned("messages", heard) + results("messages", *((i, "Cold.") for i in heard.ids))
            ids += heard.ids
        assert len(set(ids)) == 6
        assert [message["tool_call_id"] for message in sent(test)["messages"] if message["role"] == "tool"] == ids[:4]


async def test_02_ids_are_mapped_for_anthropic_alike_on_every_turn_and_never_collide():
    ids = ["functions.Bash:0", "functions_Bash_0", "functions:Bash.0", "toolu_01-A"]
    messages = HELLO + called("chat", *ids) + results("chat", *((i, i) for i in reversed(ids)))
    async with simulated("anthropic") as test:
        await ask(test, "chat", messages=messages, tools=tools("chat", "look"))
        later = messages + called("chat", ids[0]) + results("chat", (ids[0], "Again."))
        await ask(test, "chat", messages=later, tools=tools("chat", "look"))
        _, uses, answers = first = unmarked(sent(test, 0)["messages"])
        mapped = dict(zip(ids, (block["id"] for block in uses["content"]), strict=True))
        assert len(set(mapped.values())) == 4 and all(re.fullmatch(r"[\w-]+", new) for new in mapped.values())
        assert (mapped[ids[1]], mapped[ids[3]]) == (ids[1], ids[3])
        assert {block["content"][0]["text"]: block["tool_use_id"] for block in answers["content"]} == mapped
        assert unmarked(sent(test)["messages"])[:3] == first


@plain_and_streamed
async def test_02_an_id_that_is_mapped_for_a_messages_client_goes_back_as_the_backend_wrote_it(streamed):
    ids = ["functions.Bash:0", "functions_Bash_0"]
    async with scripted("chat", Says(calls=[(call_id, "look", OSLO) for call_id in ids])) as test:
        heard = await ask(test, "messages", streamed)
        assert heard.ids[1] == ids[1]
        answers = results("messages", *((call_id, "Cold.") for call_id in heard.ids))
        await ask(test, "messages", messages=HELLO + returned("messages", heard) + answers)
        _, assistant, *answered = sent(test)["messages"]
        assert [call["id"] for call in assistant["tool_calls"]] == [m["tool_call_id"] for m in answered] == ids


@both_agents
async def test_03_a_whole_call_in_the_first_chunk_is_kept_and_later_text_opens_a_new_block(client):
    answer = chat_streaming(calling(piece(0, OSLO, "look", "a")), {"content": "Asked."}, finish="tool_calls")
    async with scripted("chat", answer) as test:
        heard = await ask(test, client, True, tools=tools(client, "look"))
        assert (heard.calls, heard.text) == ([("look", {"city": "Oslo"})], "Asked.")
        kinds = [block["type"] for block in heard.whole["content" if client == "messages" else "output"]]
        assert kinds == (["tool_use", "text"] if client == "messages" else ["function_call", "message"])


@both_agents
@pytest.mark.parametrize("together", [False, True], ids=["interleaved", "in one chunk"])
async def test_04_two_calls_get_a_block_each_that_starts_and_stops_once(client, together):
    pieces = [piece(0, OSLO[:5], "look", "a"), piece(1, ROME[:9], "book", "b"), piece(0, OSLO[5:]), piece(1, ROME[9:])]
    deltas = [calling(*pieces)] if together else map(calling, pieces)
    async with scripted("chat", chat_streaming(*deltas, finish="tool_calls")) as test:
        heard = await ask(test, client, True, tools=tools(client, "look", "book"))
        assert (heard.ids, heard.calls) == (["a", "b"], [("look", {"city": "Oslo"}), ("book", {"city": "Rome"})])


@pytest.mark.parametrize(("arguments", "expected"), [(OSLO, OSLO), ("", "{}")])
async def test_05_a_call_after_thinking_has_index_0_and_arguments_that_start_empty(arguments, expected):
    says = Says(reasoning="Hm.", calls=[("toolu_1", "look", arguments)], finish="tool_calls")
    async with scripted("anthropic", says) as test:
        heard = await ask(test, "chat", True, tools=tools("chat", "look"))
        pieces = [p for chunk in heard.events[:-1] for p in chunk["choices"][0]["delta"].get("tool_calls", ())]
        assert {p["index"] for p in pieces} == {0}
        assert [p["function"]["arguments"] for p in pieces] == ["", expected]


async def test_06_the_items_of_one_turn_become_one_message_and_results_are_paired_by_id():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Both."}]}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]}
    items = [*HELLO, reasoning, *called("responses", "a", "b"), said, *results("responses", ("b", "B"), ("a", "A"))]
    async with simulated("chat") as test:
        await ask(test, "responses", input=items, tools=tools("responses", "look"))
        _, assistant, *answers = sent(test)["messages"]
        assert (assistant["reasoning_content"], assistant["content"]) == ("Both.", "Looking.")
        assert [call["id"] for call in assistant["tool_calls"]] == ["a", "b"]
        assert sorted((message["tool_call_id"], message["content"]) for message in answers) == [("a", "A"), ("b", "B")]


@both_agents
async def test_07_an_image_in_a_result_goes_in_one_user_message_after_the_last_result(client):
    parts = [{"type": "input_text", "text": "A map."}, {"type": "input_image", "image_url": PNG_URL}]
    result = [text("A map."), IMAGE_BLOCK] if client == "messages" else parts
    items = HELLO + called(client, "a", "b") + results(client, ("a", result), ("b", "Cold."))
    async with simulated("chat") as test:
        await ask(test, client, **history(client, items), tools=tools(client, "look"))
        _, _, first, second, last = sent(test)["messages"]
        assert [first["role"], second["role"], last["role"]] == ["tool", "tool", "user"]
        assert first["content"].startswith("A map.") and second["content"] == "Cold."
        assert [part["image_url"]["url"] for part in last["content"] if part["type"] == "image_url"] == [PNG_URL]
        assert json.dumps(sent(test)).count(PNG) == 1


async def test_08_a_usual_chat_request_is_made_acceptable_to_anthropic():
    messages = HELLO + called("chat", "a", "b") + results("chat", ("a", "A"), ("b", "B"))
    async with simulated("anthropic", plugins=[{"use": "translate", "max_tokens": 1234}]) as test:
        await ask(test, "chat", messages=messages, tools=tools("chat", "look"), temperature=0.5, top_p=0.9)
        kinds = [[block["type"] for block in message["content"]] for message in sent(test)["messages"]]
        assert kinds == [["text"], ["tool_use"] * 2, ["tool_result"] * 2]
        assert (sent(test)["max_tokens"], sent(test)["temperature"], left_out(test)) == (1234, 0.5, ["top_p"])
        assert "top_p" not in sent(test) and not test.servers[0].refusals


@plain_and_streamed
async def test_09_a_tool_in_a_namespace_is_flat_for_the_backend_and_apart_for_the_client(streamed):
    # The plain function has the name that joining the namespace and its tool would give.
    given = [*tools("responses", "mcp__notes__look"), NOTES]

    def calls_each(body):
        return Answer("", tool_calls=[(tool["function"]["name"], {"city": "Oslo"}) for tool in body["tools"]])

    async with simulated("chat", answer=calls_each) as test:
        heard = await ask(test, "responses", streamed, tools=given)
        names = [(item.get("namespace"), item["name"]) for item in heard.whole["output"]]
        assert names == [(None, "mcp__notes__look"), ("mcp__notes", "look")]
        items = HELLO + returned("responses", heard) + results("responses", *((i, "Cold.") for i in heard.ids))
        await ask(test, "responses", streamed, tools=given, input=items)
        assert [call["function"]["name"] for call in sent(test)["messages"][1]["tool_calls"]] == offered(test)


@plain_and_streamed
async def test_10_a_custom_tool_is_a_function_of_one_string_and_its_input_comes_back_bare(streamed):
    patch = '*** Begin Patch\n+"é"\n'

    def patches(body):
        [field] = body["tools"][0]["function"]["parameters"]["properties"]
        return Answer("", tool_calls=[("apply_patch", {field: patch})])

    async with simulated("chat", answer=patches) as test:
        heard = await ask(test, "responses", streamed, tools=[PATCH])
        [item], function = heard.whole["output"], sent(test)["tools"][0]["function"]
        assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", patch)
        assert GRAMMAR["definition"] in function["description"]
        output = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done."}
        await ask(test, "responses", tools=[PATCH], input=[*HELLO, item, output])
        [call], [field] = sent(test)["messages"][1]["tool_calls"], function["parameters"]["required"]
        assert json.loads(call["function"]["arguments"]) == {field: patch}


async def test_11_a_deferred_tool_is_withheld_until_a_result_refers_to_it():
    given = [tool | {"defer_loading": True} for tool in tools("messages", "look", "book")] + tools("messages", "find")
    found = results("messages", ("a", [{"type": "tool_reference", "tool_name": "book"}]))
    async with simulated("chat") as test:
        await ask(test, "messages", tools=given)
        assert offered(test) == ["find"]
        await ask(test, "messages", tools=given, messages=HELLO + called("messages", "a", name="find") + found)
        assert offered(test) == ["find", "book"] and "book" in sent(test)["messages"][-1]["content"]


@plain_and_streamed
async def test_11_tools_are_collected_from_search_results_and_other_input_items(streamed):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
    given = [search, tools("responses", "book")[0] | {"defer_loading": True}]
    items = [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}, *HELLO]
    async with simulated("chat") as test:
        test.servers[0].script(Answer("", tool_calls=[("tool_search", {"city": "Oslo"})]))
        [call] = (await ask(test, "responses", streamed, tools=given, input=items)).whole["output"]
        assert offered(test) == ["tool_search", "apply_patch"]
        assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"city": "Oslo"})
        deferred = NOTES | {"tools": [NOTES["tools"][0] | {"defer_loading": True}]}
        found = {"type": "tool_search_output", "call_id": call["call_id"], "execution": "client", "tools": [deferred]}
        await ask(test, "responses", tools=given, input=[*items, call, found])
        *earlier, new = offered(test)
        assert earlier == ["tool_search", "apply_patch"] and "look" in new
        assert new in sent(test)["messages"][-1]["content"]


async def test_12_a_web_search_beside_other_tools_is_left_out_and_noted():
    async with simulated("chat") as test:
        await ask(test, "responses", tools=[{"type": "web_search"}, *tools("responses", "look")])
        assert (offered(test), left_out(test)) == (["look"], ["tools.web_search"])


@both_agents
@plain_and_streamed
async def test_12_a_web_search_alone_is_refused_by_name(client, streamed):
    search = {"type": "web_search_20250305", "name": "web_search"} if client == "messages" else {"type": "web_search"}
    async with simulated("chat") as test:
        reply = await post(test, client, streamed, tools=[search])
        assert reply.status_code == 400 and not test.servers[0].requests
        assert search["type"] in complaint(reply)
