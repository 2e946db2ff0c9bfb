"""A real Ollama, and the models that the tests give it."""

import asyncio
import os
import shutil
import struct
import subprocess

from benchmarks.llama import ALTERED_MODEL, MODEL
from benchmarks.processes import CACHE, Process, free_port

OLLAMA = shutil.which("ollama", path=CACHE / "ollama/bin") or shutil.which("ollama")
PLAIN = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
WITH_TOOLS = (
    "{{ if .Tools }}<|im_start|>system\nTools:{{ range .Tools }}\n{{ . }}{{ end }}<|im_end|>\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}{{ range .ToolCalls }}"
    '<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</tool_call>'
    "{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
_OPTIONS = {"num_thread": 1, "temperature": 0, "num_predict": 8, "stop": "<|im_end|>"}


class Ollama(Process):
    """It has room for one loaded model."""

    def __init__(self, home):
        self.home, self.env = home, {"HOME": str(home), "OLLAMA_NO_CLOUD": "1", "PATH": os.environ["PATH"]}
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

    def create_models(self):
        """`short` and `polite` have the same weights. `qwen3` has the name that the docs' recipes ask for."""
        self._create("short", MODEL, 512)
        self._create("polite", MODEL, 512, more="SYSTEM Be polite.")
        self._create("long", ALTERED_MODEL, 2048)
        self._create("qwen3", MODEL, 8192, WITH_TOOLS)
        (pooled := self.home / "pooled.gguf").write_bytes(_with_mean_pooling(MODEL.read_bytes()))
        self._create("embed", pooled, 128)
        pooled.unlink()

    def _create(self, name, weights, context, template=PLAIN, more=""):
        lines = [f"FROM {weights}", f'TEMPLATE """{template}"""', more]
        lines += [f"PARAMETER {key} {value}" for key, value in (_OPTIONS | {"num_ctx": context}).items()]
        (self.home / name).write_text("\n".join(lines))
        self.cli(self.url, "create", name, "--file", self.home / name)

    async def restart(self):
        self.start()
        await asyncio.to_thread(self.wait_for, "/api/version")


def _with_mean_pooling(gguf):
    """Ollama embeds only with a model that has a pooling type. The second key keeps the tensors aligned to 32 bytes."""
    keys, uint32 = (b"llama.pooling_type", b"general.filler"), 4
    added = b"".join(struct.pack("<Q", len(key)) + key + struct.pack("<II", uint32, 1) for key in keys)
    (count,) = struct.unpack_from("<Q", gguf, 16)
    return gguf[:16] + struct.pack("<Q", count + len(keys)) + added + gguf[24:]
