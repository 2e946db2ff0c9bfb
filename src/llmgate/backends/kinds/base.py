"""What the gateway knows about one kind of model server."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from llmgate.backends.load import Load
from llmgate.backends.probe import Probe
from llmgate.headers import Headers
from llmgate.protocol.jsontext import Json
from llmgate.routes import MODEL_ROUTES, ModelRoute
from llmgate.upstream.client import Target

COMMON_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages")
TRANSCRIPTION_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
IMAGE_PATHS = ("/v1/images/generations", "/v1/images/edits")

# What every self-hosted server's own routes lose. docs/translation.md explains the names.
LOST_IN_MESSAGES = frozenset({"documents", "deferred_tools", "hosted_tools"})
LOST_IN_RESPONSES = frozenset(
    {"documents", "hosted_tools", "late_system", "compaction", "translated_reasoning", "broken_arguments"}
)
AGENTS_TOOLS = frozenset({"namespace_tools", "custom_tools", "deferred_tools"})


def template_switch(effort: str) -> Json:
    """Most chat templates turn thinking on and off by one of these two variables."""
    return {"chat_template_kwargs": dict.fromkeys(("enable_thinking", "thinking"), effort != "none")}


class ServerKind:
    """A subclass states how its server differs from these defaults. docs/python.md explains each member."""

    name: ClassVar[str]

    # Recognising it.
    owned_by: ClassVar[Collection[str]] = ()
    programs: ClassVar[Collection[str]] = ()
    hosts: ClassVar[Collection[str]] = ()

    # Reaching it.
    base_path: ClassVar[str | None] = None
    key_header: ClassVar[str | None] = None
    default_headers: ClassVar[Mapping[str, str]] = {}

    # Watching it.
    ping_path: ClassVar[str] = "/v1/models"
    hosted: ClassVar[bool] = False
    on_demand: ClassVar[bool] = False

    # What it does with a request.
    paths: ClassVar[Collection[str]] = COMMON_PATHS
    ignored_fields: ClassVar[Collection[str]] = ()
    unsupported_fields: ClassVar[Mapping[str, Collection[str]]] = {}
    loses: ClassVar[Mapping[str, Collection[str]]] = {}
    renamed_fields: ClassVar[Mapping[str, str]] = {}
    reasoning_field: ClassVar[str] = "reasoning_content"
    ignored_tool_choices: ClassVar[Collection[str]] = ()
    unsigned_call: ClassVar[Mapping[str, object]] = {}
    signs_thinking: ClassVar[bool] = False
    stores_responses: ClassVar[bool] = False
    refuses_unused_stream_options: ClassVar[bool] = False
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
    repeats_continued_text: ClassVar[bool] = False
    streams_tool_calls_well: ClassVar[bool] = True
    writes_whole_responses: ClassVar[bool] = True
    marks_cut_responses: ClassVar[bool] = True
    writes_unique_ids: ClassVar[bool] = True
    writes_errors_in_dialect: ClassVar[bool] = True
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
        return route.path in self.paths or route not in MODEL_ROUTES

    def reached_by(self, target: Target) -> Target:
        """For the core: the target, with this kind's path and its header for the key."""
        name, value = (
            (self.key_header.encode(), target.key) if self.key_header else (b"authorization", b"Bearer " + target.key)
        )
        headers = {name: value} | target.headers if target.key else target.headers
        address = target.address
        if self.base_path and address.base == "/v1":  # The URL had no path.
            address = replace(address, base=self.base_path)
        return replace(target, address=address, headers=headers, default_headers=Headers.of(self.default_headers).raw)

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

    async def count_tokens(self, probe: Probe, request: Json) -> int | None:
        """The size of a chat request's prompt, or of a Messages request's if it has no chat. None if it cannot say."""
        return None

    def reasoning_fields(self, effort: str) -> Json:
        """The fields of a chat request that set this effort. "none" is off, and "auto" is the model's own level."""
        return {} if effort == "auto" else {"reasoning_effort": effort}

    def allowed_priority(self, asked: object, most: int) -> object:
        """What a body's `priority` may be, for a caller whose own is `most`. None leaves the field out."""
        return asked
