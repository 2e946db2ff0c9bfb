import asyncio
import contextlib

import openai
import pytest

from llmgate.builtin.responses import Responses
from llmgate.protocol import RESPONSES
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, check_plugin, rig, until
from tests.faults.mocks import KEYS, Mock, mocked
from tests.faults.mocks import stream as events
from tests.support import off, openai_client
from tests.test_docs import recipes


def chat_only(**options):
    return SimulatedServer(kind="openai", routes=["chat"], **options)


@contextlib.asynccontextmanager
async def callers(*servers, plugins=()):
    async with rig(*servers, plugins=[KEYS, *plugins]) as test:
        async with openai_client(test.url, "ann") as ann, openai_client(test.url, "bob") as bob:
            yield test, ann.responses, bob.responses


async def respond(responses, text="Hello", stream=False, **fields):
    made = await responses.create(model="sim", input=text, stream=stream, **fields)
    return [event async for event in made][-1].response if stream else made


async def ended(responses, name):
    async with asyncio.timeout(10):
        while (response := await responses.retrieve(name)).status in ("queued", "in_progress"):
            await asyncio.sleep(0.005)
    return response


def said(server):
    return [message["content"] for message in server.requests[-1].json["messages"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "ollama", "sglang"])
async def test_a_conversation_begun_on_any_server_goes_on_on_another(kind, stream):
    async with callers(SimulatedServer(kind=kind), (chat_only(), {"overflow_after": 9})) as (test, ann, _):
        first = await respond(ann, "One", stream, instructions="Only for this turn.")
        second = await respond(ann, "Two", stream, previous_response_id=first.id)
        assert "previous_response_id" not in test.servers[0].requests[-1].json
        await test.sockets[0].kill()
        third = await respond(ann, "Three", stream, previous_response_id=second.id)
        assert said(test.servers[1]) == ["One", DEFAULT_ANSWER, "Two", DEFAULT_ANSWER, "Three"]
        assert (second.previous_response_id, third.previous_response_id, third.store) == (first.id, second.id, True)
        assert (await ann.retrieve(third.id)).model_dump() == third.model_dump()


async def test_only_its_owner_can_use_a_response():
    async with callers(chat_only()) as (test, ann, bob):
        made, sent = await respond(ann), len(test.servers[0].requests)
        for use in (bob.retrieve, bob.delete, bob.cancel, bob.input_items.list):
            with pytest.raises(openai.NotFoundError):
                await use(made.id)
        with pytest.raises(openai.BadRequestError, match=r"Previous response with id .* not found"):
            await respond(bob, previous_response_id=made.id)
        with pytest.raises(openai.NotFoundError):
            await respond(bob, [{"type": "item_reference", "id": made.output[0].id}])
        assert len(test.servers[0].requests) == sent
        await respond(
            ann, [{"role": "user", "content": "Hi"}, {"id": made.output[0].id}, {"role": "user", "content": "So?"}]
        )
        assert said(test.servers[0]) == ["Hi", DEFAULT_ANSWER, "So?"]


@pytest.mark.parametrize("authenticated", [False, True])
@pytest.mark.parametrize("how", ["store false", "deleted", "expired", "off"])
async def test_a_response_that_is_not_held_is_not_found_and_never_answered_without_its_history(how, authenticated):
    plugins = {"expired": [{"use": "responses", "keep_seconds": 1e-9}], "off": off("responses")}.get(how, [])
    async with (
        rig(chat_only(), plugins=plugins + [KEYS] * authenticated) as test,
        openai_client(test.url, "ann") as sdk,
    ):
        made = await respond(sdk.responses, store=how != "store false")
        if how == "deleted":
            await sdk.responses.delete(made.id)
        with pytest.raises(openai.NotFoundError):
            await sdk.responses.retrieve(made.id)
        with pytest.raises(openai.BadRequestError, match=r"Previous response with id .* not found"):
            await respond(sdk.responses, previous_response_id=made.id)


@pytest.mark.parametrize("stream", [False, True])
async def test_ollamas_short_ids_do_not_mix_conversations_up(stream):
    def answer(body):
        item = {"id": "msg_7", "type": "message", "role": "assistant", "content": []}
        response = {"id": "resp_7", "object": "response", "status": "completed", "store": False, "output": [item]}
        return events(*(event.raw for event in RESPONSES.as_events(response))) if body["stream"] else response

    async with mocked(ollama := Mock(answer, kind="ollama")) as test, openai_client(test.url) as sdk:
        one, two = [await respond(sdk.responses, text, stream) for text in ("One", "Two")]
        await respond(sdk.responses, "More", previous_response_id=one.id)
    assert (ollama.bodies[-1]["input"][0]["content"], one.output[0].id != two.output[0].id) == ("One", True)


async def test_no_other_path_below_responses_reaches_a_backend():
    async with rig() as test:
        assert (await test.client.post("/v1/responses/x/y", json={"model": "sim"})).status_code == 404
        assert (await test.client.delete("/v1/responses/made-elsewhere")).status_code == 404
        assert not test.servers[0].requests


async def test_a_compaction_replaces_the_history_that_it_sums_up():
    async with callers(chat_only(answer="In short.")) as (test, ann, _):
        made = await respond(ann, [{"role": "user", "content": "A long story."}, {"type": "compaction_trigger"}])
        assert (await respond(ann, "More", previous_response_id=made.id)).output_text == "In short."
        (prompt,) = said(test.servers[0])
    assert (prompt.endswith("In short.\n\nMore"), "story" in prompt) == (True, False)


async def test_input_items_come_in_pages():
    async with callers(chat_only()) as (_, ann, _):
        made = await respond(ann, "Two", previous_response_id=(await respond(ann, "One")).id)
        items = [item async for item in ann.input_items.list(made.id, limit=2)]
        assert [(item.role, item.content[0].text) for item in items] == [
            ("user", "Two"),
            ("assistant", DEFAULT_ANSWER),
            ("user", "One"),
        ]
        assert [item async for item in ann.input_items.list(made.id, limit=1, order="asc")] == items[::-1]
        with pytest.raises(openai.BadRequestError, match="limit"):
            await ann.input_items.list(made.id, limit=0)


async def test_an_item_that_is_named_many_times_neither_fills_memory_nor_loops_the_pages():
    async with (
        rig(chat_only(answer="word " * 500), limits={"body_bytes": 50_000}) as test,
        openai_client(test.url) as sdk,
    ):
        first = await respond(sdk.responses)
        named = {"type": "item_reference", "id": first.output[0].id}
        second = await respond(
            sdk.responses, [named, {"role": "user", "content": "So?"}], previous_response_id=first.id
        )
        assert len([item async for item in sdk.responses.input_items.list(second.id, limit=1)]) == 4
        with pytest.raises(openai.APIStatusError, match="body_bytes"):
            await respond(sdk.responses, [named] * 100)


async def test_a_caller_that_fills_the_memory_loses_only_its_own_oldest():
    async with callers(chat_only(), plugins=[{"use": "responses", "memory_bytes": 40_000}]) as (_, ann, bob):
        kept, flood = await respond(bob), [await respond(ann, "x" * 5000) for _ in range(10)]
        assert [(await who.retrieve(made.id)).id for who, made in ((bob, kept), (ann, flood[-1]))] == [
            kept.id,
            flood[-1].id,
        ]
        with pytest.raises(openai.NotFoundError):
            await ann.retrieve(flood[0].id)
        assert (await respond(ann, "x" * 11_000)).store is False


async def test_plugins_rewrite_the_history_once_and_a_withheld_answer_is_not_stored():
    server, book = chat_only(), recipes()
    async with callers(server, plugins=[book.Redact(), book.Guard(), recipes("python").Polite()]) as (_, ann, _):
        await respond(ann, "Two", previous_response_id=(await respond(ann, "I am ada@example.com")).id)
        assert said(server) == ["Be polite.", "I am [email]", DEFAULT_ANSWER, "Two"]
        server.script("TOP SECRET")
        events = await ann.create(model="sim", input="Tell me", stream=True)
        name = (await anext(events)).response.id
        with pytest.raises(openai.APIError, match="withheld"):
            [event async for event in events]
        with pytest.raises(openai.NotFoundError):
            await ann.retrieve(name)


async def test_a_backend_that_stores_keeps_its_responses_and_gets_the_requests_about_them():
    hosted = Mock({"id": "resp_1", "object": "response", "status": "queued", "store": True, "output": []})
    async with mocked(hosted, plugins=[KEYS]) as test, openai_client(test.url, "ann") as sdk:
        await respond(sdk.responses, background=True)
        await sdk.responses.retrieve("resp_1")
        await respond(sdk.responses, previous_response_id="resp_1")
        assert (await test.client.get("/v1/responses/resp_1", headers={"x-api-key": "bob"})).status_code == 404
    assert [sent.url.path for sent in hosted.requests] == ["/v1/responses", "/v1/responses/resp_1", "/v1/responses"]
    assert (hosted.bodies[0]["background"], hosted.bodies[2]["previous_response_id"]) == (True, "resp_1")


@pytest.mark.parametrize("server", [chat_only, SimulatedServer])
async def test_a_background_response_is_polled_continued_and_counted_once(server):
    server = server(answer=Answer(hold=(hold := asyncio.Event())))
    async with callers(server) as (test, ann, _):
        made = await respond(ann, background=True)
        assert (made.status, made.background, (await ann.retrieve(made.id)).status) == ("queued", True, "in_progress")
        with pytest.raises(openai.BadRequestError, match="has not finished"):
            await respond(ann, previous_response_id=made.id)
        hold.set()
        done = await ended(ann, made.id)
        assert (done.id, done.status, done.output_text) == (made.id, "completed", DEFAULT_ANSWER)
        await until(lambda: sum(record.usage.completion_tokens for record in test.records) == 9)
        await respond(ann, "More", previous_response_id=made.id)
        assert DEFAULT_ANSWER.encode() in server.requests[-1].body


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_cancelling_frees_the_backend(how):
    server = chat_only(answer=Answer(hold=asyncio.Event()))
    async with callers(server, plugins=[{"use": "responses", "background_calls": 1}]) as (test, ann, bob):
        made = await respond(ann, background=True)
        await until(lambda: server.active)
        with pytest.raises(openai.RateLimitError, match="background_calls"):
            await respond(ann, background=True)
        with pytest.raises(openai.NotFoundError):
            await bob.cancel(made.id)
        await getattr(ann, how)(made.id)
        await test.idle()
        assert server.hang_ups == 1
        with pytest.raises(openai.NotFoundError) if how == "delete" else contextlib.nullcontext():
            assert (await ann.cancel(made.id)).status == (await ann.retrieve(made.id)).status == "cancelled"


async def test_a_background_stream_survives_a_hang_up():
    server = SimulatedServer(answer=Answer(after=3, hold=(hold := asyncio.Event())))
    async with callers(server) as (_, ann, _):
        async with await ann.create(model="sim", input="Hello", background=True, stream=True) as stream:
            events = [await anext(stream) for _ in range(5)]
        name = events[0].response.id
        rest = await ann.retrieve(name, stream=True, starting_after=4)
        hold.set()
        events += [event async for event in rest]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if hasattr(event, "delta")) == DEFAULT_ANSWER
        assert {event.response.id for event in events if hasattr(event, "response")} == {name}
        await ended(ann, name)
        late = [event async for event in await ann.retrieve(name, stream=True, starting_after=4)]
        assert late[-1].response.output_text == DEFAULT_ANSWER


async def test_a_background_call_is_refused_at_once_if_it_can_be_and_otherwise_fails_later():
    server = SimulatedServer(answer=Refusal(400, "No.", hold=(hold := asyncio.Event())))
    async with callers(server, plugins=[{"use": "limits", "calls_at_once": 1}]) as (_, ann, _):
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            await ann.create(model="unknown", input="Hello", background=True)
        with pytest.raises(openai.BadRequestError, match="code_interpreter"):
            await respond(ann, background=True, tools=[{"type": "code_interpreter"}])
        with pytest.raises(openai.BadRequestError, match="has to be stored"):
            await respond(ann, background=True, store=False)
        made = await respond(ann, background=True)
        with pytest.raises(openai.RateLimitError, match="calls at once"):
            await respond(ann, background=True)
        hold.set()
        failed = await ended(ann, made.id)
        assert (failed.status, failed.error.code, "No." in failed.error.message) == ("failed", "invalid_prompt", True)


async def test_it_keeps_the_contract():
    await check_plugin(Responses())
