"""Servers that say exactly what a test tells them to. They and these tests use only the released API."""

import contextlib
import inspect
import json

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from llmgate.testing import serve
from tests.support import fronting

DONE = b"data: [DONE]\n\n"
KEYS = {"use": "auth", "keys": [{"name": name, "key": name} for name in ("ann", "bob")]}
ANN, BOB = {"x-api-key": "ann"}, {"x-api-key": "bob"}
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


def completion(text="Fine.", finish="stop", **more):
    message = {"role": "assistant", "content": text}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion", "model": "sim", "choices": [choice], "usage": USAGE} | more


def chunk(text, finish=None, **more):
    return {"id": "c", "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]} | more


def stream(*events, hold=None):
    """Each event is its bytes, or the data of one. With `hold`, the stream stays open until that is set."""

    async def pieces():
        for event in events:
            yield event if isinstance(event, bytes) else b"data: %b\n\n" % json.dumps(event).encode()
        if hold is not None:
            await hold.wait()

    return StreamingResponse(pieces(), media_type="text/event-stream")


def refusal(status, message, **more):
    return JSONResponse({"error": {"message": message, **more}}, status)


class Mock:
    """`answer` is a response, a JSON value, or a function of the body that gives one. `pages` answer probes."""

    def __init__(self, answer=None, owner="openai", models=("sim",), pages=(), **options):
        self.answer, self.options, self.requests = answer or completion(), options, []
        cards = [{"id": model, "owned_by": owner} if isinstance(model, str) else model for model in models]
        self.pages = {"/v1/models": {"data": cards}, **dict(pages)}
        if owner == "vllm":
            self.pages.setdefault("/health", {})

    @property
    def bodies(self):
        return [request.state.body for request in self.requests]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        if "x-request-id" in request.headers:
            request.state.body = json.loads(await request.body() or b"{}")
            self.requests.append(request)
            answer = self.answer(request.state.body) if inspect.isfunction(self.answer) else self.answer
            answer = await answer if inspect.isawaitable(answer) else answer
        else:
            answer = self.pages.get(request.url.path, JSONResponse({"detail": "Not Found"}, 404))
            answer = answer(json.loads(await request.body())) if inspect.isfunction(answer) else answer
        await (answer if isinstance(answer, Response) else JSONResponse(answer))(scope, receive, send)


@contextlib.asynccontextmanager
async def mocked(*mocks, plugins=(), **settings):
    async with contextlib.AsyncExitStack() as stack:
        sockets = [await stack.enter_async_context(serve(mock, lifespan="off")) for mock in mocks]
        backends = [{"name": "abcdef"[n], "url": sockets[n].url, **mock.options} for n, mock in enumerate(mocks)]
        test = await stack.enter_async_context(fronting(*backends, plugins=plugins, **settings))
        test.sockets = sockets
        yield test


def said(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def error_of(reply):
    return reply.status_code, reply.json()["error"].get("code")


def tokens(record):
    return record.usage.prompt_tokens, record.usage.completion_tokens
