"""Lets the `openai` and `anthropic` SDKs call a gateway in this process, with no socket. Needs the `sdk` extra."""

from collections.abc import AsyncIterator

import httpx2
from starlette.types import Receive, Scope, Send

from llmgate.call import Caller
from llmgate.config.settings import Timeouts
from llmgate.errors import BackendError, Failure
from llmgate.gateway import Gateway
from llmgate.pipeline import KNOWN_CALLER
from llmgate.upstream.transports.asgi import AsgiTransport
from llmgate.upstream.transports.base import UpstreamRequest, UpstreamResponse

_A_DAY = 86_400.0


class GatewayTransport(httpx2.AsyncBaseTransport):
    """With a `caller`, calls are made as that caller. Without, the SDK's key is authenticated as usual."""

    def __init__(self, gateway: Gateway, caller: Caller | None = None) -> None:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await gateway({**scope, KNOWN_CALLER: caller}, receive, send)

        self._transport = AsgiTransport(app)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        timeout = request.extensions.get("timeout", {}).get("read") or _A_DAY
        headers = {name.lower(): value for name, value in request.headers.raw if name.lower() != b"host"}
        body, timeouts = await request.aread(), Timeouts(first_byte=timeout)
        ours = UpstreamRequest(request.method, request.url.raw_path, headers, body, timeouts)
        try:
            response = await self._transport.send(ours)
        except BackendError as error:
            raise _as_httpx(error) from None
        return httpx2.Response(response.status, headers=list(response.headers.items()), stream=_Body(response, timeout))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: UpstreamResponse, timeout: float) -> None:
        self._response = response
        self._timeout = timeout

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.read(self._timeout):
                yield chunk
        except BackendError as error:
            raise _as_httpx(error) from None

    async def aclose(self) -> None:
        await self._response.aclose(finished=True)  # The gateway sees a hang-up, and ends the call by itself.


def _as_httpx(error: BackendError) -> httpx2.TransportError:
    return httpx2.ReadTimeout("timed out") if error.failure is Failure.TIMEOUT else httpx2.ReadError(error.message)
