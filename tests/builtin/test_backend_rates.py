"""A hosted backend's calls and tokens a minute."""

import asyncio

import pytest

from llmgate import GatewayError
from llmgate.testing import SimulatedServer
from tests.builtin.batching import pool, server, text, virtual


def hosted(**rates):
    return SimulatedServer(kind="openai", slots=None, answer="word " * 10), rates


def most_in_a_minute(times):
    return max(sum(start <= time < start + 59.9 for time in times) for start in times)


@pytest.mark.parametrize("make", [lambda: hosted(calls_per_minute=10), lambda: (server(), {"calls_per_minute": 10})])
@virtual
async def test_no_minute_has_more_calls_and_none_is_lost(make):
    async with pool(make()) as test:
        await test.ask("Hello")
        await asyncio.sleep(58)
        calls = await test.flood(25, tokens=5)
    times = [0, *(58 + call.attempt.waited for call in calls)]
    assert (most_in_a_minute(times), max(times) < 185) == (10, True)
    assert test.records[-1].waited_for == "rate"


@virtual
async def test_tokens_are_reserved_and_then_counted_as_used():
    async with pool(hosted(tokens_per_minute=5000)) as test:
        # Each reserves about 2,000 tokens and uses about 1,000, so three have ended when the next no longer fits.
        calls = await test.flood(9, tokens=1000, max_tokens=1000)
        large = await test.ask(text("large", 9000))
    assert sorted(round(call.attempt.waited / 60) for call in calls) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert 55 < large.attempt.waited < 62


@virtual
async def test_other_backends_take_what_the_rate_leaves_and_callers_share_it():
    async with pool(hosted(calls_per_minute=3), hosted(overflow_after=5)) as test:
        assert sorted(call.on for call in await test.flood(8, tokens=5)) == [*"aaa", *"bbbbb"]
    async with pool(hosted(calls_per_minute=3)) as test:
        flood = test.flood(12, tokens=5)
        await asyncio.sleep(0.5)
        assert (await test.ask("Hello", caller="bob")).first < 62
        await flood


@virtual
async def test_the_wait_for_a_rate_has_the_queues_limit():
    async with pool(hosted(calls_per_minute=1), limits={"wait_seconds": 20}) as test:
        await test.ask("One")
        with pytest.raises(GatewayError, match="wait_seconds"):
            await test.ask("Two")


@virtual
async def test_a_large_call_is_not_starved_by_small_ones():
    async with pool(hosted(tokens_per_minute=3000)) as test:
        await test.ask("Hello")
        large, small = asyncio.ensure_future(test.ask(text("large", 5000))), []
        for _ in range(30):
            await asyncio.sleep(10)
            small.append(asyncio.ensure_future(test.ask("Hello", max_tokens=5)))
        assert (await large).attempt.waited < 62
        await asyncio.gather(*small)
