import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks.llama import MODEL, llama_server_path
from llmgate import Gateway
from llmgate.testing import Recorder, Rig, loopback_client, serve

SERVER = Path(__file__).with_name("model_server.py")


class Site:
    """A folder with a configuration, in which every launched process runs and so can be found."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "llmgate.toml"

    def server(self, model="sim", *flags, **options):
        command = [sys.executable, str(SERVER), "--port", "{port}", "--model", model, *flags]
        return {"models": [model], "command": command, **options}

    def write(self, *servers, plugins=()):
        self.file.write_text(f"plugins = {toml([{'use': 'launch', 'servers': servers}, *plugins])}")

    @contextlib.asynccontextmanager
    async def gateway(self, *servers, plugins=(), **settings):
        """With no servers, another worker of the file as it is."""
        if servers:
            self.write(*servers, plugins=plugins)
        recorder = Recorder()
        gateway = Gateway.from_toml(self.file, plugins=[recorder], open=True, **settings)
        async with serve(gateway) as front, loopback_client(front.url, timeout=60) as client:
            yield Launched(gateway, front.url, client, [], [], recorder.records)

    def starts(self):
        path = self.folder / "starts"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def processes(self):
        everyone = psutil.process_iter(["cwd"])
        return [process for process in everyone if process.info["cwd"] == str(self.folder)]

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not (await found if asyncio.iscoroutine(found := condition()) else found):
                await asyncio.sleep(0.02)


class Launched(Rig):
    async def status(self, name="sim"):
        return (await self.gateway.status())["launch"][name]

    async def reaches(self, phase, name="sim"):
        async with asyncio.timeout(60):
            while (status := (await self.gateway.status())["launch"].get(name, {})).get("phase") != phase:
                await asyncio.sleep(0.005)
        return status

    async def answered_by(self, model="sim", **fields):
        """The pid of the process that answered."""
        reply = await self.chat(model=model, **fields)
        assert reply.status_code == 200, reply.text
        said, _, pid = reply.json()["choices"][0]["message"]["content"].split()
        assert said == model
        return int(pid)

    async def ask_server(self, path, name="sim"):
        return (await self.client.get(f"http://127.0.0.1:{(await self.status(name))['port']}{path}")).json()


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(toml, value)) + "]" if isinstance(value, list | tuple) else json.dumps(value)


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    site = Site(tmp_path.resolve() / "site")
    yield site
    left = site.processes()
    for process in left:
        process.kill()
    assert left == []


@pytest.fixture
def real_llama():
    if llama_server_path() is None or not MODEL.exists():
        pytest.skip("needs llama-server and a small model: run scripts/get-llama")
    return llama_server_path(), str(MODEL)
