"""OpenAI's Batch API, which other providers and the `batches` plugin speak too."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from llmgate_batch.deferred.api import Api, StatusError, base_url
from llmgate_batch.deferred.provider import Progress, ProviderError, Result

_CLOCK_SKEW = 3600
_QUEUE_FULL = "token_limit_exceeded"
_ACCOUNT_ID = re.compile(r"\b(?:org-|proj_)[A-Za-z0-9]{8,}")


class _HasId(Struct):
    id: str


class _Error(Struct):
    code: str | int | None = None
    message: str | None = None
    line: int | None = None


class _Errors(Struct):
    data: list[_Error] | None = None


class _Batch(_HasId):
    status: str
    input_file_id: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: float | str | None = None
    errors: _Errors | None = None


class _Page(Struct):
    data: list[_Batch]
    has_more: bool = False


class _File(_HasId):
    filename: str | None = None


class _Files(Struct):
    data: list[_File]


class _Response(Struct):
    status_code: int
    body: Any = None


class _ResultLine(Struct):
    custom_id: str
    response: _Response | None = None
    error: _Error | None = None


class OpenAIProvider:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        proxy: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        key = {"authorization": f"Bearer {api_key.strip()}"} if api_key and api_key.strip() else {}
        self._api = Api(base_url(url), key | dict(headers or {}), private=_ACCOUNT_ID, proxy=proxy, ca_file=ca_file)

    async def upload(self, path: str, bodies: Mapping[str, bytes]) -> str:
        file = f"{upload_name(bodies)}.jsonl", await asyncio.to_thread(input_file, path, bodies), "application/jsonl"
        return (await self._api.json(_HasId, "POST", "files", data={"purpose": "batch"}, files={"file": file})).id

    async def find_uploads(self, custom_ids: Sequence[str]) -> Sequence[str]:
        newest = await self._api.json(_Files, "GET", "files", params={"purpose": "batch"})  # Up to 10,000.
        name = f"{upload_name(custom_ids)}.jsonl"
        return [file.id for file in newest.data if file.filename == name]

    async def create(self, path: str, file_id: str) -> str:
        body = {"input_file_id": file_id, "endpoint": path, "completion_window": "24h"}
        try:
            return (await self._api.json(_HasId, "POST", "batches", json=body)).id
        except StatusError as error:
            if error.reported.get("code") == _QUEUE_FULL:
                raise ProviderError(str(error), error.status, queue_full=True) from None
            raise

    async def find(self, file_id: str, since: float) -> str | None:
        query = {"limit": "100"}
        while True:
            page = await self._api.json(_Page, "GET", "batches", params=query)
            for batch in page.data:
                if batch.input_file_id == file_id:
                    return batch.id
            if not page.has_more or not page.data or page.data[-1].id == query.get("after"):
                return None
            newest, oldest = page.data[0].created_at, page.data[-1].created_at
            if isinstance(newest, float) and isinstance(oldest, float) and oldest < min(newest, since - _CLOCK_SKEW):
                return None
            query["after"] = page.data[-1].id

    async def poll(self, job_id: str) -> Progress:
        batch = await self._api.json(_Batch, "GET", f"batches/{quote(job_id, '')}")
        if batch.status not in ("completed", "failed", "expired", "cancelled"):
            return Progress("running", validating=batch.status == "validating")
        reported = (batch.errors and batch.errors.data) or []
        errors = [(e.line, self._api.redact(e.message or str(e.code))) for e in reported]
        files = tuple(filter(None, (batch.output_file_id, batch.error_file_id)))
        return Progress(
            batch.status,  # type: ignore[arg-type]
            files=files,
            error=" ".join(message for line, message in errors if line is None),
            bad_lines={line: message for line, message in errors if line is not None},
            queue_full=batch.status == "failed" and not files and any(e.code == _QUEUE_FULL for e in reported),
        )

    async def results(self, file_id: str) -> AsyncIterator[tuple[str, Result]]:
        async for line in self._api.lines(_ResultLine, f"files/{quote(file_id, '')}/content"):
            yield line.custom_id, self._api.without_secrets(_result(line))

    async def cancel(self, job_id: str) -> None:
        await self._api.json(object, "POST", f"batches/{quote(job_id, '')}/cancel")

    async def delete(self, file_id: str) -> None:
        await self._api.send("DELETE", f"files/{quote(file_id, '')}")

    async def aclose(self) -> None:
        await self._api.aclose()


def input_file(path: str, bodies: Mapping[str, bytes]) -> bytes:
    lines = [{"custom_id": name, "method": "POST", "url": path, "body": Raw(body)} for name, body in bodies.items()]
    return msgspec.json.Encoder().encode_lines(lines)


def upload_name(custom_ids: Iterable[str]) -> str:
    """By this name, an upload whose answer was lost is found again."""
    return f"llmgate-{hashlib.sha256(' '.join(custom_ids).encode()).hexdigest()[:32]}"


def _result(line: _ResultLine) -> Result:
    response, error = line.response, line.error or _Error()
    if response is not None and isinstance(response.body, dict):
        return Result(response.status_code, response.body)
    status = 504 if error.code == "batch_expired" else 502
    if response is not None and response.status_code >= 400:
        status = response.status_code
    return Result.error(status, str(error.code or "batch_failed"), error.message or "the provider gave no answer")
