"""What Claude Code and Codex do only with some settings or answers, on a backend that has only chat."""

import json
import re

import pytest

from llmgate import Stage, hookimpl
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer
from tests.clients.agents import ClaudeCode, Codex
from tests.clients.notes_server import NOTES
from tests.clients.transcript import read

pytestmark = pytest.mark.usefixtures("node_modules")
PATCH = "*** Begin Patch\n*** Add File: made.txt\n+quince\n*** End Patch\n"
WRITING = ("--sandbox", "workspace-write")


def chat_only(model="qwen3", context=200_000):
    return SimulatedServer([model], kind="openai", routes=["chat", "embeddings"], strict=True, context=context)


def chats(server):
    return [request.json for request in server.requests if request.path == "/v1/chat/completions"]


class Sent:
    """Keeps each request as the client sent it."""

    def __init__(self):
        self.requests = []

    @hookimpl
    def rewrite(self, call):
        self.requests.append(json.loads(call.body.raw))
        return call

    def kinds(self):
        parts = [part for request in self.requests for part in (*request.get("tools", ()), *request["input"])]
        return {part.get("type") for part in parts}


class CapFirstAnswer:
    stage = Stage.FAILOVER.after

    def __init__(self, server):
        self._server = server

    @hookimpl
    def attempt(self, call, call_next):
        return call_next(call if chats(self._server) else call.with_max_tokens(2))


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("program", "tool", "field", "options"),
    [(ClaudeCode, "Bash", "command", ("--allowedTools", "Bash")), (Codex, "exec_command", "cmd", WRITING)],
    ids=["Claude Code", "Codex"],
)
async def test_a_call_that_the_cap_has_cut_is_not_run(as_in_the_docs, tmp_path, program, tool, field, options, cut):
    server, arguments = chat_only(), json.dumps({field: "touch ran", "description": "Makes a file."})
    # A lenient parser would find a whole command in this half.
    half = arguments[: arguments.index(",") + 1]
    server.script(Answer("I will make it.", tool_calls=[(tool, half if cut else arguments)]))
    async with as_in_the_docs(server, plugins=[CapFirstAnswer(server)] * cut) as client:
        ask, words = program(tmp_path).ask, ("Make a file.", *options)
        if cut and program is Codex:  # An incomplete response ends its turn.
            await ask(client, *words, status=1)
            words = (*options, "resume", "--last", "Go on.")
        assert DEFAULT_ANSWER in await ask(client, *words)
    assert (tmp_path / "ran").exists() is not cut
    assert not server.refusals


async def test_claude_code_shows_its_context(as_in_the_docs, tmp_path):
    async with as_in_the_docs(chat_only()) as client:
        client.env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "128000"
        shown = await ClaudeCode(tmp_path).ask(client, "/context")
    assert re.search(r"Tokens:\W+[1-9][\d.]*k / 128k", shown), shown
    assert {(record.path, record.status) for record in client.rig.records} == {("/v1/messages/count_tokens", 200)}


async def test_codex_named_gpt_5_5_applies_a_patch_and_finds_a_tool(as_in_the_docs, tmp_path):
    server, sent, codex = chat_only("gpt-5.5"), Sent(), Codex(tmp_path)
    server.script(
        Answer(tool_calls=[("apply_patch", {"input": PATCH})]),
        Answer(tool_calls=[("tool_search", {"query": "look up the note on a topic"})]),
        Answer(tool_calls=[("mcp__notes__look", {"topic": "trees"})]),
    )
    async with as_in_the_docs(server, plugins=[sent]) as client:
        codex.add_notes_server()
        assert DEFAULT_ANSWER in await codex.ask(client, "--model", "gpt-5.5", *WRITING, "Make a file.")
    assert (tmp_path / "made.txt").read_text() == "quince\n"
    assert sent.kinds() >= {"custom_tool_call_output", "tool_search_output"}
    assert ["mcp__notes__look" in read(request).tools for request in chats(server)] == [False, False, True, True]
    assert NOTES["trees"] in read(chats(server)[-1]).called("look")[0].result


async def test_codex_named_gpt_6_sol_sends_its_tools_in_the_input(as_in_the_docs, tmp_path):
    server, sent = chat_only("gpt-6-sol"), Sent()
    server.script(
        Answer(tool_calls=[("functions__exec", {"input": f"text(await tools.apply_patch({json.dumps(PATCH)}))"})])
    )
    async with as_in_the_docs(server, plugins=[sent]) as client:
        assert DEFAULT_ANSWER in await Codex(tmp_path).ask(client, "--model", "gpt-6-sol", *WRITING, "Make a file.")
    assert (tmp_path / "made.txt").read_text() == "quince\n"
    assert sent.kinds() >= {"additional_tools", "custom_tool_call_output"}


async def test_codex_with_a_provider_named_openai_has_the_gateway_compact(as_in_the_docs, tmp_path):
    server, sent, codex = chat_only(), Sent(), Codex(tmp_path)
    server.script("The first answer.", "The second answer.")
    options = ("-c", 'model_providers.llmgate.name="OpenAI"', "-c", "model_auto_compact_token_limit=100")
    async with as_in_the_docs(server, plugins=[sent]) as client:
        await codex.ask(client, *options, "Hello.")
        assert DEFAULT_ANSWER in await codex.ask(client, *options, "resume", "--last", "Go on.")
    assert sent.kinds() >= {"compaction_trigger", "compaction"}
    _, summarising, after = map(read, chats(server))
    assert (summarising.tools, summarising.says("The first answer.")) == ([], True)
    assert (after.says("The first answer."), after.says("The second answer.")) == (False, True)


@pytest.mark.parametrize("told", [False, True])
async def test_codex_compacts_before_an_overflow_if_it_is_told_the_context_size(as_in_the_docs, tmp_path, told):
    server = chat_only(context=32768)
    # After this answer, the conversation fills nine tenths of the context.
    server.answer = lambda request: "word " * (30_500 - server.count(request)) if len(chats(server)) == 1 else "Done."
    server.tokens_per_event = 1000
    async with as_in_the_docs(server) as client:
        config = tmp_path / ".codex/config.toml"
        if not told:
            config.write_text(config.read_text().replace("model_context_window", "# "))
        await Codex(tmp_path).ask(client, "Hello.")
        assert (await Codex(tmp_path).ask(client, "resume", "--last", "Go on.")).strip() == "Done."
    assert read(chats(server)[-1]).says("word word") is not told
    assert not server.refusals
