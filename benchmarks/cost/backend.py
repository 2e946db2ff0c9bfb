"""A backend that costs next to nothing, on each port given. Usage: PORT...

A stream's `max_tokens` is its number of chunks, which come every 50 ms. They differ in their text, as vLLM's do; in a
request with the field `padded` they also differ in a field of padding, as OpenAI's do. With the field
`timed`, they come every 10 ms for all streams together, as a batching server's do, and their text is the time.
"""

import asyncio
import itertools
import json
import re
import sys
import time
from typing import cast

import httptools
import uvloop

CHUNK_SECONDS, STEP_SECONDS = 0.05, 0.01
_HEAD = {"id": "chatcmpl-0123456789abcdef01234567", "created": 1700000000, "model": "bench"}
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_STREAM = re.compile(rb'"stream": ?true')


def _plain(document: object) -> bytes:
    body = json.dumps(document).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def _framed(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _chunk(delta: dict[str, str], finish: str | None, **more: str) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return _framed(json.dumps(_HEAD | {"object": "chat.completion.chunk", "choices": choices, **more}).encode())


_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "A short answer. " * 8}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 250, "completion_tokens": 32, "total_tokens": 282}
ANSWER = _plain(_HEAD | {"object": "chat.completion", "choices": [_CHOICE], "usage": _USAGE})
MODELS = _plain({"object": "list", "data": [{"id": "bench", "object": "model", "owned_by": "vllm"}]})
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_WORDS = re.findall(
    r" ?\w+|\W", 'The keeper climbed the stairs, lit the lamp and wrote "all is well" in his book.\n' * 2
)
TOKENS = [_chunk({"content": word}, None) for word in _WORDS]
PADDED_TOKENS = [_chunk({"content": word}, None, obfuscation=f"x{n}") for n, word in enumerate(_WORDS)]
TIMED_TOKEN = _chunk({"content": f"@{0:016}"}, None).replace(b"@" + b"0" * 16, b"@%016d")
STREAM_END = _chunk({}, "stop") + _framed(b"[DONE]") + b"0\r\n\r\n"


class Backend(asyncio.Protocol):
    def __init__(self, timed: set[asyncio.Transport]) -> None:
        self._timed = timed

    def connection_lost(self, exc: Exception | None) -> None:
        self._timed.discard(self._transport)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._body = b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        if len(self._body) < 4096:  # Streamed prompts are small.
            self._body += body[:4096]

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if not body:
            self._transport.write(MODELS)
        elif b'"fail"' in body:
            self._transport.write(ANSWER.replace(b"200 OK", b"500 No"))
        elif b'"timed"' in body:
            self._transport.write(STREAM_HEAD + TOKENS[0])
            self._timed.add(self._transport)
        elif _STREAM.search(body) and (limit := _MAX_TOKENS.search(body)):
            self._tokens = itertools.cycle(PADDED_TOKENS if b'"padded"' in body else TOKENS)
            self._transport.write(STREAM_HEAD + next(self._tokens))
            self._next_chunk(int(limit[1]) - 1, wait=True)
        else:
            self._transport.write(ANSWER)

    def _next_chunk(self, left: int, *, wait: bool = False) -> None:
        if not self._transport.is_closing():
            if not wait:
                self._transport.write(next(self._tokens) if left > 0 else STREAM_END)
            if wait or left > 0:
                # A very long stream stands for one that is open and silent.
                pause = 600 if left > 10**6 else CHUNK_SECONDS
                asyncio.get_running_loop().call_later(pause, self._next_chunk, left - 1)


async def main() -> None:
    timed: set[asyncio.Transport] = set()
    for port in sys.argv[1:]:
        await asyncio.get_running_loop().create_server(lambda: Backend(timed), "127.0.0.1", int(port), backlog=8192)
    due = time.monotonic()
    while True:
        due = max(due + (STEP_SECONDS if timed else 0.2), time.monotonic() - STEP_SECONDS)
        await asyncio.sleep(due - time.monotonic())
        for transport in timed:
            if not transport.is_closing():
                transport.write(TIMED_TOKEN % (time.monotonic_ns() // 1000))


if __name__ == "__main__":
    uvloop.run(main())
