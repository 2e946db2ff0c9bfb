"""The `openai` SDK, gateways as processes, nginx and llama-server."""

import asyncio
import sys

import openai
import pytest

from benchmarks.processes import Process, free_port, running
from benchmarks.routers import nginx_config
from tests.conftest import llama, nginx  # noqa: F401
from tests.support import openai_client
from tests.test_benchmarks import run as run_benchmark

from .jobs import answers, ended, jsonl, reaches, request, start

pytestmark = pytest.mark.slow
TINY = {"max_tokens": 1, "temperature": 0}


@pytest.fixture(scope="module")
def servers(llama):  # noqa: F811
    with llama(2, "-np", "2", "-c", "1024") as started:
        yield started


def gateway(folder, config):
    folder.mkdir()
    (folder / "llmgate.toml").write_text(config)
    command = [
        sys.executable,
        "-m",
        "llmgate",
        "serve",
        "-c",
        folder / "llmgate.toml",
        "--port",
        str(port := free_port()),
    ]
    return running(Process(command, port))


def over(servers):
    return f'backends = {[server.url for server in servers]}\nplugins = ["batches"]'


@pytest.mark.timeout(600)
async def test_two_hundred_lines_across_a_kill_9(servers, tmp_path):
    lines = [request(number, f"{number}?", model="smol", **TINY) for number in range(200)]
    with gateway(tmp_path / "own", over(servers)) as process:
        await asyncio.to_thread(process.wait_for, "/ready")
        async with openai_client(process.url) as sdk:
            batch = await start(sdk, jsonl(lines))
            batch = await reaches(sdk, batch, lambda batch: batch.request_counts.completed >= 40, 300)
            process.kill()
            assert batch.request_counts.completed < 200
            process.start()
            await asyncio.to_thread(process.wait_for, "/ready")
            batch = await ended(sdk, batch, 500)
            found = await answers(sdk, batch)
    assert (batch.status, batch.request_counts.failed, batch.error_file_id) == ("completed", 0, None)
    assert [name for name, _ in found] == list(map(str, range(200)))
    assert [custom_id for custom_id, text in found if not text] == []
    assert batch.usage.input_tokens_details.cached_tokens > 0


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("nginx")
async def test_one_gateway_defers_to_another_through_nginx_with_a_short_read_timeout(servers, tmp_path):
    async def streamed(sdk, text):
        asked = {"messages": [{"role": "user", "content": text}], "stream_options": {"include_usage": True}}
        stream = await sdk.chat.completions.create(model="batch/smol", stream=True, **asked, **TINY)
        *chunks, last = [chunk async for chunk in stream]
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.completion_tokens

    with gateway(tmp_path / "provider", over(servers)) as provider:
        config = f"""
            hosts = ["pool"]  # What nginx calls it.
            plugins = [
                {{ use = "prefix", rules = [{{ match = "batch/", tags.tier = "batch" }}] }},
                {{ use = "heartbeat", interval = 0.3, text = "batch pending" }},
                {{ use = "deferred", url = "{provider.url}", models = ["smol"], window = 4, poll = 0.2 }},
            ]"""
        with gateway(tmp_path / "front", config) as front:
            (tmp_path / "conf").write_text(nginx_config(tmp_path, port := free_port(), [front.url], read_timeout=2))
            with running(Process(["nginx", "-e", "stderr", "-c", tmp_path / "conf"], port)) as proxy:
                for process in (provider, front, proxy):
                    await asyncio.to_thread(process.wait_for, "/ready")
                async with openai_client(proxy.url) as sdk, openai_client(provider.url) as direct:
                    texts = ["Hello", "Name a colour.", "word " * 2000]
                    silent = sdk.chat.completions.create(
                        model="batch/smol", messages=[{"role": "user", "content": "Hi"}], **TINY
                    )
                    hello, colour, long, plain = await asyncio.gather(
                        *(streamed(sdk, text) for text in texts), silent, return_exceptions=True
                    )
                    assert hello[0].startswith("Hello")
                    assert hello[1] == 1
                    assert colour[0]
                    assert isinstance(long, openai.APIError) and "exceeds the available context" in str(long)
                    assert plain.status_code == 504  # With no beats, nginx gives up within the window.
                    [batch] = (await direct.batches.list()).data
                    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 1}
                    async with asyncio.timeout(10):
                        while (await direct.files.list()).data:
                            await asyncio.sleep(0.05)


def test_the_benchmark_runs():
    said = run_benchmark("batch", "--seconds 1 --lines 50 500")
    for measure in ("Slots busy", "p95", "500 lines"):
        assert measure in said
