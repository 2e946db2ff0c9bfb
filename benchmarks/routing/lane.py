"""One router's runs, one after another, with a simulated pool of its own."""

import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from typing import Any

import httpx
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from benchmarks.processes import Process
from benchmarks.routers import AUTHORIZATION, router
from benchmarks.routing.workloads import WORKLOADS, Ask, drive
from llmgate.testing import SimulatedServer, chat_body, loopback_client, serve

Cell = tuple[str, float, int]
"""A workload, a load and a seed."""


def asker(client: httpx.AsyncClient) -> Ask:
    async def ask(body: dict[str, Any]) -> tuple[float, str]:
        body["stream_options"] = {"include_usage": True}  # Or LiteLLM spends CPU on counting tokens itself.
        began, first, pieces = time.monotonic(), None, []
        try:
            async with client.stream("POST", "/v1/chat/completions", json=body, headers=AUTHORIZATION) as reply:
                async for line in reply.aiter_lines():
                    choices = json.loads(line[5:]).get("choices") if line.startswith("data: {") else None
                    if choices and (text := choices[0]["delta"].get("content")):
                        first = first or time.monotonic() - began
                        pieces.append(text)
        except httpx.TransportError as error:
            raise ConnectionError from error
        if first is None:
            raise ConnectionError(reply.status_code)
        return first, "".join(pieces)

    return ask


def run_lane(name: str, cells: Sequence[Cell], seconds: float) -> list[dict[str, Any]]:
    return uvloop.run(_run_lane(name, cells, seconds))


async def _run_lane(name: str, cells: Sequence[Cell], seconds: float) -> list[dict[str, Any]]:
    servers: list[SimulatedServer] = []

    def socket_for(index: int) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await servers[index](scope, receive, send)

        return app

    results = []
    async with contextlib.AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(serve(socket_for(i), lifespan="off"))).url for i in range(4)]
        routers, process = stack.enter_context(contextlib.ExitStack()), None
        for workload, load, seed in cells:
            servers[:] = [SimulatedServer() for _ in urls]
            # LiteLLM takes long to start, and remembers nothing between runs. The others start afresh.
            if process is None or name != "litellm":
                routers.close()
                process = routers.enter_context(router(name, urls, "sim", smart=True))
                await asyncio.to_thread(
                    process.wait_for, "/v1/chat/completions", json.dumps(chat_body()).encode(), AUTHORIZATION
                )
            servers[:] = WORKLOADS[workload].servers()
            results.append({"router": name} | await _run(process, servers, (workload, load, seed), seconds))
    return results


async def _run(process: Process, servers: Sequence[SimulatedServer], cell: Cell, seconds: float) -> dict[str, Any]:
    workload, load, seed = cell
    began, cpu = time.monotonic(), process.cpu_seconds()
    async with loopback_client(process.url, timeout=300) as client:
        outcome = await drive(WORKLOADS[workload], load, seed, seconds, asker(client))
    return {
        "workload": workload,
        "load": load,
        "seed": seed,
        "computed_tokens": sum(server.computed_tokens for server in servers),
        "cpu_share": (process.cpu_seconds() - cpu) / (time.monotonic() - began),
        **vars(outcome),
    }
