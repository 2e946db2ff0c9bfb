"""What the gateway knows about one kind of model server."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from llmgate.backends.load import Load
from llmgate.backends.probe import Probe
from llmgate.protocol.jsontext import Json
from llmgate.routes import MODEL_ROUTES, ModelRoute

COMMON_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages")
TRANSCRIPTION_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
IMAGE_PATHS = ("/v1/images/generations", "/v1/images/edits")


class ServerKind:
    """A subclass states how its server differs from these defaults. docs/python.md explains each member."""

    name: ClassVar[str]

    # Recognising it.
    owned_by: ClassVar[Collection[str]] = ()
    programs: ClassVar[Collection[str]] = ()

    # Watching it.
    ping_path: ClassVar[str] = "/v1/models"
    hosted: ClassVar[bool] = False
    on_demand: ClassVar[bool] = False

    # What it does with a request.
    paths: ClassVar[Collection[str]] = COMMON_PATHS
    ignored_fields: ClassVar[Collection[str]] = ()
    unsupported_fields: ClassVar[Mapping[str, Collection[str]]] = {}
    refuses_two_caps: ClassVar[bool] = False
    refuses_cap_past_context: ClassVar[bool] = False
    cuts_long_prompts: ClassVar[bool] = False
    continuation_fields: ClassVar[Mapping[str, Any] | None] = None
    tokenize_field: ClassVar[str] = "prompt"

    # How it schedules.
    batches: ClassVar[bool] = False
    rank_header: ClassVar[str | None] = None
    salt_field: ClassVar[str | None] = None

    # How it answers.
    echoes_model: ClassVar[bool] = True
    streams_usage_unasked: ClassVar[bool] = False
    plain_usage_covers_all_choices: ClassVar[bool] = True
    overflow_wordings: ClassVar[Sequence[str]] = ()
    no_such_model_wordings: ClassVar[Sequence[str]] = ()
    no_such_object_wordings: ClassVar[Sequence[str]] = ()
    account_wordings: ClassVar[Sequence[str]] = ()
    bad_request_wordings: ClassVar[Sequence[str]] = ()

    def has_route(self, route: ModelRoute) -> bool:
        if route.kinds is not None:
            return self.name in route.kinds
        return route.path in self.paths or not any(route is built_in for built_in in MODEL_ROUTES)

    async def ping(self, probe: Probe) -> None:
        """Raises `BackendError` unless the server can serve a call now."""
        await probe.fetch(self.ping_path)

    async def detect(self, probe: Probe) -> bool:
        """Whether the server is of this kind. It is asked only if `owned_by` matched no kind."""
        return False

    async def discover(self, probe: Probe, models: list[Json]) -> Json:
        """Facts for `pool.learn`. `models` are the entries of its /v1/models. No probe may load or wake a model."""
        return {}

    async def load(self, probe: Probe) -> Sequence[Load]:
        """For a kind that `batches`, the load of each data-parallel rank. Empty if the server does not say."""
        return ()

    def allowed_priority(self, asked: object, most: int) -> object:
        """What a body's `priority` may be, for a caller whose own is `most`. None leaves the field out."""
        return asked
