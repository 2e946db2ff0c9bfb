"""The transport for a backend that is an ASGI app in this process. Unlike httpx's, it streams."""

import asyncio
import logging
from urllib.parse import unquote

import anyio
from starlette.types import ASGIApp, Message

from llmgate.upstream import failures
from llmgate.upstream.transports.base import UpstreamRequest

logger = logging.getLogger("llmgate")
_GRACE_SECONDS = 1.0


class AsgiTransport:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def send(self, request: UpstreamRequest) -> "_Response":
        response = _Response(self._app, request)
        try:
            start = await response.next_message(request.timeouts.first_byte)
        except BaseException:
            await response.aclose()
            raise
        response.status = start["status"]
        response.headers = {name.lower(): value for name, value in start.get("headers", ())}
        return response

    async def aclose(self) -> None:
        pass


class _Response:
    def __init__(self, app: ASGIApp, request: UpstreamRequest) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self._unsent: bytes | None = request.body
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue(1)
        self._closed = asyncio.Event()
        self._answering = False
        self._complete = False
        self._task = asyncio.create_task(self._run(app, request))

    async def next_message(self, timeout: float) -> Message:
        try:
            async with asyncio.timeout(timeout):
                message = await self._messages.get()
        except TimeoutError:
            raise failures.silent() from None
        if message is None:
            raise failures.died()
        return message

    async def read(self, timeout: float) -> bytes:
        while not self._complete:
            message = await self.next_message(timeout)
            self._complete = not message.get("more_body", False)
            if body := message.get("body"):
                return bytes(body)
        return b""

    async def aclose(self, finished: bool = False) -> None:
        self._closed.set()
        if not self._messages.empty():
            self._messages.get_nowait()  # Unblocks the app.
        with anyio.CancelScope(shield=True):
            try:
                if finished or self._complete:
                    await asyncio.wait([self._task], timeout=_GRACE_SECONDS)
            finally:
                self._task.cancel()
            # The app must have let go of its slot before ours is given to another call.
            await asyncio.wait([self._task], timeout=_GRACE_SECONDS)

    async def _run(self, app: ASGIApp, request: UpstreamRequest) -> None:
        path, _, query = request.target.partition(b"?")
        headers = {b"host": b"localhost", b"content-length": b"%d" % len(request.body)} | request.headers
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "method": request.method,
            "root_path": "",
            "path": unquote(path.decode()),
            "raw_path": path,
            "query_string": query,
            "headers": list(headers.items()),
            "client": None,
            "server": None,
        }
        try:
            await app(scope, self._receive, self._send)
        except ConnectionError:
            pass
        except Exception:
            logger.exception("An in-process backend raised.")
            if not self._answering:  # As a server would answer for it.
                await self._send({"type": "http.response.start", "status": 500})
                await self._send({"type": "http.response.body"})
        await self._send(None)

    async def _receive(self) -> Message:
        if self._unsent is not None:
            body, self._unsent = self._unsent, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message | None) -> None:
        self._answering = True
        if not self._closed.is_set():
            await self._messages.put(message)
