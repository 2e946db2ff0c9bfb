"""Sends a generation as OpenAI's chat completion, plain or streamed."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.types import Receive, Scope, Send

from llmgate import GatewayError, fan_out
from llmgate.protocol import DONE, OPENAI, SSE, Event, usage_object
from llmgate_mesh.node.generation import Generation
from llmgate_mesh.node.pipeline import Pipeline
from llmgate_mesh.node.request import ChatRequest
from llmgate_mesh.node.runner import Runner
from llmgate_mesh.server import json_response


class Completion:
    """An ASGI response. A hang-up stops the work, which Starlette's own would not do before the first byte."""

    def __init__(self, request: ChatRequest, runner: Runner, pipeline: Pipeline) -> None:
        self._request = request
        self._pipeline = pipeline
        self._generation = Generation(request, runner, pipeline)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with (
            contextlib.aclosing(self._pipeline),
            contextlib.aclosing(self._generation.pieces()) as pieces,
            fan_out() as tasks,
        ):

            async def stop_at_hang_up() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop_at_hang_up)
            if self._request.stream:
                await self._stream(pieces, send)
            else:
                await json_response(await self._whole(pieces))(scope, receive, send)

    async def _whole(self, pieces: AsyncIterator[str]) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join([piece async for piece in pieces])}
        choice = {"index": 0, "message": message, "finish_reason": self._generation.finish_reason}
        usage = usage_object(self._generation.usage)
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": usage}

    async def _stream(self, pieces: AsyncIterator[str], send: Send) -> None:
        async def write(*events: Event, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"".join(e.raw for e in events), "more_body": more})

        # Nothing goes out until the whole route has worked once, so that the gateway can still try another.
        first = await anext(pieces)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", SSE.encode())]})
        await write(self._delta({"role": "assistant", "content": first}))
        try:
            async for piece in pieces:
                if piece:
                    await write(self._delta({"content": piece}))
        except GatewayError as error:
            return await write(Event.sse(OPENAI.error_body(error)), more=False)
        await write(self._delta({}, self._generation.finish_reason))
        if self._request.stream_options and self._request.stream_options.include_usage:
            await write(self._chunk(choices=[], usage=usage_object(self._generation.usage)))
        await write(DONE, more=False)

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> Event:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> Event:
        return Event.sse(self._head | {"object": "chat.completion.chunk"} | fields)
