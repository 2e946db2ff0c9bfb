"""Java's own HttpClient offers to upgrade every plain-text connection to HTTP/2."""

import asyncio
import json
import shutil

import pytest

from llmgate.testing import DEFAULT_ANSWER, SimulatedServer, chat_body, serve
from tests.support import LLMGATE, serving, text_of

PROGRAM = """
import java.net.URI;
import java.net.http.*;

class Chat {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int n = 1; n < arguments.length; n++) {
            var body = HttpRequest.BodyPublishers.ofString(arguments[n]);
            var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.mark.skipif(shutil.which("javac") is None, reason="needs a JDK: apt-get install default-jdk-headless")
async def test_plain_and_streamed_calls_on_one_connection(tmp_path):
    (tmp_path / "Chat.java").write_text(PROGRAM)
    async with serve(SimulatedServer(), lifespan="off") as server:
        (tmp_path / "llmgate.toml").write_text(f'backends = ["{server.url}"]')
        async with serving(*LLMGATE, "serve", cwd=tmp_path) as gateway:
            bodies = [json.dumps(chat_body("word " * 20_000)), json.dumps(chat_body(stream=True))]
            command = ["java", tmp_path / "Chat.java", f"{gateway.url}/v1/chat/completions", *bodies]
            java = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            plain, streamed = (await java.communicate())[0].split(b"\n", 1)
    assert json.loads(plain)["choices"][0]["message"]["content"] == text_of(streamed) == DEFAULT_ANSWER
