"""Plugins that the benchmarks load."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from llmgate import Call, CallNext, Replying, hookimpl


class Passing:
    """Passes each call on."""

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        return call_next(call)


class Tasks:
    """Counts the event loop's tasks."""

    @hookimpl
    def endpoints(self) -> list[Route]:
        return [Route("/tasks", self._count)]

    async def _count(self, request: Request) -> JSONResponse:
        return JSONResponse(len(asyncio.all_tasks()))
