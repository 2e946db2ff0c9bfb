"""The known faults of translation, 13 to 18: reasoning, roles and caches."""

import json

import pytest

from llmgate.testing import Answer, SimulatedServer, rig
from tests.support import HELLO
from tests.translation.asking import (
    ask,
    both_agents,
    called,
    history,
    plain_and_streamed,
    results,
    returned,
    text,
    tools,
    user,
    with_effort,
)
from tests.translation.backends import Says, chat_saying, left_out, scripted, sent, simulated, unmarked

MARK = {"cache_control": {"type": "ephemeral"}}
THINKS_AND_CALLS = Answer("", tool_calls=[("look", {"city": "Oslo"})], reasoning="I should look.")


def system(content):
    return {"role": "system", "content": content}


def billing(suffix):
    return f"x-anthropic-billing-header: cc_version=2.1.{suffix}; cc_entrypoint=cli;"


@both_agents
@plain_and_streamed
@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
async def test_13_reasoning_of_either_name_is_shown_and_goes_back_on_the_message_with_the_call(client, name, streamed):
    says = Says(reasoning="I should look.", calls=[("a", "look", "{}")], finish="tool_calls")
    async with scripted("chat", chat_saying(says, reasoning_field=name)) as test:
        heard = await ask(test, client, streamed, tools=tools(client, "look"))
        assert heard.reasoning == says.reasoning
        await ask(test, client, **history(client, HELLO + returned(client, heard) + results(client, ("a", "Cold."))))
        _, assistant, _ = sent(test)["messages"]
        assert (assistant["reasoning_content"], assistant["tool_calls"][0]["id"]) == (says.reasoning, "a")


async def test_14_only_thinking_that_anthropic_signed_goes_to_it_from_a_messages_client():
    foreign = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("Hi.")]}
    async with simulated("anthropic", answer=Answer("Yes.", reasoning="Mine.")) as test:
        [own] = returned("messages", await ask(test, "messages", thinking={"type": "adaptive"}))
        assert own["content"][0]["signature"]
        messages = [*HELLO, foreign, user("And?"), own, user("More.")]
        await ask(test, "messages", thinking={"type": "adaptive"}, messages=messages)
        assert [message["content"] for message in sent(test)["messages"][1::2]] == [[text("Hi.")], own["content"]]
        assert not test.servers[0].refusals


@pytest.mark.parametrize("client", ["chat", "responses", "ollama"])
async def test_14_reasoning_that_another_backend_made_is_left_out_and_gets_no_signature(client):
    said = {"role": "assistant", "content": "Hi."}
    turn = {
        "chat": [said | {"reasoning_content": "Foreign."}],
        "ollama": [said | {"thinking": "Foreign."}],
        "responses": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Foreign."}]}, said],
    }[client]
    async with simulated("anthropic") as test:
        await ask(test, client, **history(client, [*HELLO, *turn, user("And?")]), **with_effort(client))
        assert sent(test)["messages"][1]["content"] == [text("Hi.")]
        assert left_out(test) == ["messages.reasoning"] and not test.servers[0].refusals


@plain_and_streamed
@pytest.mark.parametrize("client", ["chat", "responses", "ollama"])
async def test_15_a_signed_block_is_restored_before_the_call_that_it_led_to(client, streamed):
    fields = with_effort(client) | {"tools": tools(client, "look")}
    async with simulated("anthropic", answer=THINKS_AND_CALLS) as test:
        heard = await ask(test, client, streamed, **fields)
        turn = returned(client, heard) if client == "responses" else called(client, *heard.ids)
        await ask(test, client, **history(client, HELLO + turn + results(client, (heard.ids[0], "Cold."))), **fields)
        thinking, use = sent(test)["messages"][1]["content"]
        assert (thinking["thinking"], use["type"]) == (THINKS_AND_CALLS.reasoning, "tool_use")
        assert (sent(test)["thinking"]["type"], sent(test)["output_config"]) == ("adaptive", {"effort": "high"})
        assert not test.servers[0].refusals


async def test_15_thinking_is_turned_off_for_a_call_whose_signed_block_is_unknown():
    messages = HELLO + called("chat", "a") + results("chat", ("a", "Cold."))
    async with simulated("anthropic") as test:
        await ask(test, "chat", messages=messages, tools=tools("chat", "look"), reasoning_effort="high")
        assert "thinking" not in sent(test) and left_out(test) == ["reasoning_effort"]


@both_agents
async def test_16_a_late_system_message_joins_its_neighbour_and_the_prompt_only_grows(client):
    first = [user("Hello"), system("First note.")]
    second = [*first, *called(client, "a"), *results(client, ("a", "Cold.")), system("Second note.")]
    third = [*second, *called(client, "b"), system("Third note."), *results(client, ("b", "Warm."))]
    async with simulated("chat") as test:
        for items in (first, second, third):
            await ask(test, client, **history(client, items), tools=tools(client, "look"))
        one, two, three = (sent(test, number)["messages"] for number in range(3))
        assert (two[: len(one)], three[: len(two)]) == (one, two)
        assert [message["role"] for message in three] == ["user", "assistant", "tool", "assistant", "tool"]
        for message, note in zip(three[::2], ("First", "Second", "Third"), strict=True):
            assert f"{note} note." in message["content"]


async def test_16_leading_developer_messages_are_joined_into_one_system_message():
    items = [{"role": "developer", "content": words} for words in ("Two.", "Three.")]
    async with simulated("chat") as test:
        await ask(test, "responses", instructions="One.", input=items + HELLO)
        first, *others = sent(test)["messages"]
        assert (first["role"], first["content"].split(), others) == ("system", ["One.", "Two.", "Three."], HELLO)


async def test_17_the_billing_block_is_removed_and_noted():
    async with simulated("chat") as test:
        await ask(test, "messages", system=[text(billing("abc")), text("Be brief.")])
        assert (sent(test)["messages"], left_out(test)) == ([system("Be brief."), *HELLO], ["system.billing"])


async def test_17_a_system_prompt_in_the_same_text_as_the_billing_line_is_kept():
    async with simulated("chat") as test:
        await ask(test, "messages", system=f"{billing('abc')}\nBe brief.")
        assert sent(test)["messages"] == [system("Be brief."), *HELLO]


async def test_17_the_billing_block_does_not_move_a_conversation_to_another_backend():
    servers = [(SimulatedServer(kind="openai", routes=["chat"]), {"routes": ["chat"]}) for _ in range(3)]
    async with rig(*servers) as test:
        messages = [user("Tell me of Oslo. " * 200)]
        for turn in range(6):
            heard = await ask(test, "messages", system=[text(billing(turn)), text("Be brief.")], messages=messages)
            messages += [*returned("messages", heard), user("Go on.")]
        assert sorted(len(server.requests) for server in test.servers) == [0, 0, 6]


async def test_18_cache_marks_are_stripped_and_one_block_is_written_as_a_string_is():
    [tool] = tools("messages", "look")
    turn = called("messages", "a")
    plain = {"system": "Be brief.", "tools": [tool], "messages": HELLO + turn + results("messages", ("a", "Cold."))}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Cold.")], **MARK}
    marked = {"system": [text("Be brief.", **MARK)], "tools": [tool | MARK]}
    async with simulated("chat") as test:
        await ask(test, "messages", **plain)
        await ask(test, "messages", **marked, messages=[user([text("Hello", **MARK)]), *turn, user([result])])
        first, second = test.servers[0].requests
        assert first.body == second.body


@pytest.mark.parametrize("own", range(5))
async def test_18_marks_are_added_for_anthropic_up_to_four_with_the_clients_own(own):
    parts = [text(f"Part {number}.", **(MARK if number < own else {})) for number in range(5)]
    messages = [system("Be brief."), user(parts), {"role": "assistant", "content": "Hi."}, user("And?")]
    async with simulated("anthropic") as test:
        await ask(test, "chat", messages=messages)
        assert max(own, 1) <= json.dumps(sent(test)).count("cache_control") <= 4
        assert sent(test)["messages"][0]["content"][:own] == parts[:own]
        assert ("cache_control" in sent(test)["messages"][-1]["content"][-1]) == (own < 4)


@pytest.mark.parametrize("client", ["chat", "responses"])
async def test_18_the_next_turn_reads_the_last_from_anthropics_cache(client):
    async with simulated("anthropic") as test:
        items = [system("Be brief."), user("Tell me of Oslo.")]
        first = await ask(test, client, **history(client, items))
        second = await ask(test, client, **history(client, [*items, *returned(client, first), user("More.")]))
        details = second.whole["usage"]["prompt_tokens_details" if client == "chat" else "input_tokens_details"]
        assert details["cached_tokens"] == first.tokens[0]
        assert unmarked(sent(test)["messages"][0]) == unmarked(sent(test, 0)["messages"][0])
