"""Anthropic's Message Batches. They have no files, no metadata and no idempotency key.

So a job is known only by its `custom_id`s, which show once it has ended. Each starts with a tag that is new for every
upload, so that no other job can be taken for this one.
"""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, quote, urlencode

from msgspec import Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from llmgate.protocol import Json
from llmgate_batch.deferred.api import Api, StatusError, base_url
from llmgate_batch.deferred.provider import Progress, ProviderError, Request, Result, Traits

HOST = "api.anthropic.com"
_BATCHES = "messages/batches"
_VERSION = {"anthropic-version": "2023-06-01"}
_JOB_HEADERS = (b"anthropic-version", b"anthropic-beta")
_ACCOUNT_ID = re.compile(r"\bwrkspc_\w+|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_UPLOAD_ID = re.compile(r"upload-1 (\w+) (\d+) (\S*) (\d+)")
_CLOCK_SKEW = 10  # Between Anthropic's own servers.
_LATEST_LISTING = 300  # The seconds that a job may take to show in the list.
_STATUS_OF_ERROR = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 503,
    "timeout_error": 504,
}


class _Batch(Struct):
    id: str
    created_at: datetime
    processing_status: str
    request_counts: dict[str, int]


class _Page(Struct):
    data: list[_Batch]
    has_more: bool = False


class _Error(Struct):
    type: str = "api_error"
    message: str = "the provider gave no answer"


class _Failure(Struct):
    error: _Error


class _Outcome(Struct):
    type: str
    message: Json | None = None
    error: _Failure | None = None


class _ResultLine(Struct):
    custom_id: str
    result: _Outcome


class _Upload(NamedTuple):
    """What the journal keeps as a file's id. It is all that is needed to find the job."""

    tag: str
    lines: int
    previous_job: str
    """The newest job before this one, if any."""
    previous_time: int

    @classmethod
    def of(cls, file_id: str) -> Self:
        if not (match := _UPLOAD_ID.fullmatch(file_id)):
            raise ProviderError("it was made for another provider", 404)
        return cls(match[1], int(match[2]), match[3], int(match[4]))

    @property
    def id(self) -> str:
        return f"upload-1 {self.tag} {self.lines} {self.previous_job} {self.previous_time}"


@dataclass
class _Search:
    """For the job of one create that got no clear answer."""

    candidates: set[str] = field(default_factory=set)
    ruled_out: set[str] = field(default_factory=set)
    open_until: float = math.inf
    """A job that first shows after this is another's. In a busy workspace, the search would otherwise never end."""


def _prepare(request: Request) -> Request:
    """These headers apply to a whole job."""
    settings = {name: request.headers[name] for name in _JOB_HEADERS if name in request.headers}
    return replace(request, path=f"{request.path}?{urlencode(settings)}")


class AnthropicProvider:
    # A job takes up to a day, and so may the search that comes before it.
    traits = Traits("anthropic", ("messages",), _prepare, days=3)

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        proxy: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        own = _VERSION | ({"x-api-key": api_key} if api_key else {}) | dict(headers or {})
        self._api = Api(base_url(url), own, private=_ACCOUNT_ID, proxy=proxy, ca_file=ca_file)
        self._uploads: dict[str, Mapping[str, bytes]] = {}
        self._searches: dict[str, _Search] = {}
        self._followed: dict[str, str | None] = {}
        """The jobs that this worker follows, each with its upload if that is known. No search waits for these."""

    async def upload(self, path: str, bodies: Mapping[str, bytes]) -> str:
        """The requests stay in memory until `create` sends them."""
        newest = (await self._api.json(_Page, "GET", _BATCHES, params={"limit": 1})).data
        previous = (newest[0].id, int(newest[0].created_at.timestamp())) if newest else ("", 0)
        upload = _Upload(secrets.token_hex(7), len(bodies), *previous)  # A `custom_id` has at most 64 characters.
        self._uploads[upload.id] = bodies
        return upload.id

    async def create(self, path: str, file_id: str) -> str:
        self._searches.pop(file_id, None)
        tag, bodies = _Upload.of(file_id).tag, self._uploads[file_id]
        requests = [{"custom_id": f"{tag}-{name}", "params": Raw(body)} for name, body in bodies.items()]
        content = await asyncio.to_thread(encode, {"requests": requests})
        headers = [(b"content-type", b"application/json"), *parse_qsl(path.partition("?")[2].encode())]
        try:
            batch = await self._api.json(_Batch, "POST", _BATCHES, content=content, headers=headers)
        except StatusError as error:
            raise _refusal(error) from None
        del self._uploads[file_id]
        self._followed[batch.id] = file_id
        return batch.id

    async def find(self, file_id: str, since: float) -> str | None:
        """Fails for as long as a job that may be this one is still running."""
        if known := next((job_id for job_id, made_of in self._followed.items() if made_of == file_id), None):
            return known  # The journal could not be written.
        upload, search = _Upload.of(file_id), self._searches.setdefault(file_id, _Search())
        listed = [batch async for batch in self._newer_jobs(upload)]
        if time.monotonic() < search.open_until:
            search.open_until = min(search.open_until, time.monotonic() + _LATEST_LISTING)
            search.candidates |= {batch.id for batch in listed if sum(batch.request_counts.values()) == upload.lines}
        possible = search.candidates - search.ruled_out - self._followed.keys()
        for batch in listed:
            if batch.id in possible and batch.processing_status == "ended":
                if await self._tag_of(batch.id) == upload.tag:
                    self._followed[batch.id] = file_id
                    return batch.id
                search.ruled_out.add(batch.id)
        if any(batch.id in possible and batch.processing_status != "ended" for batch in listed):
            raise ProviderError("a job that may be this one has to end before it can be identified")
        return None

    async def poll(self, job_id: str) -> Progress:
        self._followed.setdefault(job_id, None)
        batch = await self._api.json(_Batch, "GET", _path(job_id))
        # Each line says for itself whether it was cancelled or expired.
        return Progress("completed", files=(job_id,)) if batch.processing_status == "ended" else Progress("running")

    async def results(self, file_id: str) -> AsyncIterator[tuple[str, Result]]:
        # Not the job's `results_url`: the key goes only where the operator said.
        async for line in self._api.lines(_ResultLine, f"{_path(file_id)}/results"):
            yield line.custom_id.partition("-")[2], self._api.without_secrets(_result(line.result))

    async def cancel(self, job_id: str) -> None:
        await self._api.send("POST", f"{_path(job_id)}/cancel")

    async def delete(self, file_id: str) -> None:
        if _UPLOAD_ID.fullmatch(file_id):
            self._uploads.pop(file_id, None)
            self._searches.pop(file_id, None)
        else:
            self._followed.pop(file_id, None)
            await self._api.send("DELETE", _path(file_id))

    async def aclose(self) -> None:
        await self._api.aclose()

    async def _newer_jobs(self, upload: _Upload) -> AsyncIterator[_Batch]:
        query = {"limit": "1000"}
        while True:
            page = await self._api.json(_Page, "GET", _BATCHES, params=query)
            for batch in page.data:
                if batch.created_at.timestamp() < upload.previous_time - _CLOCK_SKEW:
                    return
                if batch.id != upload.previous_job:
                    yield batch
            if not page.has_more or not page.data:
                return
            query["after_id"] = page.data[-1].id

    async def _tag_of(self, job_id: str) -> str:
        async with aclosing(self._api.lines(_ResultLine, f"{_path(job_id)}/results")) as lines:
            async for line in lines:
                return line.custom_id.partition("-")[0]
        raise ProviderError("the results of a job that may be this one cannot be read")


def _path(job_id: str) -> str:
    return f"{_BATCHES}/{quote(job_id, '')}"


def _refusal(error: StatusError) -> ProviderError:
    details = error.reported.get("details")
    if error.status == 429 and isinstance(details, dict) and "spend_limit" in str(details.get("error_code")):
        return ProviderError("it refused the gateway's account, which has reached its spending limit (429)", 402)
    if error.status == 429:  # Its limits count the requests that are waiting in all jobs.
        return ProviderError(str(error), error.status, queue_full=True)
    if error.status == 413 or (error.status == 400 and str(error.reported.get("message")).startswith("requests.")):
        return ProviderError(str(error), error.status, bad_input=True)
    return error


def _result(outcome: _Outcome) -> Result:
    if outcome.message is not None:
        return Result(200, outcome.message)
    if outcome.type == "expired":
        return Result.error(504, "batch_expired", "the provider's job expired before this call ran")
    if outcome.type == "canceled":
        return Result.error(502, "batch_cancelled", "the provider's job was cancelled before this call ran")
    error = outcome.error.error if outcome.error else _Error()
    return Result.error(_STATUS_OF_ERROR.get(error.type, 500), error.type, error.message)
