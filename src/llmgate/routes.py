"""The routes that go to backends, and how a plugin adds its own."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from starlette.routing import BaseRoute

from llmgate.protocol.dialects import ANTHROPIC, GENERIC, LLAMA, OLLAMA, OPENAI, RESPONSES, Dialect

Kind = Literal["llama.cpp", "vllm", "ollama", "sglang", "openai"]


class ModelRoute(Struct, frozen=True):
    """A path whose calls go through the chain, to a backend that serves the body's model."""

    path: str
    name: str
    """What a backend's `routes` setting calls it."""
    dialect: Dialect = GENERIC
    kinds: tuple[Kind, ...] | None = None
    """The kinds of server that have it. None is all."""
    upstream: str | None = None
    """The backend's path, if it is not the same."""
    body: Literal["json", "form", "any"] = "json"
    streams: bool = False
    """What a body with no `stream` means."""
    needs_model: bool = True
    gated: bool = True
    loads_model: bool = True
    """Whether a server that loads models on demand may do so for it."""


class Endpoint(Struct, frozen=True):
    """A Starlette route that the gateway serves itself, and who may use it."""

    route: BaseRoute
    access: Literal["callers", "admins", "anyone"] = "callers"


_MEDIA: tuple[Kind, ...] = ("llama.cpp", "vllm", "sglang", "openai")
_LLAMA: tuple[Kind, ...] = ("llama.cpp",)

MODEL_ROUTES = (
    ModelRoute("/v1/chat/completions", "chat", OPENAI),
    ModelRoute("/v1/completions", "completions", OPENAI),
    ModelRoute("/v1/embeddings", "embeddings"),
    ModelRoute("/v1/rerank", "rerank", kinds=_MEDIA),
    ModelRoute("/v1/responses", "responses", RESPONSES),
    ModelRoute("/v1/messages", "messages", ANTHROPIC),
    ModelRoute("/v1/audio/speech", "speech", kinds=("vllm", "sglang", "openai")),
    ModelRoute("/v1/audio/transcriptions", "transcriptions", kinds=_MEDIA, body="form"),
    ModelRoute("/v1/audio/translations", "translations", kinds=_MEDIA, body="form"),
    ModelRoute("/v1/images/generations", "images", kinds=("vllm", "ollama", "sglang", "openai")),
    ModelRoute("/v1/images/edits", "images", kinds=("vllm", "ollama", "sglang", "openai"), body="any"),
    ModelRoute("/v1/images/variations", "images", kinds=("openai",), body="form"),
    ModelRoute("/completion", "llama.cpp", LLAMA, _LLAMA, needs_model=False),
    ModelRoute("/infill", "llama.cpp", LLAMA, _LLAMA, needs_model=False),
    ModelRoute("/api/chat", "ollama", OLLAMA, ("ollama",), streams=True),
    ModelRoute("/api/generate", "ollama", OLLAMA, ("ollama",), streams=True),
    ModelRoute("/api/embed", "ollama", OLLAMA, ("ollama",)),
    # Other doors to the same work. Ungated, `passthrough = ["*"]` would be a way round the slots.
    ModelRoute("/api/embeddings", "ollama", OLLAMA, ("ollama",)),
    ModelRoute("/embedding", "llama.cpp", GENERIC, _LLAMA, needs_model=False),
    ModelRoute("/v1/reranking", "rerank", GENERIC, _LLAMA),
    ModelRoute("/v2/rerank", "rerank", GENERIC, ("vllm",)),
    ModelRoute("/v1/score", "score", GENERIC, ("vllm", "sglang")),
    ModelRoute("/invocations", "invocations", GENERIC, ("vllm", "sglang"), needs_model=False),
    ModelRoute("/generate", "generate", GENERIC, ("sglang",), needs_model=False),
)


def passthrough_route(path: str) -> ModelRoute:
    dialect = ANTHROPIC if path.startswith("/v1/messages/") else OLLAMA if path.startswith("/api/") else GENERIC
    return ModelRoute(path, "passthrough", dialect, body="any", needs_model=False, gated=False)
