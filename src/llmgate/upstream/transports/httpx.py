"""The transport for a proxy, or for an httpx transport of the user's own."""

import asyncio
import re
import ssl
from pathlib import Path
from typing import Any

import anyio
import httpx

from llmgate.errors import BackendError, ConfigError, Failure
from llmgate.upstream import failures
from llmgate.upstream.address import Address
from llmgate.upstream.transports.base import UpstreamRequest
from llmgate.upstream.transports.connection import IDLE_SECONDS
from llmgate.upstream.transports.sockets import KEEPALIVE


class HttpxTransport:
    """Uses httpx below its client, whose cookie jar, redirects and log of URLs a gateway must not have."""

    def __init__(
        self,
        address: Address,
        tls: ssl.SSLContext | None,
        unix_socket: Path | None,
        proxy: str | None,
        own: httpx.AsyncBaseTransport | None,
    ) -> None:
        self._origin = httpx.URL(f"{address.scheme}://{address.authority}")
        self._host = address.authority.encode()
        self._proxied = proxy is not None
        self._own = own

        def pool(keep: int | None) -> httpx.AsyncBaseTransport:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=keep, keepalive_expiry=IDLE_SECONDS)
            return own or httpx.AsyncHTTPTransport(
                verify=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                uds=str(unix_socket) if unix_socket else None,
                proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
                limits=limits,
                socket_options=None if unix_socket else KEEPALIVE,
            )

        try:
            self._pooled, self._fresh = pool(None), pool(0)
        except (ValueError, httpx.InvalidURL):
            raise ConfigError("proxy must be an http://, https:// or socks5:// URL.") from None
        except ImportError:
            raise ConfigError("a SOCKS proxy needs the socksio package.") from None

    async def send(self, request: UpstreamRequest) -> "_Response":
        trace = _Trace()
        try:
            return await self._send(self._pooled, request, trace)
        except BackendError as lost:
            if self._own or trace.connected or trace.headers or lost.failure not in (Failure.DIED, Failure.PATH):
                raise
            try:
                return await self._send(self._fresh, request, _Trace())
            except BackendError as error:
                gone = lost.failure is Failure.DIED and error.failure is Failure.UNREACHABLE
                raise (lost if gone else error) from None

    async def aclose(self) -> None:
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def _send(self, pool: httpx.AsyncBaseTransport, request: UpstreamRequest, trace: "_Trace") -> "_Response":
        outgoing = httpx.Request(
            request.method,
            self._origin.copy_with(raw_path=request.target),
            headers=list(({b"host": self._host} | request.headers).items()),
            content=request.body,
            extensions={"timeout": {"connect": request.timeouts.connect}, "trace": trace},
        )
        try:
            async with asyncio.timeout(request.timeouts.first_byte):
                return _Response(await pool.handle_async_request(outgoing), self._proxied)
        except TimeoutError:
            raise failures.silent() from None
        except httpx.ProxyError as error:
            if failures.proxy_says_refused(trace.headers, str(error).encode()):
                raise BackendError(Failure.UNREACHABLE, "the proxy reports that it refused the connection") from None
            raise BackendError(Failure.PATH, "the proxy would not open a tunnel to it") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if self._proxied and not trace.headers:
                raise BackendError(Failure.PATH, "the proxy cannot be reached") from None
            cause = TimeoutError() if isinstance(error, httpx.ConnectTimeout) else _root_cause(error)
            raise failures.connect_failure(cause) from None
        except httpx.TransportError as error:
            raise _broken(error, self._proxied) from None


class _Trace:
    """httpx does not say whether it reused a connection, or what a proxy answered to CONNECT; its trace does."""

    def __init__(self) -> None:
        self.connected = False
        self.headers: dict[bytes, bytes] = {}

    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        if ".connect_" in event:
            self.connected = True
        elif event == "http11.receive_response_headers.complete":
            self.headers = {b"": b""} | {name.lower(): value for name, value in info["return_value"][3]}


class _Response:
    def __init__(self, response: httpx.Response, proxied: bool) -> None:
        self.status = response.status_code
        self.headers = {name.lower(): value for name, value in response.headers.raw}
        self._response = response
        self._proxied = proxied
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._chunks = aiter(response.stream)

    async def read(self, timeout: float) -> bytes:
        try:
            async with asyncio.timeout(timeout):
                async for chunk in self._chunks:
                    if chunk:
                        return chunk
                return b""
        except TimeoutError:
            raise failures.silent() from None
        except httpx.TransportError as error:
            raise _broken(error, self._proxied) from None

    async def aclose(self, finished: bool = False) -> None:
        with anyio.CancelScope(shield=True):
            try:
                if finished:
                    await self.read(0.05)  # httpx keeps a connection only if it saw the body end.
            except BackendError:
                pass
            finally:
                await self._response.aclose()


def _broken(error: httpx.TransportError, proxied: bool) -> BackendError:
    if isinstance(error, httpx.TimeoutException):
        return failures.silent()
    if proxied:
        return BackendError(Failure.PATH, "the connection through the proxy broke")
    if isinstance(error, httpx.RemoteProtocolError) and not re.search("closed|disconnect", str(error)):
        return BackendError(Failure.SERVER, "its answer is not valid HTTP")
    return failures.died()


def _root_cause(error: BaseException) -> BaseException:
    while cause := (error.exceptions[-1] if isinstance(error, BaseExceptionGroup) else None) or (
        None if isinstance(error, OSError) and error.errno else error.__cause__ or error.__context__
    ):
        error = cause
    return error
