"""A plugin reads and edits calls and replies once, for every dialect."""

import asyncio
import json
from base64 import urlsafe_b64decode
from contextlib import asynccontextmanager

import pytest

from llmgate import Message, hookimpl
from llmgate.testing import Answer, SimulatedServer, rig
from tests.dialects import ERRORS, PATHS, ask, request, with_tool_turn
from tests.faults.mocks import DONE, Mock, chunk, mocked, stream
from tests.support import chunks_of, read_until, text_of
from tests.test_docs import recipes

every_dialect = pytest.mark.parametrize("dialect", PATHS)
# The simulated Ollama has all four routes. On the other server, all but chat are translated.
either_way = pytest.mark.parametrize("options", [{"kind": "ollama"}, {"kind": "openai", "routes": ["chat"]}], ids=str)


class Rewriting:
    def __init__(self, change):
        self.change = change

    @hookimpl
    def rewrite(self, call):
        return call.with_messages(self.change(call.messages()))


class Editing:
    def __init__(self, edit, unit="line"):
        self.edit, self.unit = edit, unit

    @hookimpl
    @asynccontextmanager
    async def handle(self, call, call_next):
        async with call_next(call) as reply:
            yield reply.edited(call.route.dialect, self.edit, self.unit)


@every_dialect
async def test_every_dialect_reads_alike_and_an_unedited_call_keeps_its_bytes(dialect):
    seen, body = [], json.dumps(with_tool_turn(dialect, "Be brief.", "Hi", {"a": "é"}, "Done"), indent=3)
    async with rig(SimulatedServer(kind="ollama"), plugins=[Rewriting(lambda m: seen.extend(m) or m)]) as test:
        assert (await test.client.post(PATHS[dialect], content=body)).status_code == 200
    blocks = [(block.kind, block.name, block.text) for message in seen for block in message.blocks]
    assert blocks == [
        ("text", "", "Be brief."),
        ("text", "", "Hi"),
        ("tool_call", "f", '{"a":"é"}'),
        ("tool_result", "", "Done"),
    ]
    assert [(message.role, message.text) for message in seen[:3]] == [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", ""),
    ]
    assert test.servers[0].requests[0].body == body.encode()


@every_dialect
async def test_the_redaction_recipe_reaches_every_place_and_changes_nothing_else(dialect):
    def conversation(mail):
        return with_tool_turn(dialect, f"I am {mail}", f"Write to {mail}.", {"to": f"x\n{mail}"}, f"Sent to {mail}")

    async with rig(SimulatedServer(kind="ollama"), plugins=[recipes().Redact()]) as test:
        assert (await test.client.post(PATHS[dialect], json=conversation("ada@example.com"))).status_code == 200
    assert test.servers[0].requests[0].json == conversation("[email]")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/embeddings", {"input": ["a", "ada@example.com"]}),
        ("/v1/completions", {"prompt": "ada@example.com", "suffix": "ada@example.com"}),
        ("/v1/responses", {"input": "ada@example.com"}),
        ("/api/generate", {"prompt": "ada@example.com", "system": "ada@example.com"}),
        ("/api/chat", {"Messages": [{"role": "user", "content": "ada@example.com"}]}),
    ],
)
async def test_the_redaction_recipe_covers_prompts_that_are_no_conversation(path, fields):
    async with rig(SimulatedServer(kind="ollama"), plugins=[recipes().Redact()]) as test:
        await test.client.post(path, json={"model": "sim", **fields})
    expected = json.loads(json.dumps(fields).replace("ada@example.com", "[email]"))
    assert test.servers[0].requests[0].json == {"model": "sim", **expected}


@every_dialect
async def test_messages_can_be_added_and_removed(dialect):
    def change(messages):
        return [Message("system", "First."), *messages[:2], Message("assistant", "Yes?"), Message("user", "Bye")]

    server = SimulatedServer(kind="openai", routes=["chat"])
    async with rig(server, plugins=[Rewriting(change)]) as test:
        await test.client.post(PATHS[dialect], json=with_tool_turn(dialect, "Second.", "Hi", {}, "Done"))
    *system, hi, yes, bye = [(message["role"], message["content"]) for message in server.requests[-1].json["messages"]]
    assert "\n\n".join(text for role, text in system if role == "system") == "First.\n\nSecond."
    assert [hi, yes, bye] == [("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye")]


async def test_a_bare_input_becomes_a_list_when_a_message_joins_it():
    async with rig(plugins=[Rewriting(lambda messages: [*messages, Message("user", "More")])]) as test:
        await test.client.post("/v1/responses", json=request("responses"))
    assert [item["content"] for item in test.servers[0].requests[0].json["input"]] == ["Hello", "More"]


@every_dialect
@either_way
@pytest.mark.parametrize("streamed", [False, True])
async def test_text_and_tool_calls_are_edited_once_each(dialect, options, streamed):
    def edit(block):
        block.text = block.text.replace("red fox", "red red fox")
        block.name = block.name.upper()

    answer = Answer("A red fox ran.\nOne red fox", tool_calls=[("f", {"what": "red fox"}), ("g", {})])
    async with rig(SimulatedServer(answer=answer, **options), plugins=[Editing(edit)]) as test:
        got = await ask(test.url, dialect, stream=streamed)
    assert got.text == "A red red fox ran.\nOne red red fox"
    assert got.calls == [("F", {"what": "red red fox"}), ("G", {})]


@every_dialect
@either_way
async def test_the_guard_recipe_withholds_a_phrase_that_spans_events_and_frees_the_backend(dialect, options):
    server, seen = SimulatedServer(**options), []
    server.answer = Answer("Fine.\nIt is TOP SECRET\nand more", after=6, hold=asyncio.Event())
    async with rig(server, plugins=[recipes().Guard()]) as test:
        with pytest.raises(ERRORS, match="withheld"):
            await ask(test.url, dialect, stream=True, seen=seen)
        assert "".join(seen) == "Fine.\n"
        await test.idle()
        for server.answer in (Answer("It is TOP SECRET"), Answer(tool_calls=[("drop_table", {"name": "users"})])):
            for streamed in (False, True):
                reply = await test.client.post(PATHS[dialect], json=request(dialect, stream=streamed))
                assert "withheld" in reply.text
                assert not any(word in reply.text for word in ("TOP", "drop_table", "users"))


@pytest.mark.parametrize(
    ("unit", "pieces"), [("word", ["a ", "bc\n", "d"]), ("line", ["a bc\n", "d"]), ("whole", ["a bc\nd"])]
)
async def test_a_stream_comes_in_whole_units_even_with_no_finish_reason(unit, pieces):
    seen, tokens = [], chunk("a b")
    tokens["choices"][0]["logprobs"] = {"content": [{"token": "a b"}]}
    async with mocked(Mock(stream(tokens, chunk("c\nd"), DONE)), plugins=[Editing(seen.append, unit)]) as test:
        reply = await test.chat(stream=True)
    assert ([block.text for block in seen], text_of(reply.content)) == (pieces, "a bc\nd")
    assert chunks_of(reply.content)[0]["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("path", ["/v1/completions", "/completion", "/api/generate"])
async def test_completions_are_edited_too(path):
    def edit(block):
        block.text = block.text.replace("red fox", "cat")

    server = SimulatedServer(kind="ollama" if "api" in path else "llama.cpp", answer="A red fox ran")
    async with rig(server, plugins=[Editing(edit)]) as test:
        for streamed in (False, True):
            reply = await test.client.post(path, json={"model": "sim", "prompt": "Hi", "stream": streamed})
            assert ("A cat ran" in reply.text, "fox" in reply.text) == (True, False)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": [{"type": "shell_call", "action": {"commands": ["mail MAIL"]}}]},
        {"input": [{"type": "shell_call_output", "output": [{"stdout": "MAIL", "stderr": "MAIL"}]}]},
        {"input": [{"type": "apply_patch_call", "operation": {"diff": "\u0000MAIL\nMAIL"}}]},
        {"prompt": {"id": "p", "variables": {"to": "MAIL"}}},
        {"input": [{"type": "compaction", "encrypted_content": "llmgate.1.summary:MAIL"}]},
    ],
)
async def test_the_redaction_recipe_covers_the_rarer_items(fields):
    async with rig(SimulatedServer(kind="openai"), plugins=[recipes().Redact()]) as test:
        await test.client.post(
            "/v1/responses", content=json.dumps({"model": "sim", **fields}).replace("MAIL", "ada@example.com")
        )
    sent = test.servers[0].requests[0].body
    assert (sent.count(b"[email]"), b"example" in sent) == (str(fields).count("MAIL"), False)


@pytest.mark.parametrize(
    "deltas",
    [
        [{"function_call": {"name": "drop_table", "arguments": ""}}, {"function_call": {"arguments": "{}"}}],
        [{"content": [{"type": "text", "text": text}]} for text in ("TOP", " SECRET")],
    ],
)
async def test_the_guard_recipe_covers_the_rarer_deltas(deltas):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    async with mocked(Mock(stream(*chunks, chunk("", "stop"), DONE)), plugins=[recipes().Guard()]) as test:
        said = (await test.chat(stream=True)).text
    assert ("withheld" in said, "TOP" in said, "drop_table" in said) == (True, False, False)


@pytest.mark.parametrize("path", ["/v1/request", "/v1/responses/compact"])
async def test_no_route_gets_round_the_guard_recipe(path):
    async with rig(SimulatedServer(answer="TOP SECRET"), plugins=["vote", recipes().Guard()]) as test:
        reply = await test.client.post(path, json=request("chat" if path == "/v1/request" else "responses"))
    assert reply.status_code == 403


async def test_an_edit_of_signed_thinking_leaves_no_copy_of_it():
    def edit(block):
        block.text = block.text.replace("secret", "x")

    backend = SimulatedServer(kind="anthropic", answer=Answer(reasoning="A secret.")), {"kind": "anthropic"}
    async with rig(backend, plugins=[Editing(edit)]) as test:
        reply = await test.client.post("/v1/responses", json=request("responses", reasoning={"effort": "low"}))
    thought = reply.json()["output"][0]
    assert thought["summary"][0]["text"] == "A x."
    assert json.loads(urlsafe_b64decode(thought["encrypted_content"].rpartition(".")[2])).keys() == {
        "type",
        "signature",
    }


async def test_events_stay_numbered_when_beats_come_between_those_that_an_edit_holds():
    server = SimulatedServer(answer=Answer("One two\nthree four", after=3, hold=(hold := asyncio.Event())))
    async with rig(server, plugins=[recipes().Guard(), {"use": "heartbeat", "interval": 0.01}]) as test:
        async with test.client.stream("POST", "/v1/responses", json=request("responses", stream=True)) as reply:
            lines = await read_until(rest := reply.aiter_lines(), "One two")
            lines += await read_until(rest, "response.in_progress")
            hold.set()
            lines += [line async for line in rest]
    numbers = [event["sequence_number"] for event in chunks_of("\n".join([*lines, ""]).encode())]
    assert numbers == list(range(len(numbers)))
