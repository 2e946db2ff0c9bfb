import asyncio
import contextlib
import os
import re
import shutil
from types import SimpleNamespace

import pytest
from playwright.async_api import async_playwright

from benchmarks.processes import CACHE, ROOT
from llmgate.testing import SimulatedServer, rig
from tests.support import fronting, raw_server

MODULES = CACHE / "clients/node_modules"
RECIPES = (ROOT / "docs/clients.md").read_text()


@pytest.fixture
def node_modules(tmp_path):
    if not MODULES.exists() or shutil.which("node") is None:
        pytest.skip("needs Node.js and some clients: run scripts/get-clients")
    (tmp_path / "node_modules").symlink_to(MODULES)
    return MODULES


@pytest.fixture
def as_in_the_docs(tmp_path):
    """A gateway, and a way to run a client with the docs' recipes, a bare environment and nowhere else to go.

    Its backend is a simulated server or the URL of a running one, with the backend's options.
    """

    @contextlib.asynccontextmanager
    async def set_up(server, *, plugins=(), keys=True, **options):
        strays = []

        async def dead_end(wire):
            strays.append((await wire.request())[0].split(b"\r\n")[0])

        if keys:
            plugins = [{"use": "auth", "keys": [{"name": "me", "key": "sk-test"}]}, *plugins]
        if isinstance(server, SimulatedServer):
            gateway = rig((server, options), plugins=plugins)
        else:
            gateway = fronting({"url": server, **options}, plugins=plugins)
        async with gateway as test, raw_server(dead_end) as proxy:
            recipes = RECIPES.replace("http://127.0.0.1:4000", test.url).replace("$LLMGATE_KEY", "sk-test")
            (tmp_path / ".codex").mkdir(exist_ok=True)
            for kind, title, code in re.findall(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```', recipes):
                if title or kind == "ini":
                    (tmp_path / (title or ".codex/config.toml")).write_text(code)
            env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "LLMGATE_KEY": "sk-test", "NO_PROXY": "127.0.0.1"}
            env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], proxy) | dict(re.findall(r"export (\w+)=(.*)", recipes))
            env["OLLAMA_HOST"] = test.url

            async def run(*command, status=0):
                pipes = dict.fromkeys(["stdout", "stderr"], asyncio.subprocess.PIPE)
                process = await asyncio.create_subprocess_exec(
                    *command, env=env, cwd=tmp_path, stdin=asyncio.subprocess.DEVNULL, **pipes
                )
                try:
                    said, complained = await asyncio.wait_for(process.communicate(), 100)
                finally:
                    if process.returncode is None:
                        process.kill()
                assert (process.returncode, strays) == (status, []), (said, complained)
                return said.decode()

            yield SimpleNamespace(run=run, rig=test, url=test.url, env=env)

    return set_up


@pytest.fixture
async def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=flags) as own,
    ):
        yield own
