import shutil

import pytest

from benchmarks.llama import MODEL, llama_server_path, running_llamas
from benchmarks.processes import ROOT, running
from tests.real.ollama_server import OLLAMA, Ollama


@pytest.fixture(scope="session")
def llama():
    if llama_server_path() is None or not MODEL.exists():
        pytest.skip("needs llama-server and a small model: run scripts/get-llama")
    return running_llamas


@pytest.fixture(scope="session")
def pair(llama):
    # Greedy unless a request says otherwise: the small model samples an empty answer as often as one time in fifteen.
    with llama(2, "-np", "2", "-c", "4096", "--temp", "0") as servers:
        yield servers


@pytest.fixture(scope="session")
def llama_with_tools(llama):
    """Its model has the name that the docs' recipes ask for."""
    template = ("--jinja", "--chat-template-file", ROOT / "tests/real/tools.jinja")
    with llama(1, "-np", "1", "-c", "8192", "--temp", "0", "--cache-ram", "0", *template, alias="qwen3") as (server,):
        yield server


@pytest.fixture(scope="session")
def llama_embedder(llama):
    with llama(1, "--embeddings", "--pooling", "mean", "-c", "512", alias="embed") as (server,):
        yield server


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    if OLLAMA is None or not MODEL.exists():
        pytest.skip("needs Ollama and a small model: run scripts/get-llama and scripts/get-ollama")
    with running(Ollama(home := tmp_path_factory.mktemp("ollama"))) as server:
        server.wait_for("/api/version")
        server.create_models()
        yield server
    shutil.rmtree(home)


@pytest.fixture
def nginx():
    if shutil.which("nginx") is None:
        pytest.skip("needs nginx on PATH: apt-get install nginx-light")
