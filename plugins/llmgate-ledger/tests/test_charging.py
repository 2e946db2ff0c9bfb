import asyncio
import contextlib
from decimal import Decimal

import openai
import pytest
from sqlalchemy.exc import DBAPIError

from llmgate import Caller, Claim, GatewayError, cli, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, until

FIVE = "one two three four five"


async def test_the_sdks_calls_cost_exactly_their_tokens_and_no_prompt_is_stored(database):
    prices = {"sim": {"input": 0.10, "cached_input": 0.025, "output": 0.40}}
    messages = [{"role": "user", "content": "confidential " * 40}]
    async with database.gateway(prices=prices, currency="EUR") as test:
        async with openai.AsyncOpenAI(base_url=f"{test.url}/v1", api_key="ann", max_retries=0) as sdk:
            usages = [(await sdk.chat.completions.create(model="sim", messages=messages)).usage for _ in range(3)]
        cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
        computed = sum(usage.prompt_tokens for usage in usages) - cached
        output = sum(usage.completion_tokens for usage in usages)
        cost = (computed * Decimal("0.10") + cached * Decimal("0.025") + output * Decimal("0.40")) / 10**6
        assert cached and await test.wallet() == (-cost, cost, 0)
        assert (await test.get("/v1/wallet/balance"))["currency"] == "EUR"
        counts = await test.usage("caller", "calls", "input_tokens", "cached_tokens", "output_tokens")
        assert counts == [("ann", 3, computed + cached, cached, output)]
    assert "confidential" not in repr([database.sql(f"SELECT * FROM ledger_{name}") for name in ("entries", "shares")])
    assert [path for path in database.folder.iterdir() if b"confidential" in path.read_bytes()] == []


async def test_a_stream_is_metered_without_the_client_seeing_it(database):
    async with database.gateway(SimulatedServer(kind="vllm", answer=FIVE, tokens_per_event=4)) as test:
        assert "usage" not in (await test.chat(stream=True)).text
        assert await test.wallet() == (-5, 5, 0)


async def test_failures_cost_nothing_and_a_hang_up_pays_for_what_was_made(database):
    server = SimulatedServer()
    server.script(Refusal(400), Answer(FIVE, after=2, fault="error"), Answer(FIVE, after=3, hold=asyncio.Event()))
    async with database.gateway(server) as test:
        await test.chat()
        await test.chat(stream=True)
        await test.chat(model="missing")
        async with test.stream() as reply:
            async for line in reply.aiter_lines():
                if "three" in line:
                    break
        await until(lambda: len(test.records) == 4)
        assert await test.usage("outcome", "calls", "cost") == [("cancelled", 1, "3.00"), ("failed", 3, "0.00")]


async def test_a_fallback_is_priced_as_the_model_served_and_the_failed_try_earns_nothing(database):
    servers = SimulatedServer(answer=Refusal(500)), SimulatedServer(["spare"], answer=FIVE)
    prices = {"sim": {"input": 7, "output": 7}, "spare": {"input": 0, "output": 2_000_000}}
    failover = {"use": "failover", "fallbacks": {"sim": ["spare"]}}
    async with database.gateway(*servers, prices=prices, plugins=[failover]) as test:
        assert (await test.chat()).status_code == 200
        assert await test.usage("model,backend", "cost") == [("sim", "a", "0.00"), ("spare", "b", "10.00")]
        assert await test.usage("caller", "calls") == [("ann", 1)]


async def test_every_ballot_is_attributed_and_members_split_their_backends_share_exactly(database):
    mesh = {"members": {"n1": 1, "n2": 1, "n3": 1}, "owner": {"n1": "eve", "n2": "eve", "n3": "joe"}}
    servers = (SimulatedServer(answer=FIVE), mesh), (SimulatedServer(answer=FIVE), {"owner": "lab"})
    async with database.gateway(*servers, plugins=[{"use": "vote", "wait": "all", "distinct": True}]) as test:
        assert (await test.chat(redundancy=2)).status_code == 200
        assert await test.usage("owner", "output_tokens", "cost") == [
            ("eve", 4, "3.333333334"),
            ("joe", 1, "1.666666666"),
            ("lab", 5, "5.00"),
        ]
        assert await test.wallet() == (-10, 10, 0)
    assert database.discrepancies() == []


async def test_a_call_that_names_no_model_is_priced_as_its_backends_only_one(sqlite):
    async with sqlite.gateway(SimulatedServer(answer=FIVE)) as test:
        assert (await test.client.post("/completion", json={"prompt": "Hi"})).status_code == 200
        assert await test.usage("model", "cost") == [("sim", "5.00")]


async def test_an_embedding_pays_for_input_only_and_a_pass_through_has_no_entry(sqlite):
    async with sqlite.gateway(prices={"sim": {"input": 1_000_000, "output": 1_000_000}}) as test:
        reply = await test.client.post("/v1/embeddings", json={"model": "sim", "input": FIVE})
        assert (await test.client.post("/tokenize", json={"model": "sim", "content": FIVE})).status_code == 200
        assert await test.usage("caller", "calls", "cost") == [
            ("ann", 1, f"{reply.json()['usage']['prompt_tokens']}.00")
        ]


async def test_calls_from_this_process_are_charged_too(sqlite):
    async with sqlite.gateway(SimulatedServer(answer=FIVE)) as test:
        async with test.gateway.submit("/v1/chat/completions", chat_body(), caller=Caller("bob")):
            pass
        assert await test.wallet("bob") == (-5, 5, 0)


async def test_the_database_itself_refuses_to_change_an_entry(database):
    async with database.gateway() as test:
        await test.chat()
    for statement in (
        "UPDATE ledger_entries SET amount = 0",
        "DELETE FROM ledger_entries",
        "DELETE FROM ledger_shares",
    ):
        with pytest.raises(DBAPIError, match="append-only"):
            database.sql(statement)


@pytest.mark.parametrize("priced", ["big", "big:latest"])
async def test_a_price_holds_for_every_name_of_its_model(sqlite, priced):
    prices = {"*": {"input": 0, "output": 1}, priced: {"input": 0, "output": 1_000_000}}
    async with sqlite.gateway(SimulatedServer(["big:latest"], kind="ollama", answer=FIVE), prices=prices) as test:
        for model in ("big", "big:latest"):
            await test.chat(model=model)
            assert (await test.get("/v1/estimate_cost", model=model, tokens=5))["cost"] == "5.00"
        assert await test.usage("model", "calls", "cost") == [("big:latest", 2, "10.00")]


def test_the_command_does_not_take_a_missing_file_for_an_empty_ledger(sqlite, capsys):
    assert cli.main(["ledger", "verify", "--config", str(sqlite.config())]) == 1
    assert "there is no ledger at" in capsys.readouterr().err
    assert not (sqlite.folder / "ledger.db").exists()


async def test_a_task_pays_only_what_it_has_not_paid_before(database):
    async def run(name, answer, task):
        server.script(answer)
        async with test.gateway.submit(
            "/v1/chat/completions", chat_body(), caller=Caller(name), claim=Claim(task=task)
        ):
            pass

    async with database.gateway(server := SimulatedServer()) as test:
        for answer in ("a b", "a b c d e", "a b c"):
            await run("ann", answer, "one")
        assert await test.wallet() == (-5, 5, 0)
        await run("ann", "a b", "one")
        await run("ann", "a b", "two")
        await run("bob", "a b", "one")
        assert (await test.wallet(), await test.wallet("bob")) == ((-7, 7, 0), (-2, 2, 0))
    assert (database.sql("SELECT max(waived) FROM ledger_entries"), database.discrepancies()) == ([(0,)], [])


class Guard:
    @hookimpl
    @contextlib.asynccontextmanager
    async def handle(self, call, call_next):
        async def checked(events):
            async for event in events:
                if b"five" in event.raw:
                    raise GatewayError(403, "That may not be said.")
                yield event

        async with call_next(call) as reply:
            yield reply.with_events(checked(reply.events()))


async def test_what_was_made_before_a_guard_refused_is_charged(sqlite):
    server = SimulatedServer(answer=Answer(f"{FIVE} six", after=5, hold=asyncio.Event()))
    async with sqlite.gateway(server, plugins=[Guard()]) as test:
        assert "may not be said" in (await test.chat(stream=True)).text
        assert await test.wallet() == (-5, 5, 0)


async def test_the_finished_parts_of_a_failed_stream_are_charged_and_the_lost_one_is_waived(sqlite):
    server = SimulatedServer(slots=1)
    server.script(FIVE, FIVE, Answer(FIVE, after=2, fault="error"))
    async with sqlite.gateway(server) as test:
        assert "error" in (await test.chat(stream=True, n=3)).text
        assert await test.wallet() == (-10, 10, 0)
    assert sqlite.sql("SELECT sum(amount) / sum(waived) FROM ledger_entries") == [(-5,)]
