import socket

import google.auth
import pytest

from .message_batches import MessageBatches
from .scripted import Simulating
from .vertex import Vertex, VertexOpenModels

PROVIDERS = {"openai": Simulating, "anthropic": MessageBatches, "gemini": Vertex, "open-models": VertexOpenModels}


@pytest.fixture(params=["openai", "anthropic", "gemini"])
def provider(request):
    return PROVIDERS[request.param]()


@pytest.fixture(params=PROVIDERS)
def any_format(request):
    """As `provider`, with both of Vertex AI's formats."""
    return PROVIDERS[request.param]()


@pytest.fixture(autouse=True)
def only_explicit_credentials_and_loopback(monkeypatch):
    def look_up(host, *args, **options):
        if host not in ("127.0.0.1", "localhost", b"127.0.0.1", b"localhost"):
            pytest.fail(f"A test tried to reach {host!r}.")
        return getaddrinfo(host, *args, **options)

    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(google.auth, "default", lambda *args, **options: pytest.fail("No credentials were given."))
