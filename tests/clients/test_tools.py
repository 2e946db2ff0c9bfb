"""Each recipe in docs/clients.md, with the client itself."""

import ast
import json
import re
import sys
from datetime import datetime

from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig
from tests.support import HELLO, anthropic_client, fronting, openai_client

WEATHER = Answer(tool_calls=[("weather", {"city": "Oslo"})])


def shortened(value):
    """The small model reads slowly. Every field and every kind of message and tool stays."""
    if isinstance(value, dict):
        return {
            key: {"type": "object", "properties": {}} if key in ("input_schema", "parameters") else shortened(item)
            for key, item in value.items()
        }
    return (
        [shortened(item) for item in value] if isinstance(value, list) else value[:40] if type(value) is str else value
    )


async def whole_turn(as_in_the_docs, tmp_path, tool_call, *command):
    """Returns the request that carries the tool's result."""
    (tmp_path / "note.txt").write_text("The word is quince.")
    server = SimulatedServer(["qwen3"])
    server.script(Answer(tool_calls=[tool_call]))
    async with as_in_the_docs(server) as client:
        assert DEFAULT_ANSWER in await client.run(*command, "Read note.txt")
    first, second = server.requests
    assert b"quince" not in first.body
    assert b"quince" in second.body
    assert [(record.caller, record.outcome) for record in client.rig.records] == [("me", "ok")] * 2
    return shortened(second.json) | {"model": "smol"}


async def test_claude_code(as_in_the_docs, node_modules, tmp_path, pair):
    read = ("Read", {"file_path": str(tmp_path / "note.txt")})
    request = await whole_turn(as_in_the_docs, tmp_path, read, node_modules / ".bin/claude", "-p")
    async with fronting(pair[0].url, plugins=["compat"]) as test, anthropic_client(test.url) as sdk:
        async with sdk.messages.stream(
            model="smol", messages=[], max_tokens=8, extra_body=request | {"max_tokens": 8}
        ) as s:
            assert await s.get_final_text()


async def test_codex(as_in_the_docs, node_modules, tmp_path, pair):
    command = (node_modules / ".bin/codex", "exec", "--skip-git-repo-check")
    request = await whole_turn(as_in_the_docs, tmp_path, ("exec_command", {"cmd": "cat note.txt"}), *command)
    request["ignore_eos"] = True  # The tool's result holds a random id, which could tip even a greedy model to silence.
    async with fronting(pair[0].url, plugins=["compat"]) as test, openai_client(test.url) as sdk:
        async with sdk.responses.stream(model="smol", input=[], max_output_tokens=8, extra_body=request) as stream:
            events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"][-1]


async def test_langchain(as_in_the_docs):
    async with as_in_the_docs(SimulatedServer(["qwen3"], answer=WEATHER)) as client:
        (call,) = ast.literal_eval(await client.run(sys.executable, "with_langchain.py"))
    assert call["name"] == "weather"
    assert call["args"] == {"city": "Oslo"}
    assert client.rig.records[0].stream is True


async def test_node(as_in_the_docs, node_modules):
    server = SimulatedServer(["qwen3"])
    server.script(WEATHER)
    async with as_in_the_docs(server) as client:
        assert await client.run("node", "with_node.mjs") == f"{DEFAULT_ANSWER}\n"
    assert server.requests[1].json["messages"][-1]["content"] == "Sunny in Oslo"


async def test_the_ollama_package(as_in_the_docs):
    async with as_in_the_docs(SimulatedServer(["qwen3:8b"], kind="ollama")) as client:
        assert await client.run(sys.executable, "with_ollama.py") == DEFAULT_ANSWER


async def test_open_webuis_calls():
    async with rig(SimulatedServer(["qwen3:8b"], kind="ollama"), SimulatedServer()) as test:
        get, post = test.client.get, test.client.post
        assert tuple(map(int, re.sub(r"^v|-.*", "", (await get("/api/version")).json()["version"]).split("."))) > (0,)
        (model,) = [entry["model"] for entry in (await get("/api/tags")).json()["models"]]
        assert (await post("/api/show", json={"name": model, "model": model})).json()["capabilities"]
        lines = (await post("/api/chat", json={"model": model, "messages": HELLO, "stream": True})).text.splitlines()
        assert json.loads(lines[-1])["done"]
        (loaded,) = (await get("/api/ps")).json()["models"]
        assert (loaded["model"], datetime.fromisoformat(loaded["expires_at"]).year) == (model, 2100)
        assert (await post("/api/pull", json={"model": model})).status_code == 404
        assert [entry["id"] for entry in (await get("/v1/models")).json()["data"]] == [model, "sim"]
