"""The HTTP client of a provider's API. It fails only with `ProviderError`, and lets no secret out."""

import asyncio
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from llmgate import ConfigError
from llmgate.protocol import Json, loads
from llmgate_batch.deferred.provider import ProviderError, Result

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(120, connect=10)
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_LONGEST_MESSAGE = 2000


class StatusError(ProviderError):
    """The API answered with an error status."""

    reported: Json
    """Its `error` object, without secrets."""


class Api:
    def __init__(
        self,
        base: httpx.URL,
        headers: Mapping[str, str] | None = None,
        *,
        private: re.Pattern[str],
        proxy: str | None = None,
        ca_file: Path | None = None,
        auth: httpx.Auth | None = None,
    ) -> None:
        """`private` finds what an error may say of the operator's account. The headers' values are hidden too."""
        self._base = base
        self._headers = {name.lower(): value.strip() for name, value in (headers or {}).items()}
        self._secrets = [word for value in self._headers.values() for word in value.split() if len(word) >= 8]
        self._private = private
        self._proxy = proxy
        self._ca_file = ca_file
        self._auth = auth
        self._client: httpx.AsyncClient | None = None

    async def json(self, shape: type[T], method: str, path: str, **options: Any) -> T:
        body = await self.send(method, path, **options)
        try:
            return msgspec.convert(loads(body), shape)
        except ValueError:
            raise ProviderError("its answer is not that of a batch API; check its URL") from None

    async def send(self, method: str, path: str, **options: Any) -> bytes:
        async with self._request(method, path, **options) as response:
            return await response.aread()

    async def lines(self, shape: type[T], path: str, **options: Any) -> AsyncGenerator[T]:
        """Each line of a JSONL file that has this shape. The caller of any other is told that there was no result."""
        async with self._request("GET", path, **options) as response:
            async for text in _lines(response):
                try:
                    line = msgspec.convert(loads(text), shape)
                except ValueError:
                    continue
                yield line

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.aclose()

    def without_secrets(self, result: Result) -> Result:
        """A result may be kept on disk, and a failure may quote the key."""
        if result.status < 300 and not result.body.get("error"):
            return result
        body = self.redact(result.body)
        if result.status == 401 and isinstance(body.get("error"), dict):
            body["error"].pop("message", None)  # It may quote only part of the key.
        return Result(result.status, body)

    def redact(self, reported: Any) -> Any:
        if isinstance(reported, dict):
            return {name: self.redact(value) for name, value in reported.items()}
        if isinstance(reported, list):
            return [self.redact(value) for value in reported]
        if isinstance(reported, str):
            for secret in self._secrets:
                reported = reported.replace(secret, "[hidden]")
            return self._private.sub("[hidden]", reported[: 2 * _LONGEST_MESSAGE])[:_LONGEST_MESSAGE]
        return reported

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        try:
            async with (await self._connected()).stream(method, path, **options) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._error_from(response)
                yield response
        except httpx.HTTPError as error:
            # The error's own text may name the address, or quote a header.
            sent = not isinstance(error, _NEVER_SENT)
            raise ProviderError(f"it did not answer ({type(error).__name__})", sent=sent) from None

    async def _connected(self) -> httpx.AsyncClient:
        if self._client is None:
            tls = await asyncio.to_thread(self._ssl_context)
            self._client = self._client or httpx.AsyncClient(
                base_url=self._base,
                headers=self._headers,
                auth=self._auth,
                timeout=_TIMEOUT,
                verify=tls,
                proxy=self._proxy,
                trust_env=False,
            )
        return self._client

    def _ssl_context(self) -> ssl.SSLContext:
        if self._base.scheme == "http":
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading certificates is slow.
        try:
            return ssl.create_default_context(cafile=self._ca_file) if self._ca_file else httpx.create_ssl_context()
        except OSError:
            raise ProviderError("the gateway cannot read its certificates (ca_file)", sent=False) from None

    def _error_from(self, response: httpx.Response) -> ProviderError:
        status, wait = response.status_code, response.headers.get("retry-after", "")
        if status == 401:  # Its own words may quote part of the key.
            return ProviderError("it refused the gateway's credentials (401)", status)
        reported: Json = {}
        with suppress(ValueError, LookupError, TypeError):
            said = self.redact(loads(response.content)["error"])
            reported = said if isinstance(said, dict) else {"message": said}
        message = f"it answered {status}" + (f": {reported['message']}" if reported.get("message") else "")
        error = StatusError(message, status, retry_after=float(wait) if wait.isdecimal() else None)
        error.reported = reported
        return error


def base_url(url: str, path: str = "/v1", option: str = "url") -> httpx.URL:
    """As for a backend, a bare host means the API's usual `path`."""
    try:
        base = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or base.query or base.userinfo:
        raise ConfigError(f"{option} must be like https://api.example.com{path}, with no login or query.")
    return base.copy_with(path=base.path.rstrip("/") or path)


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also break at U+2028, which JSON may hold."""
    pieces: list[bytes] = []
    async for chunk in response.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pieces, end])
            pieces.clear()
        pieces.append(rest)
    yield b"".join(pieces)
