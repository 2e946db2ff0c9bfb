"""Keeps a sample of finished calls, and replays one on nodes that had no part in it."""

import asyncio
import logging
import os
import random
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llmgate import Call, Caller, Claim, ConfigError, Gateway, GatewayError, Reply
from llmgate.protocol import CHAT, Event, assemble_completion
from llmgate_mesh.client import MIB
from llmgate_mesh.gateway.backend import RouteBackend
from llmgate_mesh.gateway.bans import deterministic

logger = logging.getLogger("llmgate")

AUDITOR = "mesh-audit"
MAX_SAMPLE_BYTES = 2 * MIB
_MAX_STREAM_BYTES = 16 * MIB


class Sample(Struct):
    """One line of the audit file."""

    version: Literal[1]
    id: str
    time: float
    backend: str
    nodes: list[str]
    tags: dict[str, str]
    """The caller's, so that routers keep the replay where they kept the call."""
    model: str
    request: dict[str, Any]
    answer: list[Any]


class Verdict(Struct):
    outcome: Literal["agreed", "differed", "skipped"]
    detail: str


class AuditLog:
    def __init__(self, path: Path, rate: float, max_bytes: int) -> None:
        self._path = path
        self._rate = rate
        self._max_bytes = max_bytes
        self._random = random.SystemRandom()  # Not from the call's id, which the node is told.
        self._writing = threading.Lock()

    def open(self) -> None:
        """Fails at the start, and not at the first sample."""
        try:
            self._append(b"")
            if self._path.stat().st_mode & 0o077:
                self._path.chmod(0o600)  # The operator made it.
        except OSError as error:
            raise ConfigError(f"audit_file cannot be written: {error.strerror}.") from None

    def should_sample(self, call: Call) -> bool:
        chosen = call.route.operation is CHAT and call.caller.name != AUDITOR and self._random.random() < self._rate
        return chosen and call.choices == 1 and deterministic(call)

    async def sample(self, call: Call, backend: RouteBackend, reply: Reply) -> Reply:
        if reply.stream is not None:
            return reply.with_events(self._tee(call, backend, reply))
        await self._write_sample(call, backend, [Event(b"", reply.body)])
        return reply

    async def _tee(self, call: Call, backend: RouteBackend, reply: Reply) -> AsyncIterator[Event]:
        events, size = [], 0
        async for event in reply.events():
            size += len(event.raw)
            if size <= _MAX_STREAM_BYTES:
                events.append(event)
                if event.data == b"[DONE]":  # Before it goes out, since a client may hang up on seeing it.
                    await self._write_sample(call, backend, events)
            yield event

    async def _write_sample(self, call: Call, backend: RouteBackend, events: list[Event]) -> None:
        try:
            completion = assemble_completion(events) if call.stream else events[0].json()
        except (AttributeError, LookupError, TypeError):
            completion = None  # A malformed answer is kept as empty, which a replay will differ from.
        sample = Sample(
            version=1,
            id=call.id,
            time=call.record.started,
            backend=backend.name,
            nodes=backend.route.members,
            tags=dict(call.caller.tags),
            model=call.requested_model,
            request=call.without("stream", "stream_options", "model").json(),
            answer=comparable_answer(completion),
        )
        try:
            if len(line := msgspec.json.encode(sample) + b"\n") <= MAX_SAMPLE_BYTES:
                await asyncio.to_thread(self._append, line)
        except (OSError, UnicodeError) as error:
            logger.error("A call could not be kept for audit: %s", getattr(error, "strerror", "it is not Unicode"))

    def _append(self, line: bytes) -> None:
        with self._writing:
            if line and self._path.exists() and self._path.stat().st_size + len(line) > self._max_bytes:
                self._path.replace(f"{self._path}.1")
            # It holds prompts. One unbuffered write keeps the lines of several workers apart.
            with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(line)


def comparable_answer(completion: Any) -> list[Any]:
    """What must be the same in two honest answers: the text, and each tool call without its id."""
    try:
        message = completion["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return [(message.get("content") or "").strip(), *([call["name"], call["arguments"]] for call in calls)]
    except (AttributeError, LookupError, TypeError):
        return []


async def replay(gateway: Gateway, sample: Sample) -> Verdict:
    """Through the whole chain, so that slots, bans and routers apply."""
    others = {
        backend.name
        for backend in gateway.pool
        if isinstance(backend, RouteBackend) and backend.members.keys().isdisjoint(sample.nodes)
    }
    try:
        async with gateway.submit(
            "/v1/chat/completions",
            sample.request | {"model": sample.model, "stream": False},
            caller=Caller(AUDITOR, tags=sample.tags, models=[sample.model]),  # So, no fallbacks.
            headers={"x-llmgate-redundancy": "1"},
            claim=Claim(avoid=frozenset(backend.name for backend in gateway.pool) - others),
        ) as reply:
            replayed_on, answer = reply.backend and reply.backend.name, comparable_answer(Event(b"", reply.body).json())
    except GatewayError as error:
        return Verdict("skipped", f"no route without its nodes answered: {error.summary or error.message}")
    if replayed_on not in others:
        return Verdict("skipped", "the replay was not answered by other nodes")
    return Verdict("agreed" if answer == sample.answer else "differed", f"replayed on {replayed_on}")
