from llmgate.backends.kinds.base import COMMON_PATHS, IMAGE_PATHS, TRANSCRIPTION_PATHS, ServerKind


class OpenAI(ServerKind):
    """A hosted API, or any server that is not recognised."""

    name = "openai"
    owned_by = ("llmgate",)
    hosted = True
    paths = (
        *(*COMMON_PATHS, *TRANSCRIPTION_PATHS, *IMAGE_PATHS),
        *("/v1/audio/speech", "/v1/rerank", "/v1/images/variations", "/v1/responses/compact"),
    )
    stores_responses = True
    refuses_two_caps = True
    refuses_cap_past_context = True
    overflow_wordings = (
        "context_length_exceeded|maximum (context|prompt) length|(prompt|input) is too long|reduce the length of the",
        "(exceeds?|(longer|larger|greater) than) (the |your )?.{0,30}context|context (the )?overflows",
        r"input token count.{0,30}exceeds the maximum|too many (input )?tokens:|`inputs` tokens \+ `max_new_tokens`",
    )
    no_such_object_wordings = (r"\b(response|item|conversation|vector store) with id\b|\bno such (file|batch)\b",)
    account_wordings = (
        "insufficient[_ ](quota|credits?|balance)|credit balance is too low",
        "billing[_ ](hard[_ ]limit|not[_ ]active)|api usage limits|api[_ ]key[_ ](not valid|invalid|expired)",
        "(incorrect|invalid) api key|organization (has been disabled|must be verified)|account[_ ]deactivated",
        r"(location|country, region, or territory) (is )?not supported",
        r"request too large for(?=.{0,200}\bper (min|day))",
    )
    bad_request_wordings = (r"\bflagged\b|moderation|content[_ ](policy|filter)|guardrail|no endpoints found that",)
