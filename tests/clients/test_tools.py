"""Each recipe in docs/clients.md, with the client itself. test_matrix.py runs those of the two agents."""

import ast
import json
import re
import sys
from datetime import datetime

from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig
from tests.support import HELLO

WEATHER = Answer(tool_calls=[("weather", {"city": "Oslo"})])


async def test_langchain(as_in_the_docs):
    async with as_in_the_docs(SimulatedServer(["qwen3"], answer=WEATHER)) as client:
        (call,) = ast.literal_eval(await client.run(sys.executable, "with_langchain.py"))
    assert call["name"] == "weather"
    assert call["args"] == {"city": "Oslo"}
    assert client.rig.records[0].stream is True


async def test_pydantic_ai(as_in_the_docs):
    server = SimulatedServer(["qwen3"], kind="openai", routes=["chat"], strict=True)
    server.script(WEATHER, Answer(tool_calls=[("final_result", {"city": "Oslo", "sunny": True})]))
    async with as_in_the_docs(server) as client:
        assert await client.run(sys.executable, "with_pydantic_ai.py") == "city='Oslo' sunny=True\n"
    assert server.requests[-1].json["messages"][-1]["content"] == "Sunny in Oslo"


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
        model, other = [entry["model"] for entry in (await get("/api/tags")).json()["models"]]
        assert (await post("/api/show", json={"name": model, "model": model})).json()["capabilities"]
        lines = (await post("/api/chat", json={"model": model, "messages": HELLO, "stream": True})).text.splitlines()
        assert json.loads(lines[-1])["done"]
        (loaded,) = (await get("/api/ps")).json()["models"]
        assert (loaded["model"], datetime.fromisoformat(loaded["expires_at"]).year) == (model, 2100)
        assert (await post("/api/pull", json={"model": model})).status_code == 404
        assert (
            [entry["id"] for entry in (await get("/v1/models")).json()["data"]] == [model, other] == ["qwen3:8b", "sim"]
        )
