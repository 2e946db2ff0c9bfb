"""The lines of a batch's output and error files."""

from typing import NamedTuple

from msgspec.json import encode

from llmgate import GatewayError, Reply
from llmgate.protocol import OPENAI, Dialect, loads
from llmgate_batch.batches.objects import Problem, new_id


class LineResult(NamedTuple):
    ok: bool
    text: bytes
    tokens: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Input, the cached part of it, output, and the reasoning part of that."""


async def from_reply(custom_id: str, request_id: str, reply: Reply, dialect: Dialect) -> LineResult:
    raw = reply.body or b"".join([event.raw async for event in reply.events()])
    try:
        body = loads(raw)
    except ValueError:
        body = raw.decode(errors="replace")
    if (score := reply.headers.get("x-llmgate-vote")) and isinstance(body, dict):
        # A line has no headers, so its tally goes where a stream's does.
        body.setdefault("llmgate", {"vote": score, "backends": int(reply.headers.get("x-llmgate-vote-backends") or 0)})
    response = {"status_code": reply.status, "request_id": request_id, "body": body}
    usage = dialect.usage_of(raw)
    tokens = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens
    return LineResult(reply.status < 400, _line(custom_id, response, None), tokens)


def from_error(custom_id: str, request_id: str, error: GatewayError) -> LineResult:
    response = {"status_code": error.status, "request_id": request_id, "body": OPENAI.error_body(error)}
    return LineResult(False, _line(custom_id, response, None))


def not_run_line(custom_id: str, problem: Problem) -> bytes:
    return _line(custom_id, None, {"code": problem.code, "message": problem.message})


def _line(custom_id: str, response: object, error: object) -> bytes:
    line = encode({"id": new_id("batch_req_"), "custom_id": custom_id, "response": response, "error": error})
    # Python's `splitlines` would break a line at each of these.
    for separator in () if line.isascii() else "\x85\u2028\u2029":
        line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line + b"\n"
