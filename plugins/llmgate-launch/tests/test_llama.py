"""Real llama-servers, under the real command, through the official SDK."""

import asyncio
import re
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from llmgate.testing import chat_body, loopback_client
from tests.support import HELLO, LLMGATE, openai_client, serving

MANUAL = Path(__file__).parents[3] / "docs/launch.md"


async def greet(sdk, model="smol"):
    raw = await sdk.chat.completions.with_raw_response.create(model=model, messages=HELLO, max_tokens=3, temperature=0)
    assert raw.parse().choices[0].message.content.startswith("Hello")
    return raw.headers["x-llmgate-backend"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
async def test_one_file_launches_two_serves_a_cold_call_survives_a_kill_and_leaves_nothing(site, real_llama, ending):
    program, model = real_llama
    command = [program, "-m", model, "--port", "{port}", "-np", 1, "-c", 512, "-t", 1]
    site.write({"models": ["smol"], "command": command, "devices": ["a", "b"], "on_demand": True})
    async with (
        serving(*LLMGATE, "serve", cwd=site.folder) as gateway,
        openai_client(gateway.url) as sdk,
        loopback_client(gateway.url) as admin,
    ):

        async def servers():
            return (await admin.get("/admin/status")).json()["plugins"]["launch"]

        assert [server["phase"] for server in (await servers()).values()] == ["stopped"] * 2
        assert set(await asyncio.gather(*(greet(sdk) for _ in range(4)))) == {"smol@a", "smol@b"}

        victim = psutil.Process((await servers())["smol@a"]["pid"])
        assert victim.name() == "llama-server"
        calls = [asyncio.create_task(greet(sdk)) for _ in range(6)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        victim.kill()
        await asyncio.gather(*calls, *(greet(sdk) for _ in range(4)))

        async def serves_again():
            return (
                "smol@a" in await asyncio.gather(greet(sdk), greet(sdk)) and (await servers())["smol@a"]["starts"] == 2
            )

        await site.until(serves_again)
        assert [process.name() for process in site.processes()].count("llama-server") == 2
        gateway.process.send_signal(ending)
        await site.until(lambda: not site.processes())


async def test_by_default_only_the_gateways_workers_can_call_a_server(site, real_llama):
    program, model = real_llama
    server = {"models": ["smol"], "command": [program, "-m", model, "--port", "{port}", "-c", 512, "-t", 1]}
    async with site.gateway(server) as owner, site.gateway() as other:
        for worker in (owner, other):
            async with openai_client(worker.url) as sdk:
                await greet(sdk)
        status = await owner.status("smol")
        direct = f"http://127.0.0.1:{status['port']}/v1/chat/completions"
        assert (await owner.client.post(direct, json=chat_body(max_tokens=1))).status_code == 401
        key = psutil.Process(status["pid"]).environ()["LLAMA_API_KEY"]
        for path in ("/admin/status", "/admin/backends"):
            assert key not in (await owner.client.get(path)).text


@pytest.mark.slow
async def test_one_command_serves_real_answers_from_nothing(site, real_llama):
    program, model = real_llama
    command = *LLMGATE, "launch", model, "--llama-server", program, "--port", "0", "--", "-c", "512", "-t", "1"
    process = await asyncio.create_subprocess_exec(*command, cwd=site.folder, stdout=asyncio.subprocess.PIPE)
    try:
        async with openai_client(re.search(r"(http\S+)/v1", (await process.stdout.readline()).decode())[1]) as sdk:
            assert await greet(sdk) == "smol"
    finally:
        process.send_signal(signal.SIGINT)
        await process.communicate()
    assert (process.returncode, site.processes(), list(Path(tempfile.gettempdir()).iterdir())) == (0, [], [])


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["# Launching servers", "### llama-server", "## Sharing a device"])
async def test_the_examples_in_the_docs(site, real_llama, monkeypatch, heading):
    program, model = real_llama
    example = re.search(rf"(?ms)^{heading}$.*?^```toml\n(.*?)^```", MANUAL.read_text())[1]
    site.file.write_text(example)
    for name in set(re.findall(r"\w+\.gguf", example)):
        (site.folder / name).symlink_to(model)
    monkeypatch.setenv("PATH", str(Path(program).parent), prepend=":")
    async with site.gateway() as test, openai_client(test.url) as sdk:
        for name in test.gateway.pool.models():
            assert (await greet(sdk, name)).startswith(name)
