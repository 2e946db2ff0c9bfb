"""The provider's queue, or the gateway's own, has no room for more deferred calls."""

import asyncio

from llmgate.testing import DEFAULT_ANSWER, until
from tests.support import hang_up

from .jobs import auth
from .scripted import QUEUE_FULL, Scripted, ask, cleaned_up, deferring, gathered, said

KEYED = {"idempotency-key": "order-1"}


def refusing(condition, **options):
    provider = Scripted(statuses=("validating", "completed"), **options)
    provider.errors = lambda lines: [QUEUE_FULL] if condition(lines) else []
    return provider


def answered(provider):
    done = [provider.lines[batch["id"]] for batch in provider.batches if batch["status"] == "completed"]
    return sorted(line["body"]["messages"][-1]["content"] for lines in done for line in lines)


async def test_a_job_that_finds_the_queue_full_is_submitted_again(tmp_path):
    provider = refusing(lambda lines: len(provider.jobs) <= 3)
    async with deferring(tmp_path, provider) as test:
        replies = await asyncio.gather(ask(test, "a"), ask(test, "b", headers=KEYED))
        assert list(map(said, replies)) == answered(provider) == ["a", "b"]
        await cleaned_up(test, provider)


async def test_so_is_one_that_is_refused_when_it_is_created(tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        provider.faults["create"] += [QUEUE_FULL] * 5
        assert (said(await ask(test)), provider.asked["create"]) == ("Hello", 6)
        await cleaned_up(test, provider)


async def test_a_job_that_is_larger_than_the_whole_queue_is_split(tmp_path):
    texts = list("abcdefghijkl")
    async with deferring(tmp_path, provider := refusing(lambda lines: len(lines) > 3), window=0.1) as test:
        assert list(map(said, await asyncio.gather(*(ask(test, text) for text in texts)))) == texts
        assert answered(provider) == texts
        await cleaned_up(test, provider)


async def test_a_call_that_never_fits_holds_up_no_other_and_is_given_up(tmp_path, monkeypatch):
    async with deferring(tmp_path, provider := refusing(lambda lines: "huge" in str(lines))) as test:
        huge = ask(test, "huge")
        assert list(map(said, await asyncio.gather(ask(test, "a"), ask(test, "b")))) == ["a", "b"]
        monkeypatch.setattr("llmgate_batch.deferred.batcher._REFUSED_SECONDS", 0)
        reply = await huge
        assert (said(reply), reply.headers["x-should-retry"]) == ((502, "batch_not_submitted"), "false")
        await cleaned_up(test, provider)


async def test_calls_that_wait_for_room_take_the_fallback_at_the_deadline(tmp_path, caplog):
    provider = refusing(lambda lines: True)
    async with deferring(tmp_path, provider, deadline=1, fallbacks={"big": "sim"}) as test:
        assert list(map(said, await asyncio.gather(ask(test), ask(test, headers=KEYED)))) == [DEFAULT_ANSWER] * 2
        await cleaned_up(test, provider)
    assert "limit reached in [hidden]" in caplog.text


async def test_one_caller_cannot_fill_the_gateway_with_calls_that_it_has_left(tmp_path):
    def keyed(name, number):
        return ask(test, "x" * 20_000, headers={"x-api-key": f"key-of-{name}", "idempotency-key": str(number)})

    options = {"plugins": [auth("ada", "bob")], "max_held_bytes": 130_000}
    async with deferring(tmp_path, provider := Scripted(), **options) as test:
        provider.held = True
        for number in range(3):
            call = keyed("ada", number)
            await gathered(test, number + 1)
            await hang_up(call)
        refused = await keyed("ada", 3)
        assert (said(refused), refused.headers.get("x-should-retry")) == ((429, "batch_queue_full"), None)
        calls = [keyed("bob", 0), keyed("ada", 0)]  # A retry needs no more room.
        await until(lambda: test.gateway.pool.get("deferred").in_flight == 2)
        provider.held = False
        assert [reply.status_code for reply in await asyncio.gather(*calls)] == [200, 200]
        await cleaned_up(test, provider)
        assert (await keyed("ada", 3)).status_code == 200
