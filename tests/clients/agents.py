"""A task of several turns, the model's part in it, and how to give it to Claude Code and to Codex."""

import base64
import json
import struct
import sys
import zlib
from pathlib import Path

from llmgate.testing import Answer, Refusal
from tests.clients.transcript import read

PROMPT = "Find the three words, and look at the picture."
FILES = {"one.txt": "The first word is quince.", "two.txt": "The second word is damson."}
THOUGHT = "Both files can be read at once."
SUMMARY = "The words so far are quince, damson and medlar, and the picture is red."
FINAL = "Quince, damson, medlar."
NOTES_SERVER = str(Path(__file__).with_name("notes_server.py"))


def red_png(size=16):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head, rows = struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0), (b"\0" + b"\xff\0\0" * size) * size
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


PICTURE_URL = f"data:image/png;base64,{base64.b64encode(red_png()).decode()}"


class ClaudeCode:
    path = "/v1/messages"
    reader = viewer = "Read"

    def __init__(self, folder):
        self.folder = folder

    def reading(self, name):
        return {"file_path": str(self.folder / name)}

    viewing = reading

    async def ask(self, client, *arguments, status=0):
        return await client.run(self.folder / "node_modules/.bin/claude", "-p", *arguments, status=status)

    async def run(self, client):
        servers = json.dumps({"mcpServers": {"notes": {"command": sys.executable, "args": [NOTES_SERVER]}}})
        return await self.ask(client, PROMPT, "--mcp-config", servers, "--allowedTools", "mcp__notes__look")


class Codex:
    path = "/v1/responses"
    reader, viewer = "exec_command", "view_image"

    def __init__(self, folder):
        self.folder = folder

    def reading(self, name):
        return {"cmd": f"cat {name}"}

    def viewing(self, name):
        return {"path": str(self.folder / name)}

    async def ask(self, client, *arguments, status=0):
        command = (self.folder / "node_modules/.bin/codex", "exec", "--skip-git-repo-check")
        return await client.run(*command, *arguments, status=status)

    def add_notes_server(self):
        with (self.folder / ".codex/config.toml").open("a") as config:
            settings = {"command": sys.executable, "args": [NOTES_SERVER], "required": True}
            config.write("\n[mcp_servers.notes]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))

    async def run(self, client):
        self.add_notes_server()
        # An overflow ends Codex's turn. The next turn compacts first, if its window less all the tokens that the
        # session has used is above this limit. With the default limit, a few calls use too many.
        limit = ("-c", "model_context_window=272000", "-c", "model_auto_compact_token_limit=150000")
        await self.ask(client, *limit, PROMPT, status=1)
        return await self.ask(client, *limit, "resume", "--last", "Go on.")


class Task:
    """Writes the task's files, and becomes the server's `answer`. It chooses each step from what the request holds."""

    def __init__(self, agent, server):
        for name, text in FILES.items():
            (agent.folder / name).write_text(text)
        (agent.folder / "picture.png").write_bytes(red_png())
        self.agent, self.server, self.context = agent, server, server.context
        self.steps = []
        """The name of each step, and the request that led to it."""
        server.answer = self.answer

    def request_at(self, step):
        return next(request for name, request in self.steps if name == step)

    def answer(self, request):
        name, step = self.choose(read(request))
        self.steps.append((name, request))
        # The server then refuses in its own words. Only this request is too long, so that the summary can be made.
        self.server.context = self.server.count(request) - 1 if name == "overflow" else self.context
        return step

    def choose(self, seen):
        agent = self.agent

        def calling(ending, *arguments, **more):
            if (name := seen.tool(ending)) is None:
                return Refusal(400, f"The script needs a tool that ends with {ending}, and got {seen.tools}.")
            return Answer(tool_calls=[(name, each) for each in arguments], **more)

        if len(self.steps) > 20:
            return "lost", Refusal(400, "The script has taken too many steps.")
        if seen.says(SUMMARY):
            return "finish", FINAL
        if any(name == "overflow" for name, _ in self.steps) and "summary" in seen.latest.lower():
            return "compact", f"<summary>{SUMMARY}</summary>"  # Without the tags, Claude Code asks again.
        if not seen.called(agent.reader):
            return "read", calling(
                agent.reader, *map(agent.reading, FILES), text="I will read both.", reasoning=THOUGHT
            )
        if not seen.tool("look") and not seen.called("ToolSearch"):
            return "search", calling("ToolSearch", {"query": "select:mcp__notes__look", "max_results": 1})
        if not seen.called("look"):
            return "look", calling("look", {"topic": "trees"})
        if not any(call.arguments == agent.viewing("picture.png") for call in seen.called(agent.viewer)):
            return "view", calling(agent.viewer, agent.viewing("picture.png"))
        return "overflow", "This answer is never sent."
