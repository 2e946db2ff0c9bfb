"""What `deferred` needs of a batch API. A provider does each step once; all waiting and retrying is done for it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, Self, runtime_checkable

from msgspec import Struct

from llmgate.protocol import Json


class ProviderError(Exception):
    """A step failed. Callers and the log read the message, so it must hold no secret.

    `status` is None if no answer came, and `sent` is False if the request surely never arrived.
    `queue_full` and `bad_input` are as in `Progress`, for a provider that refuses such a job at once.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        sent: bool = True,
        retry_after: float | None = None,
        queue_full: bool = False,
        bad_input: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.queue_full = queue_full
        self.bad_input = bad_input
        unclear = status is None or status == 408 or status >= 500
        self.transient = not queue_full and (unclear or status == 429)
        """Whether the same step may work later."""
        self.uncertain = unclear and sent
        """Whether the step may have been done all the same."""


class Progress(Struct, frozen=True):
    status: Literal["running", "completed", "failed", "expired", "cancelled"]
    files: tuple[str, ...] = ()
    """Those that hold its results, good and bad."""
    error: str = ""
    """What went wrong with the job as a whole. Every caller in it may be told."""
    bad_lines: Mapping[int, str] = {}
    """The lines, counted from 1, for which the job was refused before any of it ran, each with the reason."""
    validating: bool = False
    """It is "running", but the provider has not yet accepted it."""
    queue_full: bool = False
    """It failed before any of it ran, because the provider's queue had no room for it."""
    bad_input: bool = False
    """It failed before any of it ran, because of a line that the provider does not name."""


class Result(Struct, frozen=True):
    """One call's answer, as the provider would have given it outside a batch."""

    status: int
    body: dict[str, Any]

    @classmethod
    def error(cls, status: int, code: str, message: str) -> Self:
        return cls(status, {"error": {"message": message, "code": code}})


class Provider(Protocol):
    async def upload(self, path: str, bodies: Mapping[str, bytes]) -> str:
        """Stores the bodies, each one line of JSON, by `custom_id` and in this order. Returns the file's id."""

    async def create(self, path: str, file_id: str) -> str:
        """Starts a job, and returns its id."""

    async def find(self, file_id: str, since: float) -> str | None:
        """The id of the job that was made from this file after the Unix time `since`, if there is one."""

    async def poll(self, job_id: str) -> Progress: ...

    def results(self, file_id: str) -> AsyncIterator[tuple[str, Result]]:
        """Each result in a file, with its `custom_id`."""

    async def cancel(self, job_id: str) -> None: ...

    async def delete(self, file_id: str) -> None: ...

    async def aclose(self) -> None:
        """Closes its connections. It may be used again."""


class Request(Struct, frozen=True):
    """A call, on its way into a job."""

    path: str
    """Calls share a job only if they share this. Its query holds any settings that apply to a whole job."""
    fields: Json
    headers: Mapping[bytes, bytes]
    left_out: Sequence[str] = ()


class Traits(Struct, frozen=True):
    """How a provider differs from OpenAI's Batch API. One that does has these as its `traits`."""

    kind: str | None = None
    """With `routes`, the options of its backend. `translate` brings every other call to one of these routes."""
    routes: Sequence[str] = ("chat", "completions", "embeddings", "responses")
    prepare: Callable[[Request], Request] | None = None
    """Rewrites a request for `upload`, or raises `GatewayError`."""
    days: int = 2
    """A job that has not ended by then never will."""


def traits_of(provider: Provider) -> Traits:
    return getattr(provider, "traits", Traits())


@runtime_checkable
class ListsFiles(Protocol):
    """A provider whose API can list files."""

    async def find_uploads(self, custom_ids: Sequence[str]) -> Sequence[str]:
        """The ids of the files that `upload` made of just these requests."""
