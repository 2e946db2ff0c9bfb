"""What a transport must do. A plugin may give a backend one of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from llmgate.config.settings import Timeouts

if TYPE_CHECKING:
    from llmgate.call import Call
    from llmgate.record import Attempt


class UpstreamRequest(Struct, eq=False):
    method: str
    target: bytes
    """The path and the query string, already percent-encoded."""
    headers: dict[bytes, bytes]
    body: bytes
    timeouts: Timeouts
    call: Call | None = None
    """With `attempt`, what the request is for. Both are None for a probe."""
    attempt: Attempt | None = None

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
