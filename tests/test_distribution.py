"""What is installed, and what it promises."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import llmgate
import llmgate.protocol
from benchmarks.processes import Process, free_port, running
from llmgate.testing import DEFAULT_ANSWER, SimulatedServer, chat_body, serve, until
from tests.support import HELLO, openai_client, serving

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]


def test_no_released_name_has_gone():
    released = (
        "Attempt Backend BackendError Call CallNext Caller Candidates Claim Client ConfigError Count Endpoint Failure "
        "Gateway GatewayError GatewayMiddleware Group Headers HintStore Hold Lease Limits MemoStore ModelRoute "
        "NoBackendError Pool Quota RateStore Record Reply Replying Seconds SlotStore Stage State Transport "
        "UpstreamRequest UpstreamResponse Usage __version__ checked fan_out hookimpl printable read_json read_toml"
    )
    assert set(released.split()) <= set(llmgate.__all__)


def install(source, home, plugins=("llmgate-region",)):
    copy = home / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "site", "tests"))
    if source == "wheel":
        for project in (copy, *(copy / "plugins" / name for name in plugins)):
            subprocess.run([*UV, "build", "--wheel", "--out-dir", home / "wheels", project], check=True)
        wanted = list((home / "wheels").glob("*.whl"))
        shutil.rmtree(copy)
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@t.test", "commit", "-m", "t"],
        ):
            subprocess.run(["git", "-C", copy, *command], check=True, capture_output=True)
        wanted = [f"git+{copy.as_uri()}", f"git+{copy.as_uri()}#subdirectory=plugins/llmgate-region"]
    subprocess.run([*UV, "venv", "--python", sys.executable, home / "env"], check=True)
    subprocess.run([*UV, "pip", "install", "--python", home / "env", *wanted], check=True)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_a_fresh_install_outside_the_checkout_serves_the_sdk_and_routes_by_region(source, tmp_path):
    await asyncio.to_thread(install, source, tmp_path)
    assert list((tmp_path / "env").glob("lib/*/site-packages/llmgate/py.typed"))
    async with (
        serve(SimulatedServer(answer="wrong"), lifespan="off") as us,
        serve(SimulatedServer(), lifespan="off") as eu,
    ):
        (tmp_path / "llmgate.toml").write_text(
            f"""
            backends = [{{ url = "{us.url}" }}, {{ url = "{eu.url}", tags = {{ region = "eu" }} }}]
            plugins = ["region", {{ use = "auth", keys = [{{ name = "web", key = "k", tags = {{ region = "eu" }} }}] }}]
            """
        )
        async with (
            serving(tmp_path / "env/bin/llmgate", "serve", cwd=tmp_path) as gateway,
            openai_client(gateway.url, "k") as sdk,
        ):
            for _ in range(2):
                reply = await sdk.chat.completions.create(model="sim", messages=HELLO)
                assert reply.choices[0].message.content == DEFAULT_ANSWER


@pytest.mark.timeout(600)
async def test_the_tutorial_leads_from_an_empty_folder_to_an_installed_plugin_that_routes(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    install("wheel", tmp_path)
    run("env/bin/llmgate", "new-plugin", "by-size")
    run(*UV, "pip", "install", "--python", "env", "-e", "./llmgate-by-size", "pytest")
    assert "2 passed" in run("env/bin/pytest", "llmgate-by-size")
    run(sys.executable, "-m", "mypy", "--strict", "--cache-dir", ROOT / ".mypy_cache/recipes", "llmgate-by-size/src")
    async with (
        serve(SimulatedServer(answer="long"), lifespan="off") as long,
        serve(SimulatedServer(), lifespan="off") as short,
    ):
        backends = f'{{ url = "{long.url}", tags.prompts = "long" }}, {{ url = "{short.url}", tags.prompts = "short" }}'
        (tmp_path / "llmgate.toml").write_text(f'backends = [{backends}]\nplugins = ["by-size"]')
        assert "likely   backend-2" in run("env/bin/llmgate", "explain", "--model", "sim")
        async with (
            serving(tmp_path / "env/bin/llmgate", "serve", cwd=tmp_path) as gateway,
            openai_client(gateway.url) as sdk,
        ):
            for prompt, answer in (("Hi", DEFAULT_ANSWER), ("word " * 5000, "long")):
                reply = await sdk.chat.completions.create(model="sim", messages=[{"role": "user", "content": prompt}])
                assert reply.choices[0].message.content == answer


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_every_distribution_installs_from_a_wheel_and_they_serve_together(tmp_path):
    await asyncio.to_thread(install, "wheel", tmp_path, [path.name for path in ROOT.glob("plugins/*")])
    command, port = tmp_path / "env/bin/llmgate", free_port()
    listed = subprocess.run([command, "plugins"], capture_output=True, text=True, check=True).stdout
    assert "cannot be imported" not in listed and all(f"(llmgate-{name} " in listed for name in ("launch", "mesh"))
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    async with serve(server := SimulatedServer(slots=2), lifespan="off") as backend:
        (tmp_path / "llmgate.toml").write_text(
            f"""
            workers = 2
            backends = ["{backend.url}"]
            plugins = [
                {{ use = "auth", keys = [{{ name = "web", key = "k" }}] }},
                {{ use = "redis", url = "redis://127.0.0.1:{port}" }},
                {{ use = "limits", calls_per_minute = 600 }},
                {{ use = "ledger", prices.sim = {{ input = 0, output = 1_000_000 }} }},
                "batches",
                "compat",
            ]
            """
        )
        lines = [{"custom_id": str(n), "url": "/v1/chat/completions", "body": chat_body()} for n in range(10)]
        (tmp_path / "job.jsonl").write_text("\n".join(map(json.dumps, lines)))
        with running(Process(redis, port)):
            await until(lambda: listens(port))
            async with serving(command, "serve", cwd=tmp_path) as gateway:
                job = [command, "batch", "run", "job.jsonl", "--url", gateway.url]
                await asyncio.to_thread(subprocess.run, job, cwd=tmp_path, env={"LLMGATE_KEY": "k"}, check=True)
    report = subprocess.run([command, "ledger", "balances"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len((tmp_path / "job.results.jsonl").read_text().splitlines()) == 10
    assert "-90.00" in report.stdout
    assert server.peak <= 2


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
