"""Checks what every plugin owes the gateway, whatever it is for."""

import asyncio
import contextlib
import inspect
import itertools
import logging
import os
import stat
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx

from llmgate import Backend, Call, hookimpl
from llmgate.testing.harness import Rig, rig
from llmgate.testing.script import Answer, Refusal
from llmgate.testing.server import SimulatedServer, Step
from llmgate.testing.sockets import until

_TIMEOUT = 3.0
_ROUTE_RUNS = 12
_HELLO = [{"role": "user", "content": "Hello"}]
_REQUESTS: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 100},
    "/api/chat": {"messages": _HELLO},
    "/completion": {"prompt": "Hello"},
    "/v1/embeddings": {"input": ["Hello"]},
    "/v1/audio/speech": {"input": "Hello", "voice": "alloy"},
    "/tokenize": {"content": "Hello"},
}
_FORM = "/v1/audio/transcriptions"
_ROUTES = [
    "chat",
    "completions",
    "responses",
    "messages",
    "ollama",
    "llama.cpp",
    "embeddings",
    "speech",
    "transcriptions",
]
_SLOT_HELD = "a slot is still held; enter `call_next` only with `async with`, and let cancellation pass"


async def check_plugin(
    plugin: object,
    *,
    headers: Mapping[str, str] | None = None,
    fields: Mapping[str, Any] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    """Drives a plugin through failures, hang-ups and every dialect, and raises `AssertionError` with what it broke.

    `headers` and `fields` go into each request, and `tags` onto each backend, for a plugin that needs them.
    """
    tasks, sockets = asyncio.all_tasks(), _open_sockets()
    echo, problems = _RouteEcho(plugin), list[str]()
    servers = [(SimulatedServer(slots=1), {"tags": dict(tags or {}), "routes": _ROUTES}) for _ in range(3)]
    plugins: list[object] = [echo, plugin]
    if admits := hasattr(getattr(plugin, "admit", None), "llmgate_impl"):
        plugins.append({"use": "vote", "wait": "all"})
        if getattr(plugin, "name", "") != "slots":
            plugins.append({"use": "slots", "enabled": False})
    async with _logged_failures(problems), rig(*servers, plugins=plugins) as test:
        test.client.headers.update(headers or {})
        for (name, steps), stream in itertools.product(_scenarios().items(), (False, True)):
            found = await _run(test, *steps, {**(fields or {}), "stream": stream})
            problems += [f"{name}, {'streamed' if stream else 'plain'}: {problem}" for problem in found]
            if _SLOT_HELD in found:
                break  # With a slot gone, nothing after this would mean much.
        else:
            problems += await _crowd(test, fields or {}, [{}, {"redundancy": 3}, {"n": 2}] if admits else [{}])
            problems += await _every_dialect(test, fields or {})
        if not any(record.outcome == "ok" for record in test.records):
            problems.append("no call succeeded; if the plugin needs `headers`, `fields` or `tags`, give them")
    if echo.differed:
        problems.append("route gave different lists for one call; move counters and randomness out of it")
    with contextlib.suppress(AssertionError):
        await until(lambda: asyncio.all_tasks() <= tasks and _open_sockets() <= sockets, timeout=1)
    for task in asyncio.all_tasks() - tasks:
        name = getattr(task.get_coro(), "__qualname__", str(task))
        problems.append(f"a task outlived the gateway: {name}; stop it in `lifespan`")
        task.cancel()
    if leaked := _open_sockets() - sockets:
        problems.append(f"{len(leaked)} socket(s) outlived the gateway; close them in `lifespan`")
    if problems:
        raise AssertionError("\n- ".join([f"{type(plugin).__name__} broke the plugin contract:", *problems]))


@contextlib.asynccontextmanager
async def _logged_failures(problems: list[str]) -> AsyncIterator[None]:
    """What an observer raises harms no call, so only the log has it."""

    def note(entry: logging.LogRecord) -> bool:
        problem = entry.exc_info and f"observe raised {entry.exc_info[1]!r}"
        if problem and problem not in problems and "failed to observe" in entry.getMessage():
            problems.append(problem)
        return True

    logging.getLogger("llmgate").addFilter(note)
    try:
        yield
    finally:
        logging.getLogger("llmgate").removeFilter(note)


def _scenarios() -> dict[str, tuple[Step, Step, bool]]:
    """What the first try meets, what later ones do, and whether the client hangs up."""
    silent, stalled = Answer(hold=asyncio.Event()), Answer(after=2, hold=asyncio.Event())
    return {
        "success": (Answer(), Answer(), False),
        "a refusal": (Refusal(400), Refusal(400), False),
        "a retry": (Refusal(500), Answer(), False),
        "failure everywhere": (Refusal(500), Refusal(500), False),
        "an answer cut short": (Answer(after=2, fault="stop"), Answer(), False),
        "a hang-up before the answer": (silent, silent, True),
        "a hang-up during the answer": (stalled, stalled, True),
    }


async def _run(test: Rig, first: Step, rest: Step, hangs_up: bool, fields: dict[str, Any]) -> list[str]:
    steps, before, problems = [first], len(test.records), []
    for server in test.servers:
        server.answer = lambda request: steps.pop() if steps else rest
    call = asyncio.create_task(test.chat(f"Call number {before}", **fields))
    try:
        await until(lambda: call.done() or (hangs_up and not steps), _TIMEOUT)
    except AssertionError:
        problems.append("the call never ended")
    if hangs_up:
        await asyncio.wait([call], timeout=0.05)  # Time for the first events to pass through the plugin.
    call.cancel()
    (reply,) = await asyncio.gather(call, return_exceptions=True)
    try:
        await until(lambda: len(test.records) > before, _TIMEOUT)
        async with asyncio.timeout(_TIMEOUT):
            await test.idle()
    except (AssertionError, TimeoutError):
        problems.append(_SLOT_HELD)
    if isinstance(reply, httpx.Response) and fields["stream"] and reply.is_success and "[DONE]" not in reply.text:
        problems += ["an error was swallowed, so a cut stream looked whole"] * ("error" not in reply.text)
    problems += [f"{record.error}" for record in test.records[before:] if record.code == "internal_error"]
    return problems


async def _crowd(test: Rig, fields: Mapping[str, Any], extras: list[dict[str, Any]]) -> list[str]:
    """Sends more calls at once than there are slots."""
    for server in test.servers:
        server.answer, server.peak = Answer(delay=0.02), 0
    try:
        async with asyncio.timeout(_TIMEOUT):
            replies = await asyncio.gather(*(test.chat("One of many", **{**fields, **more}) for more in extras * 6))
    except TimeoutError:
        return ["a call that had to wait for a slot never ended"]
    problems = []
    if any(server.peak > 1 for server in test.servers):
        problems.append("a server was sent more calls than it has slots")
    if len(extras) > 1 and any(reply.headers.get("x-llmgate-vote-backends", "3") != "3" for reply in replies):
        problems.append("a vote's ballots shared a backend; apply the claim's `group` in `admit`")
    return problems


async def _every_dialect(test: Rig, fields: Mapping[str, Any]) -> list[str]:
    """A plugin may refuse any of these, but it must not fail on one."""
    for server in test.servers:
        server.answer = Answer()
    requests: list[tuple[str, dict[str, Any]]] = [
        (path, {"json": {"model": "sim", **body, **fields, "stream": stream}})
        for (path, body), stream in itertools.product(_REQUESTS.items(), (False, True))
    ]
    requests.append((_FORM, {"data": {"model": fields.get("model", "sim")}, "files": {"file": b"RIFF\xff"}}))
    problems = []
    for path, content in requests:
        before = len(test.records)
        try:
            with contextlib.suppress(httpx.RemoteProtocolError):  # Audio that fails is cut short.
                await test.client.post(path, timeout=_TIMEOUT, **content)
            await until(lambda: len(test.records) > before, _TIMEOUT)  # noqa: B023
        except (httpx.TimeoutException, AssertionError):
            return [f"{path}: the call never ended"]
        problems += [f"{path}: {record.error}" for record in test.records[before:] if record.code == "internal_error"]
    return list({problem.partition(" The log")[0]: problem for problem in problems}.values())


class _RouteEcho:
    """Runs just before the plugin, and asks its `route` the same thing several times."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin
        self.differed = False

    @hookimpl
    async def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        route: Any = getattr(self._plugin, "route", None)
        answers = []
        for _ in range(_ROUTE_RUNS if hasattr(route, "llmgate_impl") else 0):
            given = {"call": call.with_claim(savings={}, reasons={}), "backends": backends.copy()}
            with contextlib.suppress(Exception):  # The real run, which comes next, reports it.
                answer = route(*(given[name] for name in inspect.signature(route).parameters))
                answers.append(await answer if inspect.isawaitable(answer) else answer)
        self.differed |= any(answer != answers[0] for answer in answers)
        return backends


def _open_sockets() -> set[int]:
    """Their inodes. Empty where the system has no /dev/fd."""
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK((about := os.fstat(int(name))).st_mode):
                    found.add(about.st_ino)
    return found
