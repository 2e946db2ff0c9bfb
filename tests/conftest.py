import shutil

import pytest

from benchmarks.llama import MODEL, llama_server_path, running_llamas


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


@pytest.fixture
def nginx():
    if shutil.which("nginx") is None:
        pytest.skip("needs nginx on PATH: apt-get install nginx-light")
