"""Every client on every backend, with the default plugins and no `routes`."""

import contextlib
import json
import re
from dataclasses import dataclass

import pytest

from benchmarks.processes import ROOT
from llmgate import Stage, hookimpl
from llmgate.testing import Answer, SimulatedServer, loopback_client
from tests.clients import libraries
from tests.clients.agents import ClaudeCode, Codex
from tests.clients.libraries import MODEL, QUESTION
from tests.clients.transcript import read

BACKENDS = LLAMA, OLLAMA, CHAT, ANTHROPIC = "llama-server", "Ollama", "Chat only", "Anthropic"
# For each client: the name of its route, and the backends that serve it without translation.
MATRIX = {
    "OpenAI SDK, chat": ("chat", {LLAMA, OLLAMA, CHAT}),
    "OpenAI SDK, Responses": ("responses", {LLAMA, OLLAMA}),
    "Anthropic SDK": ("messages", {LLAMA, OLLAMA, ANTHROPIC}),
    "`ollama` package": ("ollama", {OLLAMA}),
    "`ollama` command": ("ollama", {OLLAMA}),
    "Pydantic AI, chat": ("chat", {LLAMA, OLLAMA, CHAT}),
    "Pydantic AI, Responses": ("responses", {LLAMA, OLLAMA}),
    "Pydantic AI, Anthropic": ("messages", {LLAMA, OLLAMA, ANTHROPIC}),
    "Claude Code": ("messages", {ANTHROPIC}),
    "Codex": ("responses", set()),
}
LIBRARIES = {
    "OpenAI SDK, chat": libraries.openai_chat,
    "OpenAI SDK, Responses": libraries.openai_responses,
    "Anthropic SDK": libraries.anthropic_messages,
    "`ollama` package": libraries.ollama_package,
    "Pydantic AI, chat": libraries.pydantic_chat,
    "Pydantic AI, Responses": libraries.pydantic_responses,
    "Pydantic AI, Anthropic": libraries.pydantic_anthropic,
}
AGENTS = {"Claude Code": ClaudeCode, "Codex": Codex}


@dataclass
class Target:
    name: str
    server: SimulatedServer | str
    options: dict

    @property
    def simulated(self):
        return isinstance(self.server, SimulatedServer)


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param in (LLAMA, OLLAMA):
        server = request.getfixturevalue("ollama" if request.param == OLLAMA else "llama_with_tools")
        return Target(request.param, server.url, {})
    common = {"models": [MODEL, "embed"], "context": 200_000, "answer": answer}
    if request.param == CHAT:
        return Target(CHAT, SimulatedServer(kind="openai", routes=["chat", "embeddings"], strict=True, **common), {})
    options = {"kind": "anthropic", "api_key": "sk-ant"}
    return Target(ANTHROPIC, SimulatedServer(**options, **common), options)


def answer(request):
    """A model that has `look_up` knows the city only from its result."""
    if "messages" not in request:  # Embeddings.
        return Answer()
    seen = read(request)
    assert seen.says(QUESTION)
    if seen.tool("look_up") and not seen.calls:
        return Answer(tool_calls=[("look_up", {"country": "France"})])
    city = seen.called("look_up")[0].result if seen.calls else "Paris"
    if seen.tool("final_result"):
        return Answer(tool_calls=[("final_result", {"city": city})])
    shape = request.get("response_format") or request.get("output_config", {}).get("format")
    return json.dumps({"city": city}) if "city" in str(shape) else f"The capital is {city}."


class Ways:
    """Keeps the header of each reply, which a client in another process does not show."""

    stage = Stage.GUARD.before

    def __init__(self):
        self.headers = []

    @hookimpl
    @contextlib.asynccontextmanager
    async def handle(self, call, call_next):
        async with call_next(call) as reply:
            if call.route.gated:
                self.headers.append(dict(reply.headers).get("x-llmgate-translation"))
            yield reply

    def check(self, client, backend, records):
        route, native = MATRIX[client]
        way = (
            "native" if backend.name in native else f"{route}-to-{'messages' if backend.name == ANTHROPIC else 'chat'}"
        )
        assert {record.outcome for record in records} == {"ok"}
        noted = [record.notes.get("translate", {}).get("way") for record in records if record.usage.completion_tokens]
        # A chat call that needs no translation is not marked.
        assert set(self.headers) == set(noted) == {None if (route, way) == ("chat", "native") else way}


class Shorten:
    """The small model reads slowly and may never stop. Every field and every kind of message and tool stays."""

    stage = Stage.FAILOVER.after

    @hookimpl
    def rewrite(self, call):
        long = [name for name in ("system", "messages", "input", "tools") if name in call.body]
        return call.with_fields(**{name: self._shortened(call.get(name)) for name in long})

    @hookimpl
    def attempt(self, call, call_next):
        # An agent asks again after an answer that reached its cap.
        return call_next(call.with_fields(stop=[".", "\n"], temperature=0).with_max_tokens(64))

    def _shortened(self, value, name=None):
        if name in ("input_schema", "parameters"):
            return {"type": "object", "properties": {}}
        if isinstance(value, dict):
            return {key: self._shortened(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._shortened(item) for item in value]
        is_long_text = name in ("text", "content", "description") and len(value or "") > len(QUESTION)
        return "Be brief." if is_long_text else value


@pytest.mark.parametrize("name", LIBRARIES)
async def test_a_library(as_in_the_docs, backend, name):
    async with as_in_the_docs(backend.server, plugins=[ways := Ways()], **backend.options) as client:
        answers = await LIBRARIES[name](client.url, tools=backend.simulated)
        await client.rig.idle()
    assert all("Paris" in text for text in answers), answers
    ways.check(name, backend, client.rig.records)
    if backend.simulated:
        assert not backend.server.refusals
        assert any(read(request.json).called("look_up") for request in backend.server.requests)


@pytest.mark.parametrize("backend", [LLAMA, OLLAMA, CHAT], indirect=True)
async def test_the_ollama_package_embeds(as_in_the_docs, backend, request):
    server, texts = (
        request.getfixturevalue("llama_embedder").url if backend.name == LLAMA else backend.server,
        ["a", "b"],
    )
    async with as_in_the_docs(server) as client, libraries.ollama_client(client.url) as sdk:
        vectors = (await sdk.embed("embed", texts)).embeddings
        async with loopback_client(client.rig.sockets[0].url if backend.simulated else server) as direct:
            own = (await direct.post("/v1/embeddings", json={"model": "embed", "input": texts})).json()["data"]
    assert vectors == [pytest.approx(entry["embedding"], abs=1e-5) for entry in own]
    assert client.rig.records[0].notes["translate"]["way"] == (
        "native" if backend.name == OLLAMA else "ollama-to-embeddings"
    )


async def test_the_ollama_command(as_in_the_docs, backend, ollama):
    program = ollama.command[0]
    async with as_in_the_docs(backend.server, plugins=[ways := Ways()], keys=False, **backend.options) as client:
        assert re.search(rf"(?m)^{MODEL}\b", await client.run(program, "list"))
        assert "tools" in await client.run(program, "show", MODEL)
        assert "Paris" in await client.run(program, "run", MODEL, QUESTION)
        await client.rig.idle()
    ways.check("`ollama` command", backend, client.rig.records)


@pytest.mark.parametrize("name", AGENTS)
async def test_an_agent(as_in_the_docs, node_modules, tmp_path, backend, name):
    agent, ways = AGENTS[name](tmp_path), Ways()
    if backend.simulated:
        (tmp_path / "note.txt").write_text("It is Paris.")
        reading = Answer(tool_calls=[(agent.reader, agent.reading("note.txt"))])
        backend.server.script(reading)
        backend.server.answer = lambda request: read(request).called(agent.reader)[0].result
    plugins = [ways] if backend.simulated else [ways, Shorten()]
    async with as_in_the_docs(backend.server, plugins=plugins, **backend.options) as client:
        assert "Paris" in await agent.ask(client, QUESTION)
        await client.rig.idle()
    assert [record.caller for record in client.rig.records] == ["me"] * (2 if backend.simulated else 1)
    ways.check(name, backend, client.rig.records)


def test_the_docs_show_this_matrix():
    table = re.search(r"(?ms)^\| Client \|.*?\n\n", (ROOT / "docs/clients.md").read_text())[0]
    head, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.strip().splitlines()]
    assert head == ["Client", *BACKENDS]
    assert rows == [
        [client, *("native" if backend in native else "translated" for backend in BACKENDS)]
        for client, (_, native) in MATRIX.items()
    ]
    assert set(MATRIX) == {*LIBRARIES, *AGENTS, "`ollama` command"}
