from llmgate.backends.kinds.base import COMMON_PATHS, IMAGE_PATHS, TRANSCRIPTION_PATHS, ServerKind


class OpenAI(ServerKind):
    """A hosted API, or any server that is not recognised."""

    name = "openai"
    owned_by = ("llmgate",)
    hosted = True
    paths = (
        *(*COMMON_PATHS, *TRANSCRIPTION_PATHS, *IMAGE_PATHS),
        *("/v1/audio/speech", "/v1/rerank", "/v1/images/variations"),
    )
    refuses_two_caps = True
    overflow_wordings = (
        "context_length_exceeded|maximum context length|prompt is too long",
        "(exceeds?|longer than|larger than) the .{0,30}context",
    )
    no_such_object_wordings = (r"\b(response|item|conversation) with id\b",)
