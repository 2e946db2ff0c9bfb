"""The known faults of translation, 19 to 24: endings and counts."""

import re

import pytest

from llmgate.testing import Answer
from tests.faults.mocks import DONE, stream
from tests.support import HELLO
from tests.translation.asking import (
    GENERATE_WAYS,
    WAYS,
    ask,
    both_agents,
    complaint,
    every_way,
    history,
    plain_and_streamed,
    post,
    send,
    tools,
    user,
)
from tests.translation.backends import (
    CHAT_USAGE,
    Says,
    anthropic_events,
    anthropic_saying,
    chat_chunks,
    chat_saying,
    scripted,
    sent,
    simulated,
)

WHOLE, HALF = ("a", "look", '{"city": "Oslo"}'), ("b", "look", '{"city": "Ro')


@both_agents
@plain_and_streamed
async def test_19_a_whole_call_that_ends_with_stop_is_a_call_to_run(client, streamed):
    async with scripted("chat", Says(calls=[WHOLE], finish="stop")) as test:
        heard = await ask(test, client, streamed, tools=tools(client, "look"))
        assert (heard.finish, heard.calls) == ("tool_calls", [("look", {"city": "Oslo"})])


@every_way
@pytest.mark.parametrize("finish", ["length", "content_filter"])
async def test_19_half_a_call_is_a_cut_answer_and_never_a_call_to_run(client, backend, finish):
    async with scripted(backend, Says("Looking.", calls=[WHOLE, HALF], finish=finish)) as test:
        for streamed in (False, True):
            heard = await ask(test, client, streamed, tools=tools(client, "look"))
            assert (heard.finish, heard.text, heard.ids) == (finish, "Looking.", ["a"])


@both_agents
async def test_19_a_whole_call_keeps_its_own_index_after_one_that_was_cut(client):
    async with scripted("chat", Says(calls=[HALF, WHOLE], finish="length")) as test:
        heard = await ask(test, client, True, tools=tools(client, "look"))
        assert (heard.finish, heard.ids) == ("length", ["a"])


@pytest.mark.parametrize(("client", "backend"), WAYS + GENERATE_WAYS)
@pytest.mark.parametrize("says_done", [False, True], ids=["closes", "says it is done"])
async def test_20_a_stream_with_no_finish_reason_ends_in_an_error(client, backend, says_done):
    if backend == "chat":
        events, last = chat_chunks([{"content": "Half an"}], finish=None), DONE
    else:
        *events, _, last = anthropic_events(Says("Half an"))
    async with scripted(backend, lambda body: stream(*events, *[last] * says_done)) as test:
        heard = await ask(test, client, True)
        assert heard.error and heard.finish is None


async def test_21_one_word_has_every_event_of_a_response_in_order():
    async with scripted("chat", Says("Yes")) as test:
        heard = await ask(test, "responses", True)
        assert [step.removeprefix("response.") for step in heard.steps if step != "response.in_progress"] == [
            *("created", "output_item.added", "content_part.added", "output_text.delta"),
            *("output_text.done", "content_part.done", "output_item.done", "completed"),
        ]
        assert heard.events[-2]["item"]["content"][0]["text"] == "Yes"


@plain_and_streamed
@pytest.mark.parametrize("written", [0, 15])
async def test_22_cached_tokens_come_off_the_input_tokens_of_a_message(written, streamed):
    details = {"cached_tokens": 80} | ({"cache_write_tokens": written} if written else {})
    async with scripted("chat", chat_saying(Says("Yes"), CHAT_USAGE | {"prompt_tokens_details": details})) as test:
        heard = await ask(test, "messages", streamed)
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        assert [heard.whole["usage"][name] for name in names] == [20 - written, 80, written, 7]
        if streamed:
            assert sent(test)["stream_options"] == {"include_usage": True}
            assert heard.events[0]["message"]["usage"]["input_tokens"] > 0


@plain_and_streamed
async def test_22_anthropics_three_input_counts_add_up_to_the_prompt_tokens(streamed):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 15, "output_tokens": 7}
    async with scripted("anthropic", anthropic_saying(Says("Yes"), usage)) as test:
        usage = (await ask(test, "chat", streamed)).whole["usage"]
        assert usage.items() >= CHAT_USAGE.items() and usage["prompt_tokens_details"]["cached_tokens"] == 80


async def test_23_a_count_takes_in_the_system_prompt_and_the_tools_and_needs_no_cap():
    body, counts = {"model": "sim"}, []
    async with simulated("chat") as test:
        for more in ({"messages": HELLO}, {"system": "Be brief. " * 20}, {"tools": tools("messages", "look")}):
            reply = await send(test, "/v1/messages/count_tokens?beta=true", body := body | more)
            counts.append(reply.json()["input_tokens"])
        assert 0 < counts[0] < counts[1] < counts[2]


@plain_and_streamed
async def test_24_an_overflow_is_told_to_a_messages_client_in_anthropics_words(streamed):
    async with simulated("chat", context=100) as test:
        reply = await post(test, "messages", streamed, messages=[user("word " * 300)], max_tokens=10)
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
        tokens, most = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", complaint(reply)).groups()
        assert int(tokens) >= 300 and int(most) == 100


@plain_and_streamed
@pytest.mark.parametrize("backend", ["chat", "anthropic"])
async def test_24_an_overflow_has_the_code_that_codex_reads(backend, streamed):
    async with simulated(backend, context=100) as test:
        reply = await post(test, "responses", streamed, input="word " * 300)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


@both_agents
@plain_and_streamed
@pytest.mark.parametrize("context", [1000, 32_100])
async def test_24_a_prompt_that_fits_but_not_beside_its_cap_is_answered(client, context, streamed):
    cap = {"max_tokens" if client == "messages" else "max_output_tokens": 32_000}
    async with simulated("chat", context=context, answer=Answer("Fits.")) as test:
        heard = await ask(test, client, streamed, **history(client, [user("word " * 300)]), **cap)
        assert (heard.text, heard.finish) == ("Fits.", "stop")
