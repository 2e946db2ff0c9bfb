"""Answers on the routes that generate no text: embeddings, speech and the like."""

import zlib

from starlette.responses import JSONResponse, Response

from llmgate.protocol import Json
from llmgate.testing.formats import Job


def other_route(path: str, fields: Json, job: Job) -> Response:
    if path == "/v1/audio/speech":
        return Response(job.text().encode(), media_type="audio/wav")
    if path not in ("/v1/embeddings", "/api/embed"):
        return JSONResponse({"text": job.text()})
    inputs = fields["input"] if isinstance(fields["input"], list) else [fields["input"]]
    vectors = [[zlib.crc32(f"{axis}{text}".encode()) / 2**32 for axis in range(8)] for text in inputs]
    if path == "/api/embed":
        return JSONResponse({"model": fields["model"], "embeddings": vectors, "prompt_eval_count": job.prompt_tokens})
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
    return JSONResponse({"object": "list", "model": fields["model"], "data": data, "usage": usage})
