"""Where calls go among servers that batch, and what is known of each."""

import asyncio
import random
from collections import Counter

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from llmgate import Prefixes, hookimpl
from llmgate.builtin.slots.ranks.prefix_cache import PrefixCache
from llmgate.testing import Answer, SimulatedServer, rig, until
from tests.builtin.batching import BACKGROUND, pool, server, text, virtual


async def ranks_of(test, name="a"):
    return (await test.gateway.status())["slots"]["tokens"][name]


async def converse(test, topic, turns, tokens=3000, think=1, **options):
    texts, calls = [text(topic, tokens)], []
    for turn in range(turns):
        calls.append(await test.ask(*texts, **options))
        texts += ["word " * 5, text(f"turn{turn}", 100)]
        await asyncio.sleep(think)
    return calls


class Predictions:
    @hookimpl
    def route(self, call, backends):
        self.last = call.claim.predictions
        return backends


@pytest.mark.parametrize("stream", [True, False])
@virtual
async def test_a_servers_speeds_and_its_bytes_for_a_token_are_learned(stream):
    async with pool(
        server(prefill_rate=3000, step_seconds=0.02, attention_seconds=4e-7), plugins=[seen := Predictions()]
    ) as test:
        await asyncio.gather(*(test.ask(f"{n} " + "elephant " * 2000, stream=stream, max_tokens=50) for n in range(60)))
        for number in range(5):
            await test.ask(f"{number}: " + "elephant " * 6000, stream=stream, max_tokens=300)
        (rank,) = await ranks_of(test)
    assert seen.last["a"].prompt_tokens == pytest.approx(6000, rel=0.02)
    assert seen.last["a"].prefill == pytest.approx(2, rel=0.2)
    assert rank["kv_tokens"] == 100_000
    assert rank["decode_tokens_a_second"] == pytest.approx(50, rel=0.3)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@virtual
async def test_each_conversation_keeps_to_one_data_parallel_rank(kind):
    async with pool(one := server(kind, ranks=4)) as test:
        talks = await asyncio.gather(*(converse(test, f"topic{number}", 5) for number in range(8)))
    assert all(len({call.attempt.rank for call in calls}) == 1 for calls in talks)
    assert Counter(calls[0].attempt.rank for calls in talks) == dict.fromkeys(range(4), 2)
    assert one.computed_tokens < 8 * 3600
    assert talks[0][-1].attempt.reason.startswith("lowest predicted cost, with 9")


@virtual
async def test_no_rank_is_named_to_a_server_that_no_longer_reports_it():
    async with pool(one := server(ranks=4)) as test:
        one.metrics = False
        await asyncio.sleep(15)
        assert (await test.ask("Hello")).attempt.rank is None
    assert "x-data-parallel-rank" not in one.requests[0].headers


@virtual
async def test_a_call_waits_for_its_cache_only_while_that_is_cheaper():
    async with pool(server(), server()) as test:
        document = text("document", 10_000)
        home = (await test.ask(document)).on
        for busy_tokens, stays in ((4000, True), (60_000, False)):
            blocker = asyncio.ensure_future(test.ask(document, "Yes.", text(busy_tokens, busy_tokens)))
            await asyncio.sleep(0.1)
            assert ((await test.ask(document, "No.", "Why?")).on == home) == stays
            assert (await blocker).on == home


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
@virtual
async def test_a_server_that_is_twenty_times_slower_is_used_only_when_the_others_are_busy(kind, stream):
    def one(slower):
        if kind == "vllm":
            return server(prefill_rate=4000 / slower, step_seconds=0.01 * slower)
        return SimulatedServer(prefill_rate=4000 / slower, decode_rate=100 / slower, answer="word " * 30)

    async with pool(one(1), one(20), one(1)) as test:
        quiet = [(await test.ask(text(number, 500), max_tokens=30, stream=stream)).on for number in range(40)]
        busy = [call.on for call in await test.flood(300, 500, max_tokens=30, stream=stream)]
    assert "b" not in quiet[10:]
    assert 0 < busy.count("b") < 30


@pytest.mark.parametrize("cause", ["our calls", "others' calls", "a restart"])
@virtual
async def test_the_model_of_a_cache_forgets_when_the_server_does(cause):
    one, seen, document = server(kv_tokens=30_000), Predictions(), text("document", 5000)
    async with pool(one, plugins=[seen]) as test, pool(one) as other:
        await test.ask(document)
        await test.ask(document, "Yes.", "Why?")
        assert seen.last["a"].cached_tokens == pytest.approx(5000, rel=0.02)
        await asyncio.sleep(3)
        if cause == "a restart":
            one.ranks = server().ranks
        else:
            await (test if cause == "our calls" else other).flood(20)
        await asyncio.sleep(3)
        await test.ask(document, "No.", "Why?")
    assert seen.last["a"].cached_tokens == 0


@virtual
async def test_calls_leave_their_cache_when_its_server_has_stalled():
    async with pool(server(sequences=1), server(sequences=1)) as test:
        home = (await test.ask(document := text("document", 10_000))).on
        long = asyncio.ensure_future(test.ask(document, "Yes.", "Go on.", max_tokens=20_000))
        await asyncio.sleep(1)
        calls = await asyncio.gather(*(test.ask(document, "Yes.", text(number, 1500)) for number in range(4)))
        await long
    assert calls[-1].on != home
    assert calls[-1].first < 40


@virtual
async def test_a_server_that_others_keep_busy_is_avoided():
    busy = server()
    async with pool(busy, plugins=[{"use": "slots", "tokens": False}]) as other, pool(busy, server()) as test:
        flood = other.flood(30)
        await asyncio.sleep(5)
        assert {(await test.ask(text(number, 500))).on for number in range(5)} == {"b"}
        await flood


async def agents(plugins):
    async def agent(number):
        await asyncio.sleep(number)
        return await converse(test, f"agent{number}", 25, 10_000, think=random.Random(number).uniform(1, 4))

    async with pool(one := server(kv_tokens=100_000, prefill_rate=4000), plugins=plugins) as test:
        talks = await asyncio.gather(*map(agent, range(14)))
    return one.computed_tokens, [call for calls in talks for call in calls]


@virtual
async def test_conversations_that_outgrow_the_cache_take_turns_at_it():
    thrashing, _ = await agents([{"use": "slots", "longest_hold": 0}])
    computed, calls = await agents([])
    assert computed < thrashing / 2
    assert "warm conversations" in {call.attempt.waited_for for call in calls}
    assert max(call.attempt.waited for call in calls) < 60


@virtual
async def test_no_call_is_held_for_prompts_that_do_not_return():
    async with pool(server(kv_tokens=20_000)) as test:
        calls = [await test.ask(text(number, 6000)) for number in range(40)]
    assert not any(call.attempt.waited for call in calls)


@pytest.mark.parametrize(
    ("tokens", "headers", "held"), [(12_000, {}, True), (5000, {}, False), (12_000, BACKGROUND, False)]
)
@virtual
async def test_a_cold_call_is_held_only_if_it_would_evict_a_conversation_that_ranks_as_high(tokens, headers, held):
    async with pool(server(kv_tokens=60_000, prefill_rate=1000)) as test:
        await asyncio.gather(*(converse(test, topic, 3, 25_000, headers=headers) for topic in ("one", "two")))
        cold = await test.ask(text("cold", tokens))
    assert cold.attempt.waited_for == ("warm conversations" if held else "")
    assert cold.attempt.waited < 31


@virtual
async def test_a_router_can_add_a_cost_of_its_own():
    class Dear:
        @hookimpl
        def route(self, call, backends):
            call.claim.savings["a"] = -3 - call.claim.predictions["a"].prefill
            return backends

    async with pool(server(), server(), plugins=[Dear()]) as test:
        assert {(await test.ask(text(number, 500))).on for number in range(4)} == {"b"}
        assert {call.on for call in await test.flood(20)} == {"a", "b"}


@virtual
async def test_a_routers_order_is_obeyed():
    class PreferB:
        @hookimpl
        def route(self, call, backends):
            call.claim.keep_order = True
            return sorted(backends, key=lambda backend: backend.name != "b")

    class Reverse:
        @hookimpl
        def route(self, backends):
            return backends[::-1]

    async with pool(server(), server(), plugins=[PreferB()]) as test:
        assert {call.on for call in await test.flood(10)} == {"b"}
    async with pool(server(), server(), plugins=[Reverse()]) as test:
        assert len({call.on for call in await converse(test, "topic", 2)}) == 2


@virtual
async def test_round_robin_takes_turns_whatever_the_speeds():
    plugins = [{"use": "balance", "strategy": "round_robin"}]
    async with pool(server(), server(prefill_rate=100), plugins=plugins) as test:
        assert "".join([(await test.ask(text(number, 500))).on for number in range(6)]) == "ababab"


@virtual
async def test_a_session_stays_on_its_backend():
    async with pool(server(), server()) as test:
        calls = [await test.ask(f"Question {number}", headers={"x-session-id": "s"}) for number in range(4)]
    assert len({call.on for call in calls}) == 1


@pytest.mark.parametrize("scope", ["caller", "everyone"])
@pytest.mark.parametrize("make", [server, lambda: server("sglang"), SimulatedServer])
@virtual
async def test_a_caller_learns_nothing_of_anothers_prompt(make, scope):
    servers, secret = [make(), make()], text("secret", 3000)
    async with pool(*servers, plugins=[{"use": "affinity", "scope": scope}]) as test:
        first = await test.ask(secret)
        stolen = [each.requests[0].json.get("cache_salt") for each in servers if each.requests]
        guess = await test.ask(secret, caller="eve")
        assert (guess.on == first.on) == (scope == "everyone")
        if scope == "caller" and servers[0].ranks:
            test.gateway.pool.remove(test.gateway.pool.get(guess.on))
            for caller in ("mallory", "anonymous"):
                assert (await test.ask(secret, caller=caller, cache_salt=stolen[0])).first > 1
            assert (await test.ask(secret, caller="trudy")).first > 1
            assert (await test.ask(secret)).first < 0.1


@seed(1)
@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(0, 3)), max_size=40))
def test_the_prefix_tree_holds_what_a_list_of_blocks_would(steps):
    """The reference is vLLM's: blocks with counts of users, freed from the end, and evicted in the order freed."""
    cache, running, users, idle = PrefixCache(), [], Counter(), []
    for words, most_running in steps:
        keys = [hash((len(words[:end]), *words[:end])) for end in range(1, len(words) + 1)]
        prompt = Prefixes(keys, [10 * (i + 1) for i in range(len(keys))], 0, 10 * len(keys), 0)
        assert cache.match(prompt) == sum(key in idle or users[key] > 0 for key in keys)
        running.append((keys, cache.acquire(prompt)))
        users.update(keys)
        idle = [key for key in idle if key not in keys]
        cache.evict_to(125)
        del idle[: max(len(+users) + len(idle) - 12, 0)]
        while len(running) > most_running:
            keys, node = running.pop(0)
            cache.release(node, 0, None)
            users.subtract(keys)
            idle += [key for key in reversed(keys) if not users[key]]
        assert (cache.in_use, cache.size) == (10 * len(+users), 10 * (len(+users) + len(idle)))


async def test_a_prediction_is_not_used_once_another_call_has_taken_the_slot():
    go, hold = asyncio.Event(), asyncio.Event()

    class Slow:
        @hookimpl
        async def route(self, backends):
            await go.wait()
            return backends

    servers = [SimulatedServer(kind="vllm", answer=Answer(hold=hold)) for _ in range(2)]
    async with rig(*((server, {"slots": 1}) for server in servers), plugins=[Slow()]) as test:
        calls = [asyncio.create_task(test.chat()) for _ in range(2)]
        await until(lambda: len(test.gateway.in_progress) == 2)
        go.set()
        await until(lambda: sum(server.active for server in servers) == 2)
        hold.set()
        await asyncio.gather(*calls)
    assert [server.peak for server in servers] == [1, 1]
