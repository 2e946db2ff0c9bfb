"""Serves Ollama's two routes for embeddings through OpenAI's one."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llmgate import BackendError, Call, CallNext, Reply
from llmgate.builtin.translate.answers.writer import malformed
from llmgate.builtin.translate.terms import Terms
from llmgate.builtin.translate.ways import EMBEDDINGS
from llmgate.protocol import GENERIC, OLLAMA_EMBED


@asynccontextmanager
async def embed(call: Call, terms: Terms, call_next: CallNext) -> AsyncIterator[Reply]:
    several = call.route.operation is OLLAMA_EMBED
    field = "input" if several else "prompt"
    for name in call.body.names():
        if name not in ("model", field, "dimensions") and call.get(name):
            terms.leave_out(name)
    request = {"input": call.get(field)} | ({"dimensions": size} if (size := call.get("dimensions")) else {})
    try:
        async with call_next(call.with_request(EMBEDDINGS, request)) as reply:
            vectors, spent = _vectors(reply), int((time.time() - call.record.started) * 1e9)
            counts = {"total_duration": spent, "prompt_eval_count": GENERIC.usage_of(reply.body).prompt_tokens}
            answer = {"model": call.requested_model, "embeddings": vectors} | counts
            yield reply.with_json(answer if several else {"embedding": vectors[0]})
    except BackendError as error:
        error.body = None
        raise


def _vectors(reply: Reply) -> list[list[float]]:
    try:
        first, *others = sorted(reply.json()["data"], key=lambda entry: entry.get("index", 0))
        return [entry["embedding"] for entry in (first, *others)]
    except (LookupError, TypeError, AttributeError, ValueError):
        raise malformed("has no embeddings") from None
