"""Calls for a server that batches wait at the gateway, and not at the server."""

import asyncio

import pytest

from llmgate import Caller, GatewayError
from llmgate.testing import SimulatedServer
from tests.builtin.batching import BACKGROUND, pool, server, text, virtual

NO_TOKENS = [{"use": "slots", "tokens": False}]


async def chat_behind_a_flood(one, plugins=(), chat_caller="bob", **options):
    async with pool(one, plugins=plugins) as test:
        flood = test.flood(40, **options)
        await asyncio.sleep(5)
        chat = await test.ask("Hello", caller=chat_caller)
        return chat, max(call.whole for call in await flood)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("headers", "chat_caller"), [(BACKGROUND, "ann"), ({}, "bob"), ({}, "ann")])
@virtual
async def test_a_chat_passes_a_flood_and_the_flood_is_no_slower(kind, stream, headers, chat_caller):
    options = {"stream": stream, "headers": headers, "chat_caller": chat_caller}
    before, direct = await chat_behind_a_flood(server(kind), NO_TOKENS, **options)
    chat, seconds = await chat_behind_a_flood(one := server(kind), **options)
    assert before.first > direct / 2
    assert chat.first < direct / 8
    assert seconds < 1.05 * direct
    assert one.ranks[0].most_waiting <= 4


@pytest.mark.parametrize(
    "options", [{"path": "/v1/responses"}, {"path": "/v1/messages", "max_tokens": 5}, {"path": "/v1/embeddings"}]
)
@virtual
async def test_every_kind_of_work_is_paced(options):
    chat, seconds = await chat_behind_a_flood(server(), stream=options["path"] != "/v1/embeddings", **options)
    assert chat.first < seconds / 8 < 45 / 8


@pytest.mark.parametrize("headers", [BACKGROUND, {}])
@virtual
async def test_a_flood_pauses_for_a_short_answer_and_not_for_long(headers):
    async with pool(server()) as test:
        flood = test.flood(100, headers=headers)
        await asyncio.sleep(10)
        short = await test.ask("Hello", caller="bob", max_tokens=60)
        long = asyncio.ensure_future(test.ask("Go on", caller="bob", max_tokens=5000))
        assert max(call.whole for call in await flood) < 1.08 * 100
        await long
    assert short.whole < 5


@virtual
async def test_streams_are_paced_with_no_metrics():
    chat, seconds = await chat_behind_a_flood(server(metrics=False))
    assert chat.first < seconds / 8 < 45 / 8


@pytest.mark.parametrize("metrics", [True, False])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("tokens", [20, 3000])
@virtual
async def test_a_fast_server_is_kept_busy(metrics, stream, tokens):
    seconds = []
    for plugins in (NO_TOKENS, ()):
        async with pool(server(metrics=metrics, prefill_rate=80_000, kv_tokens=900_000), plugins=plugins) as test:
            seconds.append(max(call.whole for call in await test.flood(200, tokens, stream=stream, max_tokens=100)))
    assert seconds[1] < 1.1 * seconds[0] + 0.5


@virtual
async def test_callers_share_by_work_and_weight():
    async with pool(server()) as test:
        floods = [
            test.flood(30, 4000, "long", caller="long"),
            test.flood(120, 1000, "short", caller="short"),
            test.flood(120, 2000, "heavy", caller=Caller("heavy", weight=2)),
        ]
        done = await asyncio.gather(*floods)
    shares = [sum(call.attempt.usage.prompt_tokens for call in calls if 20 < call.first < 180) for calls in done]
    assert [share / shares[0] for share in shares] == pytest.approx([1, 1, 2], rel=0.15)


@virtual
async def test_a_higher_priority_goes_first():
    async with pool(server()) as test:
        flood = test.flood(20, 500)
        await asyncio.sleep(1)
        urgent = await test.ask(text("urgent", 4000), caller=Caller("bob", priority=1))
        await flood
    assert urgent.attempt.waited < 1.1


@virtual
async def test_short_calls_do_not_starve_a_long_one():
    async with pool(server()) as test:
        short = []
        for number in range(300):
            short.append(asyncio.ensure_future(test.ask(text(number, 700))))
            if number == 30:
                long = asyncio.ensure_future(test.ask(text("long", 8000)))
            await asyncio.sleep(0.28)
        await asyncio.gather(long, *short)
    assert 10 < long.result().attempt.waited < 40


@virtual
async def test_calls_wait_here_for_memory_and_a_short_one_still_fits():
    async with pool(one := server(prefill_rate=50_000, kv_tokens=35_000)) as test:
        flood = test.flood(12, 10_000, max_tokens=400)
        await asyncio.sleep(3)
        chat = await test.ask("Hello", caller="bob")
        calls = await flood
    assert chat.first < 0.5
    assert one.peak <= 4
    assert calls[-1].attempt.waited_for == "memory"
    assert 30_000 <= max(call.attempt.tokens_in_use for call in calls) <= 35_000


@virtual
async def test_a_call_larger_than_the_memory_is_sent_to_an_idle_server():
    async with pool(server(kv_tokens=3000)) as test:
        assert (await test.ask(text("large", 5000))).attempt.waited == 0


@virtual
async def test_a_server_that_runs_few_sequences_gets_no_long_queue():
    async with pool(one := server(sequences=2)) as test:
        await test.flood(40, 1000, max_tokens=300)
    assert one.ranks[0].most_waiting <= 6


@virtual
async def test_background_work_leaves_memory_free():
    plugins = [{"use": "slots", "leave_free": 2}]
    async with pool(one := server(prefill_rate=50_000, kv_tokens=55_000), plugins=plugins) as test:
        await test.flood(10, 10_000, max_tokens=400, headers=BACKGROUND)
    assert one.peak == 3


@virtual
async def test_stated_slots_are_a_ceiling_and_still_refuse():
    async with pool((one := server(), {"slots": 2}), limits={"wait_seconds": 5}) as test:
        asks = (test.ask(text(number, 10), max_tokens=1000) for number in range(4))
        results = await asyncio.gather(*asks, return_exceptions=True)
    assert one.peak == 2
    assert [error.code for error in results if isinstance(error, GatewayError)] == ["queue_timeout"] * 2


@pytest.mark.parametrize("limits", [{"wait_seconds": 5}, {"queue_calls": 3}, {"queue_bytes": 20_000}])
@virtual
async def test_holding_fails_no_call_that_the_server_would_have_queued(limits):
    async with pool(one := server(), limits=limits) as test:
        calls = await test.flood(30)
    assert all(call.attempt.outcome == "ok" for call in calls)
    assert one.ranks[0].most_waiting > 15


@virtual
async def test_a_hosted_api_is_never_held_back():
    hosted = SimulatedServer(kind="openai", slots=None, prefill_rate=100)
    async with pool(hosted) as test:
        calls = await test.flood(30)
    assert hosted.peak == 30
    assert not any(call.attempt.waited for call in calls)


@pytest.mark.parametrize("spare", [lambda: SimulatedServer(kind="openai", slots=None), server])
@virtual
async def test_calls_overflow_after_their_wait_and_background_work_does_not(spare):
    async with pool(server(), (spare(), {"overflow_after": 5})) as test:
        calls = await test.flood(20)
        assert {call.on for call in await test.flood(20, topic="later", headers=BACKGROUND)} == {"a"}
    assert 5 <= sum(call.on == "a" for call in calls) < 20
    assert min(call.attempt.waited for call in calls if call.on == "b") == pytest.approx(5, abs=0.1)


@virtual
async def test_a_server_with_slots_shares_the_queue():
    async with pool(server(), other := SimulatedServer(slots=2, prefill_rate=2000)) as test:
        calls = await test.flood(40)
    assert other.peak == 2
    assert max(call.whole for call in calls) < 25


@pytest.mark.parametrize("stream", [True, False])
@virtual
async def test_traffic_that_passes_us_by_does_not_starve_ours(stream):
    one = server(kv_tokens=30_000)

    async def keep_busy(other, user):
        for number in range(10_000):
            await other.ask(text(f"{user}-{number}", 2000), max_tokens=50)

    async with pool(one, plugins=NO_TOKENS) as other, pool(one) as test:
        users = [asyncio.ensure_future(keep_busy(other, user)) for user in range(20)]
        await asyncio.sleep(10)
        calls = await test.flood(20, stream=stream)
        for user in users:
            user.cancel()
        await asyncio.wait(users)
    assert max(call.whole for call in calls) < 120


@virtual
async def test_calls_that_hang_up_leave_nothing_behind():
    async with pool(server()) as test:
        flood = test.flood(20, 5000)
        await asyncio.sleep(4)
        flood.cancel()
        await asyncio.gather(flood, return_exceptions=True)
        await asyncio.sleep(5)
        (rank,) = (await test.gateway.status())["slots"]["tokens"]["a"]
        assert (rank["calls"], rank["in_use"], rank["unread"]) == (0, 0, 0)
        assert (await test.ask(text("next", 5000))).attempt.waited == 0


@pytest.mark.parametrize(
    ("kind", "priority", "asked", "sent"),
    [
        *(("vllm", 0, -5, 0), ("vllm", 0, "-5", None), ("vllm", 0, -5.0, None), ("vllm", 0, 7, 7), ("vllm", 2, -5, -2)),
        *(("sglang", 0, 5, None), ("sglang", 0, -5, None), ("sglang", 2, 5, 2), ("sglang", 2, 1, 1)),
    ],
)
@virtual
async def test_a_body_cannot_raise_a_calls_priority_at_the_server(kind, priority, asked, sent):
    async with pool(one := server(kind)) as test:
        await test.ask("Hello", caller=Caller("ann", priority=priority), priority=asked)
    assert one.requests[0].json.get("priority") == sent


@virtual
async def test_work_done_while_nobody_waited_is_not_held_against_a_caller():
    async with pool(server()) as test:
        standing = test.flood(30, topic="standing", caller="batch", headers=BACKGROUND)
        await test.flood(100, topic="earlier")
        flood = test.flood(60, caller="bob")
        await asyncio.sleep(2)
        assert (await test.ask("Hello")).first < 4
        await flood
        await standing


@virtual
async def test_a_long_prompt_keeps_its_callers_turn_however_long_it_waits():
    async with pool(server()) as test:
        floods = [test.flood(60, topic=name, caller=name) for name in ("bob", "cy", "di")]
        await asyncio.sleep(5)
        assert 30 < (await test.ask(text("long", 25_000))).first < 70
        await asyncio.gather(*floods)


@virtual
async def test_a_prompt_that_can_never_fit_is_refused_at_once_and_evicts_nothing():
    (one := server()).context = 32_768
    async with pool(one) as test:
        await test.ask(document := text("document", 5000))
        running = asyncio.ensure_future(test.ask("Go on", max_tokens=5000))
        await asyncio.sleep(2)
        with pytest.raises(GatewayError, match="maximum context length"):
            async with asyncio.timeout(1):
                await test.ask(text("large", 110_000))
        assert "cached" in (await test.ask(document, "Yes.", "Why?")).attempt.reason
        await running


@virtual
async def test_a_body_that_is_mostly_ignored_does_not_spoil_the_estimates():
    async with pool(server()) as test:
        await test.flood(5, topic="earlier")
        await test.ask(messages=[{"role": "user", "content": "Hi", "ignored": "x" * 3_000_000}], caller="bob")
        flood = test.flood(60, caller="bob")
        await asyncio.sleep(2)
        assert (await test.ask("Hello")).first < 5
        await flood
