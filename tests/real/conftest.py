import asyncio
import os
import shutil
import subprocess

import pytest

from benchmarks.llama import ALTERED_MODEL, MODEL
from benchmarks.processes import CACHE, Process, free_port, running

OLLAMA = shutil.which("ollama", path=CACHE / "ollama/bin") or shutil.which("ollama")
TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
MODELS = {"short": (MODEL, 512, ""), "polite": (MODEL, 512, "SYSTEM Be polite."), "long": (ALTERED_MODEL, 2048, "")}


class Ollama(Process):
    """A real one, with room for one loaded model. `short` and `polite` have the same weights."""

    def __init__(self, home):
        self.env = {"HOME": str(home), "OLLAMA_NO_CLOUD": "1", "PATH": os.environ["PATH"]}
        port = free_port()
        serving = {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        super().__init__([OLLAMA, "serve"], port, env=self.env | serving)

    def cli(self, url, *arguments):
        env = self.env | {"OLLAMA_HOST": url}
        done = subprocess.run([OLLAMA, *arguments], env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def restart(self):
        self.start()
        await asyncio.to_thread(self.wait_for, "/api/version")


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    if OLLAMA is None or not MODEL.exists():
        pytest.skip("needs Ollama and a small model: run scripts/get-llama and scripts/get-ollama")
    with running(Ollama(home := tmp_path_factory.mktemp("ollama"))) as server:
        server.wait_for("/api/version")
        for name, (weights, context, more) in MODELS.items():
            options = {"num_ctx": context, "num_thread": 1, "temperature": 0, "num_predict": 8, "stop": "<|im_end|>"}
            lines = [f"FROM {weights}", f'TEMPLATE """{TEMPLATE}"""', more]
            (home / name).write_text("\n".join(lines + [f"PARAMETER {key} {value}" for key, value in options.items()]))
            server.cli(server.url, "create", name, "--file", home / name)
        yield server
    shutil.rmtree(home)
