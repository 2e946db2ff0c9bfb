"""The seam between the gateway and a backend. A plugin may give a backend a transport of its own."""

from __future__ import annotations

from typing import Protocol

from msgspec import Struct

from llmgate.settings import Timeouts


class UpstreamRequest(Struct, eq=False):
    method: str
    target: bytes
    """The path and the query string, already percent-encoded."""
    headers: dict[bytes, bytes]
    body: bytes
    timeouts: Timeouts

    def __repr__(self) -> str:
        return f"<UpstreamRequest {self.method}>"  # The rest may hold keys.


class UpstreamResponse(Protocol):
    status: int
    headers: dict[bytes, bytes]
    """With names in lower case."""

    async def read(self, timeout: float) -> bytes:
        """More of the body, or b"" at its end. Raises `BackendError` after `timeout` seconds of silence."""

    async def aclose(self, finished: bool = False) -> None:
        """Stops the backend's work. `finished` says that the answer is whole, even if its body has not ended."""


class Transport(Protocol):
    async def send(self, request: UpstreamRequest) -> UpstreamResponse:
        """Returns once the status is known. Raises `BackendError`, with the failure's class."""

    async def aclose(self) -> None:
        """Closes idle connections. The transport may be used again."""
