"""Routes with OpenAI's errors and no end marker that we know: embeddings, ranking, audio and images."""

from llmgate.protocol.body import Body
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.dialects.operation import ANY_WORK, Operation

_POOLING = ("/v1/embeddings", "/embedding", "/v1/rerank", "/v1/reranking", "/v2/rerank", "/v1/score")
_IMAGES = ("/v1/images/generations", "/v1/images/edits", "/v1/images/variations")
_AUDIO = ("/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations")


class Generic(Dialect):
    name = "generic"
    operations = {
        **dict.fromkeys(_POOLING, Operation(pools=True)),
        **dict.fromkeys(_IMAGES, Operation()),
        **dict.fromkeys(_AUDIO, Operation(answers_json=False, beats=False)),
    }
    default_operation = ANY_WORK

    def knows_answer_count(self, body: Body) -> bool:
        return False
