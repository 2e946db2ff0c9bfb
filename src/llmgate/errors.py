"""What can go wrong, in classes that survive every layer of the chain."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmgate.backend import Backend


class ConfigError(Exception):
    """A mistake in the configuration or in a plugin's declaration. The message says where, and the fix."""


class PluginError(Exception):
    """A plugin broke a hook's contract while serving a call."""

    def __init__(self, plugin: str, problem: str) -> None:
        super().__init__(f"plugin {plugin!r}: {problem}")
        self.plugin = plugin


class GatewayError(Exception):
    """Ends a call with this status. The client reads the message, in the dialect of its route."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after
        self.headers = dict(headers or {})
        self.summary: str | None = None
        """What records and logs say instead, where the message may quote a prompt."""


class NoBackendError(GatewayError):
    """No backend can take the call: none is live, the routers dropped them all, or the wait ran out."""

    def __init__(self, message: str, *, code: str = "no_backend", retry_after: float = 1) -> None:
        super().__init__(503, message, code=code, retry_after=retry_after)


class Failure(StrEnum):
    """The rows of the failure table in docs/failures.md."""

    UNREACHABLE = "unreachable"
    DIED = "died"
    PATH = "path"
    BUSY = "busy"
    MISCONFIGURED = "misconfigured"
    SERVER = "server"
    TIMEOUT = "timeout"
    OVERFLOW = "overflow"
    REJECTED = "rejected"


_STATUS = {Failure.TIMEOUT: 504, Failure.BUSY: 503, Failure.OVERFLOW: 400, Failure.REJECTED: 400}


class BackendError(GatewayError):
    """An attempt on one backend failed. `body` is its own answer, where that may go to the client as it is."""

    def __init__(
        self,
        failure: Failure,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        body: bytes | None = None,
    ) -> None:
        code = code or f"backend_{failure}"
        super().__init__(status or _STATUS.get(failure, 502), message, code=code, retry_after=retry_after)
        self.failure = failure
        self.body = body
        self.backend: Backend | None = None


def suggest(word: str, known: Iterable[str], most: int = 1, cutoff: float = 0.5) -> str:
    """A sentence that offers the nearest spellings, or nothing."""
    by_case = {name.lower(): name for name in known}
    near = get_close_matches(word[:200].lower(), by_case, n=most, cutoff=cutoff)
    return f" Did you mean {' or '.join(repr(by_case[name]) for name in near)}?" if near else ""


def printable(text: str) -> str:
    """Another party's words, escaped so that they cannot start a line of a log or steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
