"""Real llama.cpp servers, for tests and benchmarks. scripts/get-llama fetches what they need."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import CACHE, Process, fetch, free_port, running

MODEL = CACHE / "smol.gguf"
ALTERED_MODEL = CACHE / "smol-altered.gguf"


def llama_server_path() -> str | None:
    return shutil.which("llama-server", path=CACHE / "llama/bin") or shutil.which("llama-server")


@contextlib.contextmanager
def running_llamas(count: int, *flags: str, model: Path = MODEL, alias: str = "smol") -> Iterator[list[Process]]:
    with contextlib.ExitStack() as stack:
        servers = []
        for port in [free_port() for _ in range(count)]:
            command = [str(llama_server_path()), "-m", str(model), "--alias", alias, "-t", "1", "--metrics", *flags]
            servers.append(
                stack.enter_context(running(Process([*command, "--host", "127.0.0.1", "--port", str(port)], port)))
            )
        for server in servers:
            server.wait_for("/health")
        yield servers


def counters(server: Process) -> dict[str, float]:
    """The server's own metrics."""
    lines = (fetch(f"{server.url}/metrics") or b"").decode().splitlines()
    return {line.split()[0].removeprefix("llamacpp:"): float(line.split()[1]) for line in lines if line[0] != "#"}
