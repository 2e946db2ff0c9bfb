"""What can go wrong, in classes that survive every layer of the chain."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from enum import Flag, StrEnum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmgate.backends.backend import Backend


class ConfigError(Exception):
    """A mistake in the configuration or in a plugin's declaration. The message says where, and the fix."""


class PluginError(Exception):
    """A plugin broke a hook's contract while serving a call."""

    def __init__(self, plugin: str, problem: str) -> None:
        super().__init__(f"plugin {plugin!r}: {problem}")
        self.plugin = plugin


class Retry(Flag):
    """What may be done about an error. Plugins test these flags, and never a code or a status."""

    NEVER = 0
    OTHER_BACKEND = auto()
    SAME_BACKEND = auto()
    """After a pause, if there is no other."""
    LARGER_CONTEXT = auto()
    """Only on a backend that has one."""
    OTHER_MODEL = auto()
    LATER = auto()
    AFTER_OTHER_CALLS = auto()
    """Running calls hold what this one needs, so the end of one may let it through."""
    WAIT = LATER | AFTER_OTHER_CALLS


class GatewayError(Exception):
    """Ends a call with this status. The client reads the message, in the dialect of its route."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry: Retry | None = None,
        retry_after: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry = retry if retry is not None else Retry.LATER if status in (429, 503) else Retry.NEVER
        self.retry_after = retry_after
        self.headers = dict(headers or {})
        self.summary: str | None = None
        """What records and logs say instead, where the message may quote a prompt."""
        self.by_caller = status < 500
        """Whether the request itself is the cause, so that the work done for it is the caller's to pay for."""


class NoBackendError(GatewayError):
    """No backend can take the call: none is live, the routers dropped them all, or the wait ran out."""

    def __init__(
        self,
        message: str,
        *,
        code: str = "no_backend",
        retry: Retry = Retry.OTHER_MODEL | Retry.LATER,
        retry_after: float = 1,
    ) -> None:
        super().__init__(503, message, code=code, retry=retry, retry_after=retry_after)

    def lasting(self, status: int) -> NoBackendError:
        """For a refusal that no wait would end, so that no client retries it."""
        self.status, self.retry, self.retry_after = status, self.retry & ~Retry.WAIT, None
        return self


class UnknownModelError(GatewayError):
    def __init__(self, name: str) -> None:
        self.name, self._fact = name, f"The model {name!r} does not exist."
        super().__init__(404, self._fact, code="model_not_found", param="model", retry=Retry.OTHER_MODEL)

    def suggest_from(self, visible: list[str]) -> None:
        self.message = self._fact + (suggest(self.name, visible, most=3) or " GET /v1/models lists the models.")


class Failure(StrEnum):
    """The rows of the failure table in docs/failures.md."""

    UNREACHABLE = "unreachable"
    DIED = "died"
    PATH = "path"
    BUSY = "busy"
    NO_ROUTE = "no_route"
    MISCONFIGURED = "misconfigured"
    SERVER = "server"
    TIMEOUT = "timeout"
    OVERFLOW = "overflow"
    REJECTED = "rejected"


_ELSEWHERE = Retry.OTHER_BACKEND | Retry.OTHER_MODEL
_DEFAULTS = {
    Failure.UNREACHABLE: (502, _ELSEWHERE | Retry.LATER),
    Failure.DIED: (502, _ELSEWHERE | Retry.LATER),
    Failure.PATH: (502, _ELSEWHERE | Retry.SAME_BACKEND | Retry.LATER),
    Failure.BUSY: (503, _ELSEWHERE | Retry.SAME_BACKEND | Retry.LATER),
    Failure.NO_ROUTE: (404, _ELSEWHERE),
    Failure.MISCONFIGURED: (502, _ELSEWHERE),
    Failure.SERVER: (502, _ELSEWHERE | Retry.SAME_BACKEND),
    Failure.TIMEOUT: (504, _ELSEWHERE),
    Failure.OVERFLOW: (400, Retry.LARGER_CONTEXT | Retry.OTHER_MODEL),
    Failure.REJECTED: (400, Retry.NEVER),
}


class BackendError(GatewayError):
    """An attempt on one backend failed. `body` is its own answer, where that may go to the client as it is."""

    def __init__(
        self,
        failure: Failure,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        retry: Retry | None = None,
        retry_after: float | None = None,
        body: bytes | None = None,
        backend: Backend | None = None,
    ) -> None:
        usual_status, usual_retry = _DEFAULTS[failure]
        code, retry = code or f"backend_{failure}", usual_retry if retry is None else retry
        super().__init__(status or usual_status, message, code=code, retry=retry, retry_after=retry_after)
        self.failure = failure
        self.by_caller &= failure in (Failure.REJECTED, Failure.OVERFLOW)
        self.body = body
        self.backend = backend
        self.withheld = ""
        """The backend's words, where they may name addresses and so are only for admins."""


def invalid(message: str, param: str | None = None, *, code: str = "invalid_request") -> GatewayError:
    return GatewayError(400, message, code=code, param=param)


def suggest(word: str, known: Iterable[str], most: int = 1, *, parts: bool = True) -> str:
    """A sentence that offers the names which the word misspells or, with `parts`, shortens or extends. Or nothing."""
    likeness = {name: _likeness(word[:200].lower(), name.lower(), parts) for name in known}
    near = sorted(filter(likeness.get, likeness), key=lambda name: (-likeness[name], name))[:most]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def _likeness(word: str, name: str, parts: bool) -> float:
    while (folder := word[: word.find("/") + 1]) and name.startswith(folder):  # Sharing a folder is no likeness.
        word, name = word.removeprefix(folder), name.removeprefix(folder)
    ratio, (short, long) = SequenceMatcher(None, word, name).ratio(), sorted((word, name), key=len)
    wrong = sum(map(str.__ne__, word, name)) if len(word) == len(name) > 2 else None
    misspelled = ratio >= 0.8 or wrong == 1 or (wrong == 2 and sorted(word) == sorted(name))
    is_part = parts and len(short) > 2 and (long.startswith(short) or long.endswith(short))
    return ratio if misspelled or is_part else 0


def printable(text: str) -> str:
    """Another party's words, escaped so that they cannot start a line of a log or steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
