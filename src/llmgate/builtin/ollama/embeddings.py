"""On /v1/embeddings, Ollama cuts an input that is too long and says nothing. Only its own route can be told not to."""

import struct
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llmgate import BackendError, Call, CallNext, ModelRoute, Reply
from llmgate.protocol import OLLAMA, Json

_EMBED = ModelRoute("/api/embed", "ollama", OLLAMA)


@asynccontextmanager
async def embedded_whole(call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
    request = {name: call.get(name) for name in ("input", "dimensions") if name in call.body}
    try:
        async with call_next(call.with_request(_EMBED, request | {"truncate": call.get("truncate") is True})) as reply:
            yield reply.with_json(_as_list(reply.json(), packed=call.get("encoding_format") == "base64"))
    except BackendError as error:
        error.body = None  # The gateway then spells it, in the client's dialect.
        raise


def _as_list(answer: Json, *, packed: bool) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": _base64(vector) if packed else vector}
        for index, vector in enumerate(answer.get("embeddings") or ())
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.get("prompt_eval_count", 0))
    return {"object": "list", "data": data, "model": answer.get("model"), "usage": usage}


def _base64(vector: list[float]) -> str:
    return b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
