"""The HTTP client for nodes and trackers. It limits the time and the size of each answer."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import anyio
import httpx
import msgspec

from llmgate import ConfigError, printable
from llmgate_mesh.network import GuardedTransport, Networks, OutsideNetworksError

T = TypeVar("T")

MIB = 1024 * 1024
_CONNECT_SECONDS = 3


class PeerError(Exception):
    """A node or a tracker gave no usable answer. The message, which starts with "it" or "its", has no address."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class PeerTimeoutError(PeerError):
    pass


@dataclass
class PeerResponse:
    headers: Mapping[str, str]
    body: bytes

    def read(self, shape: type[T]) -> T:
        try:
            return decode_json(self.body, shape)
        except ValueError as error:
            raise PeerError(f"its answer is malformed: {excerpt(str(error))}") from None


class Client:
    """It keeps no cookies, follows no redirects, uses no proxy and decompresses nothing."""

    def __init__(self, networks: Networks, key: str | None, timeout: float) -> None:
        self._transport = GuardedTransport(networks)
        self._key = key
        self._timeout = timeout

    async def request(
        self, method: str, url: str, body: bytes = b"", headers: Mapping[str, str] | None = None, *, limit: int = MIB
    ) -> PeerResponse:
        """Raises `PeerError` for anything but a success."""
        headers = {**(headers or {}), **({"authorization": f"Bearer {self._key}"} if self._key else {})}
        extensions = {"timeout": {"connect": _CONNECT_SECONDS}}
        try:
            request = httpx.Request(method, url, headers=headers, content=body, extensions=extensions)
            with anyio.fail_after(self._timeout):
                response = await self._transport.handle_async_request(request)
                content = await _read(response, limit)
        except OutsideNetworksError as error:
            raise PeerError(error.message) from None
        except TimeoutError:
            raise PeerTimeoutError(f"it did not answer within {self._timeout:g} s") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
            unresolved = error.__cause__ and isinstance(error.__cause__.__cause__, socket.gaierror)
            raise PeerError("its name could not be resolved" if unresolved else "it cannot be reached") from None
        except (httpx.TransportError, OSError):
            raise PeerError("its connection broke") from None
        if not response.is_success:
            raise PeerError(f"it answered {response.status_code}{self._error_detail(content)}", response.status_code)
        return PeerResponse(response.headers, content)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._transport.aclose()

    def _error_detail(self, body: bytes) -> str:
        try:
            message = str(msgspec.json.decode(body)["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return ""
        return f" ({excerpt(message.replace(self._key, '[hidden]') if self._key else message).rstrip('.')})"


async def _read(response: httpx.Response, limit: int) -> bytes:
    content = bytearray()
    try:
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > limit:
                raise PeerError(f"its answer is larger than {limit} bytes")
    finally:
        with anyio.CancelScope(shield=True):
            await response.aclose()
    return bytes(content)


def decode_json(data: bytes, shape: type[T]) -> T:
    """Raises `ValueError` unless the bytes are UTF-8 JSON of that shape. A byte-order mark is allowed."""
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=shape)
    except UnicodeDecodeError:
        raise ValueError("the text must be encoded as UTF-8") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def excerpt(text: str) -> str:
    """Another party's words, made fit for one line of a log or a terminal."""
    return printable(text[:300])


def secret(text: str, where: str) -> str:
    text = text.strip()
    if not text or not all("!" <= char <= "~" for char in text):
        raise ConfigError(f"{where} must be ASCII text with no spaces, and not empty.")
    return text
