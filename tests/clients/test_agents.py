"""Claude Code and Codex each finish a task, whatever dialect the backend speaks."""

import pytest

from llmgate.testing import SimulatedServer
from tests.clients.agents import FILES, FINAL, PICTURE_URL, PROMPT, THOUGHT, ClaudeCode, Codex, Task
from tests.clients.notes_server import NOTES
from tests.clients.transcript import read

CONTEXT = 200_000
# The server's options, its backend's options, and the path that should serve every call.
BACKENDS = {
    "chat": ({"kind": "openai", "routes": ["chat", "embeddings"], "strict": True}, {}, "/v1/chat/completions"),
    "anthropic": (
        {"kind": "anthropic", "api_key": "sk-ant"},
        {"kind": "anthropic", "api_key": "sk-ant"},
        "/v1/messages",
    ),
    "native-messages": (
        {"kind": "anthropic", "api_key": "sk-ant"},
        {"headers": {"x-api-key": "sk-ant", "anthropic-version": "2023-06-01"}},
        "/v1/messages",
    ),
    "native-responses": ({"kind": "openai", "routes": ["responses"], "strict": True}, {}, "/v1/responses"),
}


@pytest.mark.parametrize(
    ("program", "backend"),
    [
        *((program, backend) for program in (ClaudeCode, Codex) for backend in ("chat", "anthropic")),
        (ClaudeCode, "native-messages"),
        (Codex, "native-responses"),
    ],
)
async def test_a_task_with_tools_an_image_and_a_compaction(as_in_the_docs, node_modules, tmp_path, program, backend):
    server_options, backend_options, path = BACKENDS[backend]
    agent, server = program(tmp_path), SimulatedServer(["qwen3"], context=CONTEXT, **server_options)
    task = Task(agent, server)
    async with as_in_the_docs(server, **backend_options) as client:
        assert (await agent.run(client)).strip() == FINAL
        await client.rig.idle()

    search = ["search"] if program is ClaudeCode else []
    assert [name for name, _ in task.steps] == ["read", *search, "look", "view", "overflow", "compact", "finish"]
    paths = [request.path.removesuffix("/count_tokens") for request in server.requests]
    if backend == "chat":  # One 404 teaches the gateway that the route is missing.
        assert paths.pop(0) == agent.path
    assert set(paths) == {path}
    (refusal,) = server.refusals
    assert "prompt is too long" in refusal.message or refusal.code == "context_length_exceeded"
    assert not any("sk-test" in str(request.headers) for request in server.requests)

    full = read(task.request_at("overflow"))
    assert full.says(PROMPT)
    assert ("assistant", "I will read both.") in full.texts
    reads = full.called(agent.reader)[:2]
    assert [call.arguments for call in reads] == [agent.reading(name) for name in FILES]
    assert reads[0].turn == reads[1].turn
    assert [text in call.result for text, call in zip(FILES.values(), reads, strict=True)] == [True, True]
    (look,) = full.called("look")
    assert (look.name, look.arguments) == ("mcp__notes__look", {"topic": "trees"})
    assert NOTES["trees"] in look.result
    assert all("mcp__notes__look" in call.result for call in full.called("ToolSearch"))
    assert full.images == [PICTURE_URL]
    assert str(task.request_at("overflow")).count(PICTURE_URL.partition(",")[2]) == 1

    if backend == "chat":
        assert full.thoughts == [THOUGHT]
    elif program is ClaudeCode:
        # The server has checked the signature. Claude Code asks for the block without its text.
        assert full.thoughts == [""]
    # Each turn's prompt extends the one before, so the server's cache can serve most of it.
    usages = [record.usage for record in client.rig.records if record.outcome == "ok" and record.usage]
    viewing = usages[2 + len(search)]
    assert viewing.cached_tokens > 0.8 * viewing.prompt_tokens

    assert not any(
        call.arguments == agent.reading("one.txt") for call in read(task.request_at("finish")).calls.values()
    )
