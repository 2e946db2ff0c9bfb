"""After a stream's first batch, its chunks go from one socket to the other, and wake no task."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from llmgate import GatewayError, hookimpl
from llmgate.protocol import DONE
from llmgate.testing import loopback_client, until
from tests.dialects import PATHS, request
from tests.support import LLMGATE, SSE_HEAD, chunked, delta, off, raw_rig, raw_server, read_until, serving, text_of

WORDS = [f"word{number} " for number in range(20)]
END = chunked(delta("", "stop") + DONE.raw) + b"0\r\n\r\n"


class InStep:
    """A backend that sends each piece only once the client has the one before."""

    def __init__(self, *pieces):
        self.pieces, self.taken, self.closed = pieces, asyncio.Semaphore(0), False

    async def __call__(self, wire):
        head, _ = await wire.request()
        if head.startswith(b"POST"):
            await wire.send(SSE_HEAD)
            for piece in self.pieces:
                await wire.send(piece)
                await self.taken.acquire()
            await wire.closed()
            self.closed = True

    async def read(self, reply):
        raw = b""
        async for piece in reply.aiter_raw():
            raw += piece
            self.taken.release()
        return raw


def words(*ending):
    return InStep(*(chunked(delta(word)) for word in WORDS), *ending)


class Converts:
    def __init__(self, refused=b"never"):
        self.tasks, self.refused = [], refused

    @hookimpl
    @asynccontextmanager
    async def handle(self, call, call_next):
        async with call_next(call) as reply:
            yield reply.converted(self.convert)

    def convert(self, events):
        self.tasks.append(asyncio.current_task())
        if self.refused in events[0].raw:
            raise GatewayError(400, "Not that word.")
        return events


async def test_only_the_first_chunk_and_the_end_wake_the_task_and_all_are_counted():
    backend, plugin = words(END), Converts()
    async with raw_rig(backend, plugins=[plugin, *off("health")]) as test:
        async with test.stream() as reply:
            assert text_of(await backend.read(reply)) == "".join(WORDS)
        await test.idle()
    assert plugin.tasks[1:-1] == [None] * (len(WORDS) - 1)
    assert (test.records[0].outcome, test.records[0].usage.completion_tokens) == ("ok", len(WORDS))


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (chunked(b'data: {"error": {"message": "Out of memory."}}\n\n'), "Out of memory."),
        (chunked(delta("x" * 5000)), "event_bytes"),
        (chunked(delta("forbidden")), "Not that word."),
        (b"0\r\n\r\n", "before the answer was complete"),
        (b"not a chunk", "not valid HTTP"),
        (b"", "silent for too long"),
    ],
)
async def test_whatever_ends_a_stream_still_reaches_the_client_as_an_error(ending, said):
    backend, plugins = words(ending), [Converts(b"forbidden"), *off("health")]
    timeouts = {} if ending else {"silence": 1}
    async with raw_rig(backend, plugins=plugins, limits={"event_bytes": 4096}, timeouts=timeouts) as test:
        async with test.stream() as reply:
            raw = await backend.read(reply)
        await test.idle()
    assert text_of(raw) == "".join(WORDS)
    assert said in json.loads(raw.rpartition(b"data: ")[2])["error"]["message"]
    assert test.records[0].outcome == "failed"


async def test_each_chunk_puts_off_the_silence_timeout():
    async def steady(wire):
        await wire.request()
        await wire.send(SSE_HEAD)
        for word in WORDS:
            await wire.send(chunked(delta(word)))
            await asyncio.sleep(0.07)
        await wire.send(END)

    async with raw_rig(steady, timeouts={"silence": 1}) as test:
        assert text_of((await test.chat(stream=True)).content) == "".join(WORDS)
        await test.idle()
    assert test.records[0].outcome == "ok"


async def test_a_hang_up_closes_the_backends_socket():
    backend = InStep(chunked(delta("one ")), chunked(delta("two")))
    async with raw_rig(backend) as test:
        async with test.stream() as reply:
            lines = reply.aiter_lines()
            for word in ("one", "two"):
                await read_until(lines, word)
                backend.taken.release()
        await until(lambda: backend.closed)
        await test.idle()
    assert test.records[0].status == 499


@pytest.mark.parametrize("dialect", PATHS)
async def test_serve_keeps_the_order_of_held_and_pushed_writes_in_every_dialect(dialect, tmp_path):
    backend, config = words(END), tmp_path / "llmgate.toml"
    async with raw_server(backend) as url:
        listed = f'{{ url = "{url}", models = ["sim"], routes = ["chat"] }}'
        config.write_text(f'backends = [{listed}]\nplugins = [{{ use = "health", enabled = false }}]')
        async with serving(*LLMGATE, "serve", "--config", config) as gateway, loopback_client(gateway.url) as client:
            body = request(dialect, stream=True)
            async with client.stream("POST", PATHS[dialect], json=body) as reply:
                raw = await backend.read(reply)
    places = [raw.index(word.encode()) for word in WORDS]
    assert places == sorted(places)
    assert b'"error":{' not in raw
