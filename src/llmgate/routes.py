"""The routes that go to backends, and how a plugin adds its own."""

from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr
from starlette.routing import BaseRoute

from llmgate.protocol.body import Body
from llmgate.protocol.dialects import ANTHROPIC, BY_PATH, GENERIC, LLAMA, OLLAMA, OPENAI, RESPONSES, SGLANG
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.operation import ANY_PROMPT, Operation


class ModelRoute(Struct, frozen=True, dict=True):
    """A path whose calls go through the chain, to a backend that serves the body's model."""

    path: str
    name: str
    """What a backend's `routes` setting calls it."""
    dialect: Dialect = GENERIC
    kinds: tuple[str, ...] | None = None
    """The kinds of server that have it. None is all, apart from built-in routes, which each kind lists."""
    upstream: str | None = None
    """The backend's path, if it is not the same."""
    body: Literal["json", "form", "any"] = "json"
    streams: bool = False
    """What a body with no `stream` means."""
    needs_model: bool = True
    gated: bool = True
    """Whether its calls take slots."""
    loads_model: bool = True
    """Whether a server that loads models on demand may do so for it."""
    old_model_field: str | None = None
    """A field that names the model where `model` is missing or empty."""

    def model_field(self, body: Body) -> str:
        return self.old_model_field if self.old_model_field and not body.get("model") else "model"

    def __post_init__(self) -> None:
        if self.dialect is GENERIC and self.gated:  # Or another path to the same work would not be counted.
            force_setattr(self, "dialect", BY_PATH.get(self.backend_path, GENERIC))

    @cached_property
    def backend_path(self) -> str:
        return self.upstream or self.path

    @cached_property
    def operation(self) -> Operation:
        dialect = self.dialect
        return dialect.operations.get(self.backend_path, dialect.default_operation) if self.gated else ANY_PROMPT


class Endpoint(Struct, frozen=True):
    """A Starlette route that the gateway serves itself, and who may use it."""

    route: BaseRoute
    access: Literal["callers", "viewers", "admins", "anyone"] = "callers"


MODEL_ROUTES = (
    ModelRoute("/v1/chat/completions", "chat", OPENAI),
    ModelRoute("/v1/completions", "completions", OPENAI),
    ModelRoute("/v1/embeddings", "embeddings"),
    ModelRoute("/v1/rerank", "rerank"),
    ModelRoute("/v1/responses", "responses", RESPONSES),
    ModelRoute("/v1/responses/compact", "responses", RESPONSES),
    ModelRoute("/v1/messages", "messages", ANTHROPIC),
    ModelRoute("/v1/audio/speech", "speech"),
    ModelRoute("/v1/audio/transcriptions", "transcriptions", body="form"),
    ModelRoute("/v1/audio/translations", "translations", body="form"),
    ModelRoute("/v1/images/generations", "images"),
    ModelRoute("/v1/images/edits", "images", body="any"),
    ModelRoute("/v1/images/variations", "images", body="form"),
    ModelRoute("/completion", "llama.cpp", LLAMA, needs_model=False),
    ModelRoute("/infill", "llama.cpp", LLAMA, needs_model=False),
    ModelRoute("/api/chat", "ollama", OLLAMA, streams=True),
    ModelRoute("/api/generate", "ollama", OLLAMA, streams=True),
    ModelRoute("/api/embed", "ollama", OLLAMA),
    # Other paths to the same work. Ungated, `passthrough = ["*"]` would be a way round the slots.
    ModelRoute("/api/embeddings", "ollama", OLLAMA),
    ModelRoute("/embedding", "llama.cpp", needs_model=False),
    ModelRoute("/v1/reranking", "rerank"),
    ModelRoute("/v2/rerank", "rerank"),
    ModelRoute("/v1/score", "score"),
    ModelRoute("/invocations", "invocations", needs_model=False),
    ModelRoute("/generate", "generate", SGLANG, needs_model=False),
)


def passthrough_route(path: str) -> ModelRoute:
    below = {"/v1/messages/": ANTHROPIC, "/v1/responses/": RESPONSES, "/api/": OLLAMA}
    dialect = next((dialect for start, dialect in below.items() if path.startswith(start)), GENERIC)
    return ModelRoute(path, "passthrough", dialect, body="any", needs_model=False, gated=False)
