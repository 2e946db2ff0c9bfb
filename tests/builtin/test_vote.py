import asyncio
import itertools
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse

from benchmarks.processes import free_port
from llmgate import Backend
from llmgate.builtin.vote.compare import meaning
from llmgate.builtin.vote.tally import Tally
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, chat_body, rig, until
from tests.support import HELLO, chunks_of, hang_up, off, openai_client, queue_reaches, read_until, text_of

ALL = {"use": "vote", "wait": "all"}
PLURALITY = {"use": "vote", "require": "plurality"}


def saying(*answers, **options):
    return [SimulatedServer(answer=answer, **options) for answer in answers]


def said(reply):
    return reply.json()["choices"][0]["message"]["content"]


def counted(asked, answers):
    tally = Tally(asked)
    for number, answer in enumerate(answers):
        tally.abstain() if answer is None else tally.cast(number, answer)
    return tally


@given(st.lists(st.sampled_from([None, *"abc"]), min_size=1, max_size=5), st.integers(0, 3), st.booleans())
def test_a_vote_is_decided_exactly_when_no_pending_ballots_could_change_it(answers, pending, majority):
    def result(all_answers):
        votes = Counter(answer for answer in all_answers if answer is not None)
        (winner, count), (_, second) = [*votes.most_common(2), (None, 0), (None, 0)][:2]
        return None if count == second or (majority and 2 * count <= len(all_answers)) else winner

    possible = {result([*answers, *rest]) for rest in itertools.product([None, *"abcd"], repeat=pending)}
    tally = counted(len(answers) + pending, answers)
    assert tally.decided(majority=majority) == (len(possible) == 1)
    if not majority and not pending and tally.has_plurality:
        assert {answers[number] for number in tally.winners} == possible


def message(content=None, calls=(), **more):
    tool_calls = [{"id": str(id(call)), "function": {"name": call[0], "arguments": call[1]}} for call in calls]
    return {"choices": [{"message": {"content": content, "tool_calls": tool_calls, **more}}]}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (message(" Paris\n"), message("Paris"), True),
        (message("Paris"), message("paris"), False),
        (message('{"a": 1, "b": [2.0]}'), message('```json\n{"b":[2],"a":1}\n```'), True),
        (message('{"a": 1}'), message('{"a": true}'), False),
        (message("[1, 2]"), message("[2, 1]"), False),
        (message("4", reasoning_content="x"), message("<think>y</think>\n4", reasoning="z"), True),
        (message(calls=[("f", '{"a":1,"b":2}')]), message("", calls=[("f", '{ "b": 2, "a": 1 }')]), True),
        (message(calls=[("f", "{}")]), message(calls=[("g", "{}")]), False),
        (message("x"), {"choices": [{"text": " x"}]}, True),
    ],
)
def test_answers_are_compared_by_meaning(one, other, same):
    assert (meaning(one) == meaning(other)) is same


def test_extract_takes_the_last_match_and_abstains_without_one():
    pattern = re.compile(r"Answer: (\d+)")
    assert meaning(message("Answer: 3? No. Answer: 4"), pattern) == meaning(message("So, Answer: 4."), pattern)
    assert meaning(message("I do not know."), pattern) is None


async def test_a_faulty_server_is_outvoted_and_named():
    async with rig(*saying("wrong answer here", "right", " right\n"), plugins=[ALL]) as test:
        reply = await test.chat(redundancy=3)
    assert (said(reply).strip(), reply.headers["x-llmgate-vote"], reply.headers["x-llmgate-vote-backends"]) == (
        "right",
        "2/3",
        "3",
    )
    assert (reply.json()["usage"]["prompt_tokens"], reply.json()["usage"]["completion_tokens"]) == (6, 6)
    assert test.records[0].notes["vote"]["dissenters"] == ["a"]
    assert [server.requests[0].json for server in test.servers] == [chat_body()] * 3


async def test_the_answer_comes_as_soon_as_it_is_certain_and_the_rest_are_cancelled():
    async with rig(
        *saying(Answer(hold=asyncio.Event()), Answer("x", delay=0.1), Answer("x", delay=0.1)), plugins=["vote"]
    ) as test:
        assert (await test.chat(headers={"x-llmgate-redundancy": "3"})).headers["x-llmgate-vote"] == "2/3"
        await test.idle()
        assert test.servers[0].hang_ups == 1


async def test_a_plurality_is_enough_only_if_the_operator_says_so():
    answers = "x", "x", "y", "z"
    async with rig(*saying(*answers), plugins=[PLURALITY | {"models": {"s*": 4}, "wait": "all"}]) as test:
        reply = await test.chat()
        assert (said(reply), reply.headers["x-llmgate-vote"]) == ("x", "2/4")
        assert "x-llmgate-vote" not in (await test.chat(redundancy=1)).headers
    async with rig(*saying(*answers), plugins=["vote"]) as test:
        reply = await test.chat(redundancy=4)
        assert (reply.status_code, reply.json()["error"]["code"]) == (502, "no_majority")


async def test_a_function_may_compare():
    vote = ALL | {"compare": lambda completion: {"length": len(completion["choices"][0]["message"]["content"])}}
    async with rig(*saying("abc", "z", "xyz"), plugins=[vote]) as test:
        assert (await test.chat(redundancy=3)).headers["x-llmgate-vote"] == "2/3"


async def test_few_backends_share_the_ballots_evenly_unless_distinct():
    async with rig(*saying("x", "x"), plugins=[ALL]) as test:
        assert (await test.chat(redundancy=6)).headers["x-llmgate-vote-backends"] == "2"
        assert [len(server.requests) for server in test.servers] == [3, 3]
    async with rig(*saying("x", "x"), plugins=[ALL | {"distinct": True}]) as test:
        reply = await test.chat(redundancy=3)
        assert reply.status_code == 400
        assert "needs 3 different backends" in reply.text
        assert not any(server.requests for server in test.servers)


@pytest.mark.parametrize(("spares", "score"), [([], "2/3"), (["x"], "3/3")])
async def test_a_failed_ballot_is_replaced_on_an_unused_backend_or_abstains(spares, score):
    async with rig(*saying(Refusal(500), "x", "x", *spares), plugins=[ALL, {"use": "failover", "pause": 0}]) as test:
        assert (await test.chat(redundancy=3)).headers["x-llmgate-vote"] == score
        assert [len(server.requests) for server in test.servers[1:]] == [1] * (2 + len(spares))


async def test_a_ballot_that_dies_in_the_middle_is_replaced_too():
    async with rig(*saying(Answer(after=2, fault="die"), *[DEFAULT_ANSWER] * 3), plugins=[ALL]) as test:
        assert (await test.chat(redundancy=3, stream=True)).headers["x-llmgate-vote"] == "3/3"


@pytest.mark.parametrize(("distinct", "score", "status"), [(False, "2/2", 200), (True, "1/2", 502)])
async def test_the_vote_that_finds_a_server_dead_is_shared_as_the_next_would_be(distinct, score, status):
    vote = ALL | {"require": "majority", "distinct": distinct}
    async with rig((SimulatedServer(), {"models": ["sim"]}), plugins=[vote, *off("health")]) as test:
        test.gateway.pool.add(Backend(f"127.0.0.1:{free_port()}", models=["sim"]))
        reply = await test.chat(redundancy=2)
    assert (reply.status_code, reply.headers["x-llmgate-vote"]) == (status, score)
    assert "unreachable" in [attempt.failure for attempt in test.records[0].attempts]


async def test_when_every_ballot_fails_the_client_gets_the_cause():
    async with rig(*saying(*[Refusal(400, "bad grammar")] * 2), plugins=["vote"]) as test:
        reply = await test.chat(redundancy=3)
        assert reply.status_code == 400
        assert "bad grammar" in reply.text


async def test_a_streaming_client_gets_beats_then_the_winner_and_the_tally():
    hold, call = asyncio.Event(), [("search", {"q": 1})]
    servers = saying(*[Answer("the winner", call, hold=hold)] * 2, "no")
    async with rig(*servers, plugins=["vote", {"use": "heartbeat", "interval": 0.02}]) as test:
        async with test.stream(redundancy=3) as reply:
            lines = reply.aiter_lines()
            await read_until(lines, ": keep-alive")
            hold.set()
            raw = "\n".join([*await read_until(lines, "[DONE]"), "", ""]).encode()
        ballots = {"agreed": 2, "dissented": 1, "abstained": 0, "cancelled": 0}
        result = {"vote": "2/3", "backends": 3, "ballots": ballots}
        assert (text_of(raw), chunks_of(raw)[-1]["llmgate"]) == ("the winner", result)
        options = {"extra_body": {"redundancy": 3}, "stream_options": {"include_usage": True}}
        async with (
            openai_client(test.url) as sdk,
            sdk.chat.completions.stream(model="sim", messages=HELLO, **options) as stream,
        ):
            final = await stream.get_final_completion()
    assert (final.choices[0].message.tool_calls[0].function.name, final.choices[0].finish_reason) == (
        "search",
        "tool_calls",
    )
    assert final.usage.completion_tokens >= 4


async def test_v1_request_returns_every_ballot():
    async with rig(*saying("x", "x", Answer("slow", delay=0.1), Refusal(400, "no")), plugins=[PLURALITY]) as test:
        body = (await test.client.post("/v1/request", json=chat_body(redundancy=4))).json()
        assert (body.keys(), body["redundancy"]) == ({"redundancy", "majority_response", "responses"}, 4)
        assert body["majority_response"]["choices"][0]["message"]["content"] == "x"
        assert ["error" in response for response in body["responses"]] == [False, False, False, True]
        text = await test.client.post("/v1/request", json={"model": "sim", "prompt": "Hi", "redundancy": 2})
        assert text.json()["majority_response"]["choices"][0]["text"] == "x"


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        *(("/v1/completions", {"redundancy": bad}, "positive integer") for bad in (0, -1, 1.5, "3", True, [3])),
        ("/v1/completions", {"redundancy": 65, "n": 2}, "limits.choices"),
        ("/completion", {"redundancy": 3}, "not served for /completion"),
        ("/v1/embeddings", {"redundancy": 3}, "not served for /v1/embeddings"),
    ],
)
async def test_a_vote_that_cannot_be_held_is_a_400_that_says_why(path, fields, cause):
    async with rig(plugins=["vote"]) as test:
        reply = await test.client.post(path, json=chat_body(**fields))
        assert reply.status_code == 400
        assert cause in reply.text


async def test_votes_fan_out_beats_and_failover_work_together_on_a_full_pool():
    servers = saying(*["x {seed}"] * 3, slots=1, decode_rate=500)
    servers[0].script(Refusal(500), Refusal(503))
    plugins = ["vote", {"use": "heartbeat", "interval": 0.02}, {"use": "failover", "pause": 0.01}]
    mixes = [{"redundancy": 3}, {"redundancy": 5, "n": 2}, {"n": 4}, {"redundancy": 2, "n": 3}] * 4
    async with rig(*servers, plugins=plugins) as test:
        replies = await asyncio.gather(*(test.chat(str(i), stream=True, seed=10, **mix) for i, mix in enumerate(mixes)))
        await test.idle()
    for reply, mix in zip(replies, mixes, strict=True):
        finished = [c["index"] for chunk in chunks_of(reply.content) for c in chunk["choices"] if c["finish_reason"]]
        assert sorted(finished) == list(range(mix.get("n", 1)))
    assert b": keep-alive" in replies[-1].content


@pytest.mark.parametrize("fields", [{"redundancy": 5}, {"n": 5}, {"redundancy": 3, "n": 2}])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_frees_every_ballot_and_part(fields, stream):
    servers = saying(*[Answer(after=1, hold=asyncio.Event())] * 2, slots=1)
    async with rig(*servers, plugins=["vote"]) as test:
        call = asyncio.create_task(test.chat(stream=stream, **fields))
        await until(lambda: all(server.active for server in servers))
        await queue_reaches(test.gateway, 1 if fields == {"n": 5} else 3)
        await hang_up(call)
        await test.idle()
        assert [(len(server.requests), server.hang_ups) for server in servers] == [(1, 1)] * 2
        await until(lambda: not any(served.connections for served in test.sockets))


@pytest.mark.parametrize(
    "nonsense",
    [
        [],
        {"choices": []},
        {"choices": [{"message": "x"}]},
        {"choices": [{"message": {"content": [{"text": 1}]}}]},
        {"choices": [{"message": {"tool_calls": [{"function": {"name": []}}]}}]},
    ],
)
async def test_one_servers_nonsense_costs_only_its_own_ballot(nonsense):
    async with rig(*saying("x", "x"), plugins=[ALL]) as test:
        test.gateway.pool.add(Backend(app=JSONResponse(nonsense), models=["sim"]))
        assert (await test.chat(redundancy=3)).headers["x-llmgate-vote"] == "2/3"


async def test_ballots_that_only_reason_do_not_outvote_an_answer():
    async with rig(
        *saying(Answer("", reasoning="Hm."), Answer("", reasoning="So."), *["<think>Hm"] * 2, "42"), plugins=[PLURALITY]
    ) as test:
        reply = await test.chat(redundancy=5)
        assert (said(reply), reply.headers["x-llmgate-vote"]) == ("42", "1/5")


@pytest.mark.parametrize(
    ("answer", "winner", "score"), [(Answer("big", delay=0.05), "big", "1/3"), (Refusal(500), "small", "3/3")]
)
async def test_a_fallbacks_ballots_count_only_if_no_other_does(answer, winner, score):
    servers = *saying(answer, Refusal(500), Refusal(500)), SimulatedServer(["small"], answer="small")
    async with rig(
        *servers, plugins=[ALL | PLURALITY, {"use": "failover", "retries": 0, "fallbacks": {"sim": ["small"]}}]
    ) as test:
        reply = await test.chat(redundancy=3)
        assert (reply.json()["choices"][0]["message"]["content"], reply.headers["x-llmgate-vote"]) == (winner, score)


@pytest.mark.parametrize(("answers", "status"), [(["garbage", "1", "1"], 200), (["garbage"] * 3, 500)])
async def test_an_answer_that_compare_cannot_read_costs_only_its_ballot(answers, status):
    vote = ALL | {"compare": lambda completion: int(completion["choices"][0]["message"]["content"])}
    async with rig(*saying(*answers), plugins=[vote]) as test:
        assert (await test.chat(redundancy=3)).status_code == status


async def test_a_retried_part_stays_with_its_ballots_backend():
    servers = saying("A", "B", "C", slots=1)
    servers[0].script(Refusal(500))
    async with rig(*servers, plugins=[ALL | {"distinct": True}]) as test:
        ballots = (await test.client.post("/v1/request", json=chat_body(n=2, redundancy=2))).json()["responses"]
        assert [len({choice["message"]["content"] for choice in ballot["choices"]}) for ballot in ballots] == [1, 1]


async def test_a_server_that_says_nothing_is_a_dissenter():
    async with rig(*saying(Answer(""), "42", "42"), plugins=[ALL]) as test:
        await test.chat(redundancy=3)
        await test.idle()
        assert test.records[0].notes["vote"]["dissenters"] == ["a"]
